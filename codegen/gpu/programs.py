"""Renders each kernel as Triton source, and works out its grid and arguments."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tscompile.codegen.backend import parameter_dtypes
from tscompile.codegen.cache import digest
from tscompile.codegen.gpu.chains import TRITON_DTYPES, Code, SourceTiles, weight_tile
from tscompile.codegen.spec import Spec
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import Linear, PagedAttention, expect
from tscompile.ir.recurrent import UNIT_EPSILON, GatedDelta
from tscompile.ir.types import ITEM_BYTES, Cache, Tensor, Weight, ceil_div, round_up
from tscompile.passes.memory import SAMPLER_CHUNK, partial_width, sampler_chunks
from tscompile.passes.problems import power_of_two, thread_columns
from tscompile.passes.states import chunk_row
from tscompile.targets import MAX_SEQUENCES, Gpu
from tsrun.sampling import FAILED, GREEDY_BELOW
from tsrun.step import COUNTS, SAMPLING_FIELDS, SEQUENCE_FIELDS

POINTERS = {"bf16": "*bf16", "f16": "*fp16", "f32": "*fp32", "fp8": "*fp8e4nv", "i8": "*i8", "u8": "*u8", "i32": "*i32"}
ENDLESS = 2**31 - 1  # rows of the cache's tensor map: pages are committed as they are used

_TEMPLATES = Environment(
    loader=PackageLoader("tscompile.codegen.gpu"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


@dataclass(frozen=True)
class Program:
    """One Triton kernel. Only its grid and its tensor maps' rows depend on the bucket."""

    name: str
    source: str
    signature: dict[str, str]
    warps: int
    stages: int
    schedule: str
    grid: list[int]
    tensor_maps: dict[str, list[int]] = field(default_factory=dict)  # rows, columns, stride

    @cached_property
    def symbol(self) -> str:
        return f"{self.name}_{digest(self.source, self.signature, self.warps, self.stages)[:12]}"


def _source(template: str, name: str, signature: dict[str, str], **values: Any) -> str:
    text = _TEMPLATES.get_template(f"{template}.py.j2").render(name=name, parameters=list(signature), **values)
    return "".join(f"{line}\n" for line in text.splitlines() if line.strip())


def _program(
    spec: Spec,
    grid: list[int],
    maps: dict[str, tuple[list[int], list[int]]],
    template: str | None = None,
    pointers: dict[str, str] | None = None,
    **values: Any,
) -> Program:
    """`maps` gives the box, and the rows, columns and stride, of each operand that is read through a tensor map."""
    schedule, dtypes = spec.schedule, parameter_dtypes(spec) | (pointers or {})
    if "tokens" in dtypes:
        dtypes["feed"] = "i32"
    signature = {name: POINTERS[dtype] for name, dtype in dtypes.items()}
    signature |= {name: f"tensordesc<{signature[name][1:]}{box}>" for name, (box, _) in maps.items()}
    quantized = any(isinstance(kind, Weight) and kind.quantization for kind in spec.types.values())
    source = _source(
        template or schedule.algorithm, spec.kernel.title, signature, schedule=schedule, quantized=quantized, **values
    )
    shapes = {name: shape for name, (_, shape) in maps.items()}
    return Program(
        spec.kernel.title, source, signature, schedule.warps, schedule.stages or 1, str(schedule), grid, shapes
    )


