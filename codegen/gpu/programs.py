"""Chooses the programs for each kernel of a graph."""

from typing import Any

from tscompile.codegen.gpu.attention import attention, latent_attention, step_attention
from tscompile.codegen.gpu.banks import BankView
from tscompile.codegen.gpu.compressed import RENDERERS
from tscompile.codegen.gpu.delta import delta
from tscompile.codegen.gpu.matmul import banked_gemm, gemm, gemv
from tscompile.codegen.gpu.rendering import Program, branches_of, program_of
from tscompile.codegen.spec import Spec
from tscompile.ir.ops import Route, expect
from tscompile.ir.types import Tensor, ceil_div
from tscompile.passes.problems import power_of_two
from tscompile.targets import Gpu


def _rows(spec: Spec, rows: int) -> Program:
    branches, tiles = branches_of(spec)
    rounds = any(isinstance(kind, Tensor) and kind.dtype == "i8" for kind in spec.types.values())
    return program_of(spec, [ceil_div(rows, spec.schedule.m), tiles, 1], {}, branches=branches, rounds=rounds)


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
