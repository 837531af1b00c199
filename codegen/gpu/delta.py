"""The programs of the gated delta rule."""

from typing import Any

from tscompile.codegen.backend import parameter_dtypes
from tscompile.codegen.gpu.chains import TRITON_DTYPES, Code
from tscompile.codegen.gpu.rendering import POINTERS, Program, source_of
from tscompile.codegen.spec import Spec
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import expect
from tscompile.ir.recurrent import UNIT_EPSILON, GatedDelta
from tscompile.ir.types import ITEM_BYTES, Tensor, ceil_div
from tscompile.passes.problems import power_of_two
from tscompile.passes.states import chunk_row
from tscompile.targets import Gpu
from tsrun.step import SEQUENCE_FIELDS


def delta(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    """One kernel for the sequences that have a single token in the step, and four for the others."""
    schedule, op, node = spec.schedule, expect(spec.anchor.op, GatedDelta), spec.anchor
    names = ("x", "gate", "a", "b", "taps", "rates", "biases", "gain", "first_block", "out", "cache")
    roles, state = dict(zip(names, node.inputs + node.outputs, strict=True)), op.state
    dtype, keys = spec.type(roles["x"], Tensor).dtype, max(16, power_of_two(state.key_dim))
    piece = min(schedule.n, 32)  # tokens that are convolved at a time
    width = max(16, power_of_two(state.value_dim))
    strip = min(width, schedule.piece or 64)  # of a head's columns, in the scan
    parts = zip("qkv", ("key", "key", "value"), state.parts(Code("head")), strict=True)
    values: dict[str, Any] = {
        **{"roles": roles, "n": schedule.n, "state": state, "epsilon": op.epsilon, "unit_epsilon": UNIT_EPSILON},
        **{"keys": keys, "values": width, "tap_rows": power_of_two(state.taps)},
        **{"page_size": spec.page_bytes // 4, "page_blocks": spec.page_bytes // 4 // state.block_size},
        **{"sequence_fields": SEQUENCE_FIELDS, "sequence_limit": spec.sequences, "log2_e": LOG2_E, "Code": Code},
        **{"row": chunk_row(state, schedule.n), "dtype": TRITON_DTYPES[dtype], "item": ITEM_BYTES[dtype]},
        **{"stages": schedule.stages, "piece": piece, "strip": strip},
        "bounded": TRITON_DTYPES["f16" if dtype == "bf16" else dtype],
        "strides": {role: kind.stride for role, name in roles.items() if isinstance(kind := spec.types[name], Tensor)},
        "parts": [(name, column, *part) for name, column, part in parts],
    }
    dtypes = parameter_dtypes(spec) | ({"scratch": dtype} if schedule.n else {})
    signature = {name: POINTERS[kind] for name, kind in dtypes.items()}
    lanes = min(rows, ceil_div(4 * target.multiprocessors, state.heads))  # programs that share out a head's sequences
    launches = [("delta_token", schedule.warps, [state.heads, lanes, 1])]
    if schedule.n:
        chunks, pieces = max(4, rows // schedule.n), schedule.n // piece if rows <= 256 else 1
        launches += [("delta_convolve", 8, [state.heads + 2 * state.key_heads, chunks, pieces])]
        launches += [("delta_solve", schedule.warps, [state.heads, chunks, 1])]
        launches += [("delta_scan", schedule.warps, [state.heads * width // strip, min(rows // 2, lanes), 1])]
        launches += [("delta_gate", 8, [state.heads, chunks, 1])]
    return [
        Program(
            name, source_of(name, name, signature, **values), signature, warps, schedule.stages, str(schedule), grid
        )
        for name, warps, grid in launches
    ]