def _branches(spec: Spec, parts: int = 1) -> tuple[list[dict[str, Any]], int]:
    """Each chain with its run of column tiles, and the number of tiles. A tile is finished in `parts` pieces."""
    branches, tiles, numbers = [], 0, itertools.count()
    for chain in spec.chains:
        step = columns = spec.schedule.n
        if chain.span:
            step, columns = chain.span, power_of_two(chain.span)
        elif not chain.root:
            step = columns = max(16, min(columns, power_of_two(chain.width)))
        code = SourceTiles(spec, chain, columns // parts, step, numbers)
        code.run(Code("product"))
        count = ceil_div(chain.width, step)
        place = {"first_tile": tiles, "tiles": count, "step": step, "offset": chain.offset, "width": chain.width}
        branches.append({**place, "code": code})
        tiles += count
    return branches, tiles


def _rows(spec: Spec, rows: int) -> Program:
    branches, tiles = _branches(spec)
    return _program(spec, [ceil_div(rows, spec.schedule.m), tiles, 1], {}, branches=branches)


def _matmul_values(spec: Spec, parts: int = 1) -> dict[str, Any]:
    name = spec.anchor.inputs[1]
    weight, (branches, tiles) = spec.type(name, Weight), _branches(spec, parts)
    values = {"weight": name, "height": weight.shape[0], "depth": weight.shape[1], "branches": branches, "tiles": tiles}
    return values | {"weight_tile": partial(weight_tile, name, weight)}


def _gemv(spec: Spec) -> Program:
    weight, values, norm = spec.type(spec.anchor.inputs[1], Weight), _matmul_values(spec), spec.prologue
    threads, span, depth = 32 * spec.schedule.warps, thread_columns(weight), weight.shape[1]
    values |= {"x": (norm or spec.anchor).inputs[0], "norm": norm and norm.op, "parts": range(0, depth, threads * span)}
    values |= {"norm_weights": norm.inputs[1:] if norm else ()}
    grid = [values["tiles"], 1, 1]
    if not weight.quantization:
        return _program(spec, grid, {}, chunk=threads * span, weight_stride=weight.offset(1, 0), **values)
    values |= {"format": weight.quantization, "integer": expect(spec.anchor.op, Linear).arithmetic == "int8"}
    return _program(spec, grid, {}, "quantized_gemv", threads=threads, span=span, padded=round_up(depth, 32), **values)


def _expansion(name: str, weight: Weight, dtype: str, values: dict[str, Any]) -> Program:
    (height, depth), m, n = weight.shape, 16, 256
    signature = {name + suffix: POINTERS[part.dtype] for suffix, part in weight.parts.items()} | {
        "scratch": POINTERS[dtype]
    }
    source = _source("expand", "expand", signature, quantized=True, m=m, n=n, stride=round_up(depth, 32), **values)
    return Program("expand", source, signature, 4, 1, "", [ceil_div(depth, n), ceil_div(height, m), 1])


def _gemm(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    schedule, arithmetic, (x, name) = spec.schedule, expect(spec.anchor.op, Linear).arithmetic, spec.anchor.inputs[:2]
    x_type, weight, halved = spec.type(x, Tensor), spec.type(name, Weight), schedule.n > 128
    values, (height, depth) = _matmul_values(spec, 1 + halved), weight.shape
    decodes, right = bool(weight.quantization) and arithmetic == "float", "scratch" if arithmetic == "expand" else name
    maps = {x: ([schedule.m, schedule.k], [rows, depth, x_type.stride])}
    if not decodes:
        stride = round_up(depth, 32) if weight.quantization else weight.offset(1, 0)
        maps[right] = ([schedule.n, schedule.k], [height, depth, stride])
    pointers = (
        {"scratch": str(x_type.dtype)} if arithmetic == "expand" else {"x_scales": "f32"} if arithmetic == "fp8" else {}
    )
    programs = ceil_div(rows, schedule.m) * values["tiles"]
    grid = [min(programs, schedule.resident * target.multiprocessors or programs), 1, 1]
    band = (2048 if depth * ITEM_BYTES[x_type.dtype] <= 8192 else 1024) // schedule.m
    about: dict[str, Any] = {
        "x": x,
        "x_type": x_type,
        "right": right,
        "decodes": decodes,
        "band": band,
        "halved": halved,
    }
    product = _program(spec, grid, maps, "gemm", pointers, **about, **values)
    return [_expansion(name, weight, x_type.dtype, values), product] if arithmetic == "expand" else [product]


def _attention(spec: Spec, rows: int) -> list[Program]:
    schedule, op = spec.schedule, expect(spec.anchor.op, PagedAttention)
    queries, keys, values, *steps, out = spec.anchor.inputs + spec.anchor.outputs
    q, kind = spec.type(queries, Tensor), spec.type(keys, Cache)
    group, width = q.width // (kind.heads * kind.head_dim), power_of_two(kind.depth)
    shared: dict[str, Any] = {
        **{"queries": queries, "keys": keys, "values": values, "out": out, "cache": kind, "group": group},
        **{"width": width, "stride": q.stride, "window": op.window, "scale": op.scale * LOG2_E},
        "dtype": TRITON_DTYPES[kind.arithmetic],
        "steps": steps,
        "tile_tokens": schedule.m // group,
        "page_blocks": kind.page // schedule.n,
        "page_size": spec.page_bytes // ITEM_BYTES[kind.dtype],
        "partial_width": partial_width(kind),
        "sequence_fields": SEQUENCE_FIELDS,
        "sequence_limit": 1 if rows == 1 else MAX_SEQUENCES,
    }
    if not schedule.splits:
        tiles = min(rows, rows // (schedule.m // group) + MAX_SEQUENCES)
        pages = ([schedule.n, width], [ENDLESS, kind.depth, kind.depth])
        return [_program(spec, [kind.heads, tiles, 1], {keys: pages, values: pages}, **shared)]
    shared["programs"] = schedule.splits if rows == 1 else max(rows, 4 * schedule.splits)  # for each KV head
    shared["token_count"] = COUNTS.index("tokens") - COUNTS.index("sequences")
    split = _program(spec, [kind.heads, shared["programs"], 1], {}, **shared)
    signature = {"count": "*i32", "positions": "*i32", "scratch": "*fp32", out: split.signature[out]}
    source = _source("combine", "combine", signature, schedule=schedule, **shared)
    warps = max(1, min(4, schedule.splits * width // 1024))
    return [split, Program("combine", source, signature, warps, 1, "", [kind.heads * group, rows, 1])]


def _delta(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    """One kernel for the sequences that have a single token in the step, and two for the others."""
    schedule, op, node = spec.schedule, expect(spec.anchor.op, GatedDelta), spec.anchor
    names = ("x", "gate", "a", "b", "taps", "rates", "biases", "gain", "first_block", "out", "cache")
    roles, state = dict(zip(names, node.inputs + node.outputs, strict=True)), op.state
    dtype, keys = spec.type(roles["x"], Tensor).dtype, max(16, power_of_two(state.key_dim))
    span = state.group if rows > 256 else 1  # heads that share a program, and with it their q and k
    parts = zip("qkv", ("key", "key", "value"), state.parts(Code("head")), strict=True)
    values: dict[str, Any] = {
        **{"roles": roles, "schedule": schedule, "state": state, "epsilon": op.epsilon, "unit_epsilon": UNIT_EPSILON},
        **{"keys": keys, "values": max(16, power_of_two(state.value_dim)), "tap_rows": power_of_two(state.taps)},
        **{"page_size": spec.page_bytes // 4, "page_blocks": spec.page_bytes // 4 // state.block_size},
        **{"sequence_fields": SEQUENCE_FIELDS, "sequence_limit": MAX_SEQUENCES, "log2_e": LOG2_E, "Code": Code},
        **{"row": chunk_row(state, schedule.n), "dtype": TRITON_DTYPES[dtype], "item": ITEM_BYTES[dtype], "span": span},
        "bounded": TRITON_DTYPES["f16" if dtype == "bf16" else dtype],
        "strides": {role: kind.stride for role, name in roles.items() if isinstance(kind := spec.types[name], Tensor)},
        "parts": [(name, column, *part) for name, column, part in parts],
    }
    dtypes = parameter_dtypes(spec) | ({"scratch": dtype} if schedule.n else {})
    signature = {name: POINTERS[kind] for name, kind in dtypes.items()}
    lanes = min(rows, ceil_div(4 * target.multiprocessors, state.heads))  # programs that share out a head's sequences
    launches = [("delta_token", schedule.warps, [state.heads, lanes, 1])]
    if schedule.n:
        chunks = min(rows // 2, rows // schedule.n + MAX_SEQUENCES)
        launches += [("delta_chunks", 4, [state.heads // span, chunks, 1])]
        launches += [("delta_scan", schedule.warps, [state.heads, min(rows // 2, lanes), 1])]
    return [
        Program(name, _source(name, name, signature, **values), signature, warps, schedule.stages, str(schedule), grid)
        for name, warps, grid in launches
    ]


def render(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    """The launches of one kernel of the graph, for at most `rows` rows."""
    match spec.schedule.algorithm:
        case "rows":
            return [_rows(spec, rows)]
        case "gemv":
            return [_gemv(spec)]
        case "gemm":
            return _gemm(spec, rows, target)
        case "delta_rule":
            return _delta(spec, rows, target)
    return _attention(spec, rows)


def sampler(logits: Tensor, sampled: int, rows: int) -> list[Program]:
    """Two launches: one summarises the logits in chunks, and one picks each row's token."""
    used_chunks, group = ceil_div(sampled, SAMPLER_CHUNK), 8
    values = {
        **{"fields": SAMPLING_FIELDS, "greedy_below": GREEDY_BELOW, "failed": FAILED, "log2_e": LOG2_E},
        **{"vocabulary": logits.width, "sampled": sampled, "stride": logits.stride, "seats": MAX_SEQUENCES},
        **{"chunk": SAMPLER_CHUNK, "chunks": sampler_chunks(logits.width), "used_chunks": used_chunks},
        **{"group": group, "sweep": min(64, power_of_two(used_chunks))},
    }
    first = {"count": "*i32", "sampling": "*i32", "logits": "*fp32", "scratch": "*fp32", "seen": "*i32"}
    second = first | {"ticket": "*i32", "feed": "*i32", "results": "*i32"}
    launches = (
        ("summarise_logits", first, 4, [ceil_div(used_chunks, group), rows, 1]),
        ("pick_token", second, 8, [rows, 1, 1]),
    )
    return [
        Program(name, _source(name, name, signature, **values), signature, warps, 1, "", grid)
        for name, signature, warps, grid in launches
    ]
