"""The programs that choose tokens from a step's logits."""

from tscompile.codegen.gpu.rendering import Program, source_of
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.types import Tensor, ceil_div
from tscompile.passes.memory import SAMPLER_CHUNK, sampler_chunks
from tscompile.passes.problems import power_of_two
from tscompile.targets import MAX_SEQUENCES
from tsrun.sampling import FAILED, GREEDY_BELOW
from tsrun.step import SAMPLING_FIELDS


def sampler(logits: Tensor, sampled: int, rows: int) -> list[Program]:
    """One launch summarises the logits in chunks, one picks each row's token, and one counts accepted drafts."""
    used_chunks, group = ceil_div(sampled, SAMPLER_CHUNK), 8
    values = {
        **{"fields": SAMPLING_FIELDS, "greedy_below": GREEDY_BELOW, "failed": FAILED, "log2_e": LOG2_E},
        **{"vocabulary": logits.width, "sampled": sampled, "stride": logits.stride, "seats": MAX_SEQUENCES},
        **{"chunk": SAMPLER_CHUNK, "chunks": sampler_chunks(logits.width), "used_chunks": used_chunks},
        **{"group": group, "sweep": min(64, power_of_two(used_chunks))},
    }
    first = {"count": "*i32", "sampling": "*i32", "logits": "*fp32", "scratch": "*fp32", "seen": "*i32"}
    second = first | {"ticket": "*i32", "feed": "*i32", "results": "*i32"}
    drafts = {"tokens": "*i32", "outputs": "*i32", "feed": "*i32"}
    launches = (
        ("summarise_logits", first | drafts, 4, [ceil_div(used_chunks, group), rows, 1]),
        ("pick_token", second, 8, [rows, 1, 1]),
        ("count_drafts", second | drafts, 4, [1, 1, 1]),
    )[: 2 + (rows > 1)]
    return [
        Program(name, source_of(name, name, signature, **values), signature, warps, 1, "", grid)
        for name, signature, warps, grid in launches
    ]
