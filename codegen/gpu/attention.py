"""The programs of each kind of attention."""

from dataclasses import replace
from typing import Any

from tscompile.codegen.backend import parameter_dtypes
from tscompile.codegen.gpu.chains import TRITON_DTYPES
from tscompile.codegen.gpu.rendering import POINTERS, Maps, Program, program_of, source_of
from tscompile.codegen.spec import Spec
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import LatentAttention, PagedAttention, StepAttention, expect
from tscompile.ir.sparse import BudgetedAttention, Sketch
from tscompile.ir.types import ITEM_BYTES, Cache, Panels, Tensor
from tscompile.passes.memory import choice_words, partial_width
from tscompile.passes.problems import power_of_two
from tscompile.targets import SMALL_STEP, Gpu
from tsrun.step import COUNTS, SEQUENCE_FIELDS

ENDLESS = 2**31 - 1  # rows of the cache's tensor map: pages are committed as they are used


def _attention_values(spec: Spec, rows: int, kind: Cache, scale: float) -> dict[str, Any]:
    """`kind` gives the heads that programs are divided among, and the width of a result."""
    out = spec.type(spec.anchor.outputs[0], Tensor)
    group = out.width // (kind.heads * kind.head_dim)
    return {
        **{"queries": spec.anchor.inputs[0], "out": spec.anchor.outputs[0], "cache": kind, "group": group},
        **{"width": power_of_two(kind.depth), "stride": out.stride, "scale": scale * LOG2_E},
        **{"window": None, "steps": (), "latent": False},
        "dtype": TRITON_DTYPES[kind.arithmetic],
        "tile_tokens": spec.schedule.m // group,
        "page_blocks": kind.page // spec.schedule.n,
        "page_size": spec.page_bytes // ITEM_BYTES[kind.dtype],
        "partial_width": partial_width(kind),
        "sequence_fields": SEQUENCE_FIELDS,
        "sequence_limit": 1 if rows == 1 else min(max(rows, SMALL_STEP), spec.sequences),
        "most_tiles": min(rows, rows // (spec.schedule.m // group) + spec.sequences),
    }


def _split(spec: Spec, rows: int, programs: int, maps: Maps, shared: dict[str, Any]) -> list[Program]:
    """With `programs` for each KV head."""
    kind, schedule, out = shared["cache"], spec.schedule, shared["out"]
    shared |= {"programs": programs, "token_count": COUNTS.index("tokens") - COUNTS.index("sequences")}
    starts = {f"{shared['keys']}_start": str(kind.dtype)} if maps else {}
    split, columns = (
        program_of(spec, [kind.heads, programs, 1], maps, pointers=starts, **shared),
        min(shared["width"], 128 if rows == 1 else 512),
    )
    signature = {"count": "*i32", "positions": "*i32", "scratch": "*fp32", out: split.signature[out]}
    source = source_of("combine", "combine", signature, schedule=schedule, columns=columns, **shared)
    warps, grid = (
        max(1, min(4, schedule.splits * columns // 1024)),
        [kind.heads * shared["group"], rows, shared["width"] // columns],
    )
    return [split, Program("combine", source, signature, warps, 1, "", grid)]


def _choose_pages(spec: Spec, rows: int, op: BudgetedAttention, shared: dict[str, Any]) -> Program:
    """Adds to `shared` where in the scratch space attention finds the choice: after its own partial results."""
    kind, group, width = shared["cache"], shared["group"], shared["width"]
    staged, table = choice_words(op, kind, group)
    shared |= {"op": op, "staged_words": staged, "table_words": table}
    shared["tables"] = rows * kind.heads * group * spec.schedule.splits * partial_width(kind)
    values = {"sketches": spec.anchor.outputs[1], "sketch": Sketch(kind), "page_words": spec.page_bytes // 4}
    values |= {"members": power_of_two(group), "batch": max(1, 512 // width)}
    signature = {name: POINTERS[dtype] for name, dtype in parameter_dtypes(spec).items()}
    source = source_of("choose_pages", "choose_pages", signature, schedule=spec.schedule, **shared, **values)
    return Program("choose_pages", source, signature, 8, 1, "", [kind.heads, op.groups, min(rows, 4)])


def attention(spec: Spec, rows: int) -> list[Program]:
    schedule, op, (_, keys, values, *steps) = spec.schedule, expect(spec.anchor.op, PagedAttention), spec.anchor.inputs
    shared = _attention_values(spec, rows, kind := spec.type(keys, Cache), op.scale)
    shared |= {"keys": keys, "values": values, "steps": steps, "window": op.window}
    first = [_choose_pages(spec, rows, op, shared)] if isinstance(op, BudgetedAttention) else []
    if schedule.splits:
        return first + _split(
            spec, rows, schedule.splits if rows == 1 else max(shared["most_tiles"], 4 * schedule.splits), {}, shared
        )
    pages = ([schedule.n, shared["width"]], [ENDLESS, kind.depth, kind.depth])
    return [*first, program_of(spec, [kind.heads, shared["most_tiles"], 1], {keys: pages, values: pages}, **shared)]


def latent_attention(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    schedule, (_, rotated_queries, keys, rotated_keys), (out, *logarithms) = (
        spec.schedule,
        spec.anchor.inputs,
        spec.anchor.outputs,
    )
    latent, rotary = spec.type(keys, Cache), spec.type(rotated_keys, Cache)
    heads = spec.type(out, Tensor).width // latent.head_dim
    group = max(size for size in range(1, schedule.m + 1) if heads % size == 0)
    shared = _attention_values(
        spec, rows, replace(latent, heads=heads // group), expect(spec.anchor.op, LatentAttention).scale
    )
    shared |= {"keys": keys, "rotated_keys": rotated_keys, "rotated_queries": rotated_queries, "rotary": rotary}
    shared |= {"rotated_stride": spec.type(rotated_queries, Tensor).stride, "latent": True}
    shared |= {"logarithms": logarithms, "logarithm_stride": Tensor("tokens", heads).stride}
    maps = {
        name: ([schedule.n, kind.depth], [ENDLESS, kind.depth, kind.depth])
        for name, kind in ((keys, latent), (rotated_keys, rotary))
    }
    if not schedule.splits:
        return [program_of(spec, [heads // group, shared["most_tiles"], 1], maps, **shared)]
    room = power_of_two(target.multiprocessors * group // heads + 1) // 2
    return _split(
        spec, rows, schedule.splits if rows == 1 else max(shared["most_tiles"], room, schedule.splits), maps, shared
    )


def step_attention(spec: Spec, rows: int) -> Program:
    op, names = expect(spec.anchor.op, StepAttention), spec.anchor.inputs
    q, rotated_q, k, rotated_k, v, _, logarithms = (spec.type(name, Tensor) for name in names)
    key_dim, value_dim = k.width // op.heads, v.width // op.heads
    kind = Cache(op.heads, value_dim, spec.schedule.n, value_dim, v.dtype, Panels(), False, v.dtype)
    shared = _attention_values(spec, rows, kind, op.scale)
    shared |= dict(
        zip(("rotated_queries", "keys", "rotated_keys", "values", "earlier", "logarithms"), names[1:], strict=True)
    )
    shared |= {"query_stride": q.stride, "rotated_stride": rotated_q.stride, "logarithm_stride": logarithms.stride}
    shared |= {"key_dim": key_dim, "key_width": power_of_two(key_dim)}
    shared |= {"rotary_dim": rotated_k.width, "rotary_width": max(16, power_of_two(rotated_k.width))}
    boxes = zip(names[2:5], (k, rotated_k, v), ("key_width", "rotary_width", "width"), strict=True)
    maps = {name: ([spec.schedule.n, shared[box]], [rows, x.width, x.stride]) for name, x, box in boxes}
    return program_of(spec, [shared["most_tiles"], op.heads, 1], maps, **shared)
