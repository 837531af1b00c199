"""Chooses the programs for each kernel of a graph, and for the sampler."""

from typing import Any

from tscompile.codegen.gpu.attention import attention, latent_attention, step_attention
from tscompile.codegen.gpu.banks import BankView
from tscompile.codegen.gpu.compressed import RENDERERS
from tscompile.codegen.gpu.delta import delta
from tscompile.codegen.gpu.matmul import banked_gemm, gemm, gemv
from tscompile.codegen.gpu.rendering import Program, branches_of, program_of, source_of
from tscompile.codegen.spec import Spec
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import Route, expect
from tscompile.ir.types import Tensor, ceil_div
from tscompile.passes.memory import SAMPLER_CHUNK, sampler_chunks
from tscompile.passes.problems import power_of_two
from tscompile.targets import MAX_SEQUENCES, Gpu
from tsrun.sampling import FAILED, GREEDY_BELOW
from tsrun.step import SAMPLING_FIELDS


def _rows(spec: Spec, rows: int) -> Program:
    branches, tiles = branches_of(spec)
    return program_of(spec, [ceil_div(rows, spec.schedule.m), tiles, 1], {}, branches=branches)


def _route(spec: Spec, rows: int) -> Program:
    op, (logits, *bias), (choices, shares) = expect(spec.anchor.op, Route), spec.anchor.inputs, spec.anchor.outputs
    values: dict[str, Any] = {
        **{"op": op, "logits": logits, "bias": bias, "choices": choices, "shares": shares},
        **{"groups": power_of_two(op.groups), "members": power_of_two(op.experts // op.groups)},
        **{"stride": spec.type(logits, Tensor).stride, "slot_stride": spec.type(choices, Tensor).stride},
        "gated": spec.type(logits, Tensor).width > op.experts,
    }
    return program_of(spec, [rows, 1, 1], {}, **values)


def render(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    """The launches of one kernel of the graph, for at most `rows` rows."""
    match spec.schedule.algorithm:
        case "rows":
            return [_rows(spec, rows)]
        case "gemv":
            return [gemv(spec)]
        case "gemm" | "skinny":
            return banked_gemm(spec, rows, banks) if (banks := BankView.of(spec)) else gemm(spec, rows, target)
        case "delta_rule":
            return delta(spec, rows, target)
        case "all_reduce":  # the runtime records the library's launch
            return []
        case "route":
            return [_route(spec, rows)]
        case "latent_attention" | "pipelined_attention":
            return latent_attention(spec, rows, target)
        case algorithm if algorithm in RENDERERS:
            return RENDERERS[algorithm](spec, rows)
        case "step_attention":
            return [step_attention(spec, rows)]
    return attention(spec, rows)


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
