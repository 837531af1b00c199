"""The programs that choose tokens from a step's logits."""

from tscompile.codegen.gpu.rendering import Program, source_of
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.types import Tensor, ceil_div
from tscompile.passes.memory import SAMPLER_CHUNK, sampler_chunks
from tscompile.passes.problems import power_of_two
from tsrun.sampling import FAILED, GREEDY_BELOW, MOST_LOGPROBS
from tsrun.step import REPORT, SAMPLING_FIELDS, mask_bytes

FORBIDDEN = -(2.0**100)  # the score of a masked token. It is finite, so that an empty mask does not look like overflow.


def sampler(logits: Tensor, sampled: int, rows: int, seats: int, guided: bool = False) -> list[Program]:
    """One launch summarises the logits in chunks, one picks each row's token, and one counts accepted drafts.

    If `guided`, the first also applies masks, and a last one reports logprobs.
    """
    used_chunks, group = ceil_div(sampled, SAMPLER_CHUNK), 8
    values = {
        **{"fields": SAMPLING_FIELDS, "greedy_below": GREEDY_BELOW, "failed": FAILED, "log2_e": LOG2_E},
        **{"vocabulary": logits.width, "sampled": sampled, "stride": logits.stride, "seats": seats},
        **{"chunk": SAMPLER_CHUNK, "chunks": sampler_chunks(logits.width), "used_chunks": used_chunks},
        **{"group": group, "sweep": min(64, power_of_two(used_chunks)), "forbidden": FORBIDDEN},
        **{"most_logprobs": MOST_LOGPROBS, "report_words": REPORT.size // 4},
    }
    common = {"count": "*i32", "sampling": "*i32", "scratch": "*fp32", "seen": "*i32"}
    results, drafts = {"ticket": "*i32", "results": "*i32"}, {"tokens": "*i32", "outputs": "*i32", "feed": "*i32"}
    own, scores = {"logits": "*fp32"}, {"scores": "*fp32"}
    guides = {"guides": "*i32", "totals": "*fp32"}
    summary = common | drafts | own | (scores | guides if guided else {})
    launches = [
        ("summarise_logits", summary, 4, [ceil_div(used_chunks, group), rows, 1]),
        ("pick_token", common | results | scores | {"feed": "*i32"}, 8, [rows, 1, 1]),
        ("count_drafts", common | results | drafts, 4, [1, 1, 1]),
    ][: 2 + (rows > 1)]
    if guided:
        report = {"count": "*i32", "reports": "*fp32"} | results | own | guides
        launches.append(("report_logprobs", report, 4, [rows, 1, 1]))
    return [
        Program(name, source_of(name, name, signature, **values), signature, warps, 1, "", grid)
        for name, signature, warps, grid in launches
    ]


def guided_bytes(logits: Tensor, sampled: int, rows: int) -> dict[str, int]:
    """The buffers that only a guided sampler has. `totals` are each chunk's peak and sum of exponentials."""
    return {
        "guides": rows * (8 + mask_bytes(sampled)),
        "scores": 4 * rows * logits.stride,
        "totals": 8 * rows * sampler_chunks(logits.width),
    }
