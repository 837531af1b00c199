"""The programs of hyper-connections and of compressed attention."""

from typing import Any

from tscompile.codegen.gpu.rendering import Program, program_of
from tscompile.codegen.spec import Spec
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.compressed import Compressed, Pool, Recalling, Select, SparseAttention
from tscompile.ir.ops import expect
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import ITEM_BYTES, Cache, Ring, Tensor, ceil_div
from tscompile.passes.operations import STATISTICS, moment_words, selection_block, selection_row
from tscompile.passes.problems import power_of_two
from tsrun.step import SEQUENCE_FIELDS


def _named(spec: Spec, inputs: str, outputs: str) -> dict[str, Any]:
    """The operation, its values by their roles, and the strides of the activations."""
    node = spec.anchor
    strides = {name: kind.stride for name, kind in spec.types.items() if isinstance(kind, Tensor)}
    roles = [*zip(inputs.split(), node.inputs, strict=False), *zip(outputs.split(), node.outputs, strict=False)]
    return {"op": node.op, "strides": strides, **dict(roles)}


def _hyper_connection(spec: Spec, rows: int) -> list[Program]:
    op, schedule, (y, _, _, _, *earlier) = expect(spec.anchor.op, HyperConnection), spec.schedule, spec.anchor.inputs
    width = spec.type(y, Tensor).width
    parts, tiles = width // schedule.k, ceil_div(width, schedule.n)
    values = _named(spec, "y projection scales biases", "x streams gates")
    values |= {"earlier": earlier, "sources": [y, *earlier], "width": width, "words": moment_words(op)}
    values |= {"parts": parts, "padded_parts": power_of_two(parts), "tiles": tiles}
    cells, count = range(2 * op.streams, op.logits), op.streams  # the logits of the matrix
    values |= {
        "lines": [cells[i * count :][:count] for i in range(count)],
        "columns": [cells[j::count] for j in range(count)],
    }
    return [
        program_of(spec, [parts, ceil_div(rows, schedule.m), 1], {}, "project_streams", **values),
        program_of(spec, [tiles + (not op.last), rows, 1], {}, "collapse_streams", **values),
    ]


def _paged(spec: Spec, rows: int, inputs: str) -> dict[str, Any]:
    node, op = spec.anchor, expect(spec.anchor.op, Compressed)
    cache = next((spec.type(node.inputs[place], Cache) for place in op.cached), None)
    ring = op.ring if isinstance(op, Recalling) else None
    values = _named(spec, inputs, "out ring_name") | {"cache": cache, "ring": ring, "log2_e": LOG2_E}
    values |= {"page_size": spec.page_bytes // ITEM_BYTES[(cache or expect(ring, Ring)).dtype]}
    values |= {"sequence_fields": SEQUENCE_FIELDS, "sequence_limit": min(power_of_two(rows), spec.sequences)}
    if ring:
        stride = spec.type(node.inputs[op.recalled[0]], Tensor).stride
        values |= {"ring_place": node.inputs[-1], "padded_span": power_of_two(ring.rows), "recalled_stride": stride}
    return values


def _pool(spec: Spec, rows: int) -> list[Program]:
    width, rate = spec.type(spec.anchor.outputs[0], Tensor).width, expect(spec.anchor.op, Pool).rate
    grid = [width // spec.schedule.n, min(rows, rows // rate + spec.sequences), 1]
    return [program_of(spec, grid, {}, width=width, **_paged(spec, rows, "values gates bias"))]


def _select(spec: Spec, rows: int) -> list[Program]:
    op, schedule, values = expect(spec.anchor.op, Select), spec.schedule, _paged(spec, rows, "queries weights entries")
    heads, (score_words, survivors) = spec.type(values["weights"], Tensor).width, selection_row(op)
    values |= {"heads": heads, "padded_heads": max(16, power_of_two(heads)), "block": selection_block(op)}
    values |= {"score_words": score_words, "survivors": survivors, "row_words": score_words + 2 * survivors}

    def program(splits: int, scoring: bool, choosing: bool) -> Program:
        grid = [schedule.resident, splits, 1]
        return program_of(spec, grid, {}, None, {"scratch": "i32"}, scoring=scoring, choosing=choosing, **values)

    if not schedule.splits:
        return [program(1, True, True)]
    return [program(min(schedule.splits, ceil_div(op.most, schedule.n)), True, False), program(1, False, True)]


def _sparse_attention(spec: Spec, rows: int) -> list[Program]:
    op, schedule = expect(spec.anchor.op, SparseAttention), spec.schedule
    values = _paged(spec, rows, "queries keys sinks table entries chosen")
    heads, entries = spec.type(values["queries"], Tensor).width // op.head_dim, f"(position + 1) // {op.rate}"
    entries = f"tl.minimum({entries}, {op.picks})" if op.picks else entries if op.rate else "0"
    values |= {"heads": heads, "partial_width": op.head_dim + STATISTICS, "entry_count": entries}
    attend = program_of(spec, [ceil_div(heads, schedule.m), schedule.splits or 1, rows], {}, **values)
    columns = op.head_dim if schedule.splits else max(16, power_of_two(op.rotary))
    height = max(1, min(power_of_two(heads), 4096 // (columns * (schedule.splits or 1))))
    across, ring_columns = ceil_div(heads, height), min(op.head_dim, max(8, 4096 // power_of_two(op.span)))
    values |= {"rows": rows, "columns": columns, "height": height, "across": across, "ring_columns": ring_columns}
    grid = [rows * across + values["sequence_limit"] * (op.head_dim // ring_columns) * bool(op.ring), 1, 1]
    return [attend, program_of(spec, grid, {}, "finish_sparse", **values)]


RENDERERS = {
    "hyper_connection": _hyper_connection,
    "pool": _pool,
    "select": _select,
    "sparse_attention": _sparse_attention,
}
