"""Renders each kernel as Triton source, and works out its grid and arguments."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tscompile.codegen.backend import parameter_names
from tscompile.codegen.cache import digest
from tscompile.codegen.gpu.chains import TRITON_DTYPES, Code, SourceTiles
from tscompile.codegen.spec import Spec
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import Norm, PagedAttention, expect
from tscompile.ir.types import ITEM_BYTES, Cache, Tensor, Weight, ceil_div
from tscompile.passes.memory import SAMPLER_CHUNK, partial_width, sampler_chunks
from tscompile.passes.schedule import power_of_two
from tscompile.targets import MAX_SEQUENCES, Gpu
from tsrun.sampling import FAILED, GREEDY_BELOW
from tsrun.step import SAMPLING_FIELDS, SEQUENCE_FIELDS

POINTERS = {"bf16": "*bf16", "f16": "*fp16", "f32": "*fp32", "i32": "*i32"}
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


def _program(spec: Spec, grid: list[int], maps: dict[str, tuple[list[int], list[int]]], **values: Any) -> Program:
    """`maps` gives the box, and the rows, columns and stride, of each operand that is read through a tensor map."""
    schedule = spec.schedule
    names = [*parameter_names(spec), *["feed"] * ("tokens" in spec.parameters)]
    signature = {name: POINTERS[getattr(spec.types.get(name), "dtype", "i32")] for name in names}
    if "scratch" in signature:
        signature["scratch"] = "*fp32"
    signature |= {name: f"tensordesc<{signature[name][1:]}{box}>" for name, (box, _) in maps.items()}
    source = _source(schedule.algorithm, spec.kernel.title, signature, schedule=schedule, **values)
    shapes = {name: shape for name, (_, shape) in maps.items()}
    return Program(
        spec.kernel.title, source, signature, schedule.warps, schedule.stages or 1, str(schedule), grid, shapes
    )


def _branches(spec: Spec, parts: int = 1) -> tuple[list[dict[str, Any]], int]:
    """Each chain with its run of column tiles, and the number of tiles. A tile is finished in `parts` pieces."""
    branches, tiles, numbers = [], 0, itertools.count()
    for chain in spec.chains:
        step = columns = spec.schedule.n
        if chain.norm:
            step = expect(chain.norm.op, Norm).span
            columns = power_of_two(step)
        elif not chain.root:
            step = columns = min(columns, power_of_two(chain.width))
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


def _matmul(spec: Spec, rows: int, target: Gpu) -> Program:
    schedule, (x, name) = spec.schedule, spec.anchor.inputs[:2]
    weight, halved = spec.type(name, Weight), schedule.n > 128
    height, depth = weight.shape
    stride = weight.layout.offset(1, 0, depth)
    branches, tiles = _branches(spec, 1 + halved)
    shared: dict[str, Any] = {"branches": branches, "tiles": tiles, "weight": name, "depth": depth}
    if schedule.algorithm == "gemm":
        maps = {
            x: ([schedule.m, schedule.k], [rows, depth, spec.type(x, Tensor).stride]),
            name: ([schedule.n, schedule.k], [height, depth, stride]),
        }
        programs = ceil_div(rows, schedule.m) * tiles
        grid = [min(programs, schedule.resident * target.multiprocessors or programs), 1, 1]
        return _program(
            spec, grid, maps, x=x, band=(2048 if depth <= 4096 else 1024) // schedule.m, halved=halved, **shared
        )
    norm, chunk = spec.prologue, schedule.warps * 32 * 16 // ITEM_BYTES[weight.dtype]  # 16 bytes a thread
    return _program(
        *(spec, [tiles, 1, 1], {}),
        x=norm.inputs[0] if norm else x,
        norm=norm and norm.op,
        norm_weights=norm.inputs[1:] if norm else (),
        chunk=chunk,
        parts=range(0, depth, chunk),
        weight_stride=stride,
        **shared,
    )


def _attention(spec: Spec, rows: int) -> list[Program]:
    schedule, op = spec.schedule, expect(spec.anchor.op, PagedAttention)
    queries, keys, values, out = spec.anchor.inputs + spec.anchor.outputs
    q, kind = spec.type(queries, Tensor), spec.type(keys, Cache)
    group, width = q.width // (kind.heads * kind.head_dim), power_of_two(kind.depth)
    shared = {
        **{"queries": queries, "keys": keys, "values": values, "out": out, "cache": kind, "group": group},
        **{"width": width, "stride": q.stride, "window": op.window, "scale": op.scale * LOG2_E},
        "dtype": TRITON_DTYPES[kind.dtype],
        "tile_tokens": schedule.m // group,
        "page_blocks": kind.page // schedule.n,
        "page_size": spec.page_bytes // ITEM_BYTES[kind.dtype],
        "partial_width": partial_width(kind),
        "sequence_fields": SEQUENCE_FIELDS,
        "sequence_limit": 1 if rows == 1 else MAX_SEQUENCES,
    }
    tiles = min(rows, rows // (schedule.m // group) + MAX_SEQUENCES)
    if not schedule.splits:
        pages = ([schedule.n, width], [ENDLESS, kind.depth, kind.depth])
        return [_program(spec, [kind.heads, tiles, 1], {keys: pages, values: pages}, **shared)]
    split = _program(spec, [kind.heads, schedule.splits, tiles], {}, **shared)
    signature = {"count": "*i32", "positions": "*i32", "scratch": "*fp32", out: split.signature[out]}
    source = _source("combine", "combine", signature, schedule=schedule, **shared)
    warps = max(1, min(4, schedule.splits * width // 1024))
    return [split, Program("combine", source, signature, warps, 1, "", [kind.heads * group, rows, 1])]


def render(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    """The launches of one kernel of the graph, for at most `rows` rows."""
    match spec.schedule.algorithm:
        case "rows":
            return [_rows(spec, rows)]
        case "gemv" | "gemm":
            return [_matmul(spec, rows, target)]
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
