"""The programs of a matmul."""

from dataclasses import replace
from functools import partial
from typing import Any

from tscompile.codegen.gpu.banks import BankView
from tscompile.codegen.gpu.chains import Code, weight_tile
from tscompile.codegen.gpu.rendering import POINTERS, Program, branches_of, program_of, source_of
from tscompile.codegen.spec import Spec
from tscompile.ir.ops import Product, expect
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import BYTE_BLOCK, ITEM_BYTES, Tensor, Weight, ceil_div, padded_codes, round_up
from tscompile.passes.gpu_matmuls import skinny_schedule
from tscompile.passes.memory import expansion_bytes
from tscompile.passes.problems import power_of_two, thread_columns
from tscompile.targets import SMALL_STEP, Gpu


def _matmul_values(spec: Spec, parts: int = 1) -> dict[str, Any]:
    name = spec.anchor.inputs[1]
    weight, (branches, tiles) = spec.type(name, Weight), branches_of(spec, parts)
    values = {"weight": name, "height": weight.shape[0], "depth": weight.shape[1], "branches": branches, "tiles": tiles}
    values |= {"format": weight.quantization, "row_bytes": weight.parts[""].bytes // weight.shape[0]}
    values["requested"] = spec.schedule.algorithm == "skinny"
    return values | {"weight_tile": partial(weight_tile, name, weight), "banks": BankView.of(spec)}


def gemv(spec: Spec) -> Program:
    weight, values, norm = spec.type(spec.anchor.inputs[1], Weight), _matmul_values(spec), spec.prologue
    threads, span, banks = 32 * spec.schedule.warps, thread_columns(weight), values["banks"]
    depth = values["depth"] = weight.shape[1] * (banks.slots if banks and banks.mixed else 1)
    values |= {"x": (norm or spec.anchor).inputs[0], "norm": norm and norm.op, "parts": range(0, depth, threads * span)}
    values |= {"norm_weights": norm.inputs[1:] if norm else ()}
    grid = [values["tiles"], 1, 1]
    if not weight.quantization:
        return program_of(spec, grid, {}, chunk=threads * span, weight_stride=weight.offset(1, 0), **values)
    values |= {"integer": expect(spec.anchor.op, Product).arithmetic == "int8"}
    return program_of(
        spec, grid, {}, "quantized_gemv", threads=threads, span=span, padded=padded_codes(depth), **values
    )


def _expansion(name: str, weight: Weight, dtype: str, values: dict[str, Any]) -> Program:
    (height, depth), m, n = weight.shape, 16, 256
    signature = {name + suffix: POINTERS[part.dtype] for suffix, part in weight.parts.items()} | {
        "scratch": POINTERS[dtype]
    }
    source = source_of("expand", "expand", signature, quantized=True, m=m, n=n, stride=padded_codes(depth), **values)
    return Program("expand", source, signature, 4, 1, "", [ceil_div(depth, n), ceil_div(height, m), 1])


def _fragment_values(spec: Spec) -> dict[str, Any]:
    x, weight = spec.anchor.inputs[0], spec.type(spec.anchor.inputs[1], Weight)
    format, x_type, depth = weight.quantization, spec.type(x, Tensor), weight.shape[1]
    span = BYTE_BLOCK // 4 if x_type.dtype == "i8" else thread_columns(weight)
    return {
        **{"x": x, "x_type": x_type, "code": Code, "bits": format.bits if format else 16},
        **{"span": span, "parts": range(0, depth, 4 * spec.schedule.warps * span), "whole": power_of_two(depth)},
    }


def _skinny(spec: Spec, rows: int) -> Program:
    values = _matmul_values(spec) | _fragment_values(spec)
    grid = [ceil_div(spec.schedule.few or rows, spec.schedule.m), values["tiles"], 1]
    return program_of(spec, grid, {}, halved=False, **values)


def _rescheduled(spec: Spec, schedule: Schedule) -> Spec:
    return replace(spec, kernel=replace(spec.kernel, schedule=schedule))


def _add_splits(spec: Spec, rows: int, pointers: dict[str, str], values: dict[str, Any]) -> Program:
    values = values | {"requested": True, "few": spec.schedule.few}
    spec = _rescheduled(
        spec, Schedule("gemm", 512 // spec.schedule.n, spec.schedule.n, splits=spec.schedule.splits, warps=4)
    )
    grid = [ceil_div(rows, spec.schedule.m), values["tiles"], 1]
    return replace(program_of(spec, grid, {}, "add_splits", pointers, **values), schedule="")


def gemm(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    if spec.schedule.algorithm == "skinny":
        return [_skinny(spec, rows)]
    schedule, arithmetic, (x, name) = spec.schedule, expect(spec.anchor.op, Product).arithmetic, spec.anchor.inputs[:2]
    x_type, weight, halved = spec.type(x, Tensor), spec.type(name, Weight), schedule.n > 128
    values, (height, depth) = _matmul_values(spec, 1 + halved), weight.shape
    decodes, right = bool(weight.quantization) and arithmetic == "float", "scratch" if arithmetic == "expand" else name
    values |= {"x": x, "x_type": x_type, "right": right, "decodes": decodes, "halved": halved}
    values["band"] = (2048 if depth * ITEM_BYTES[x_type.dtype] <= 8192 else 1024) // schedule.m
    maps, pointers, before, after = {}, {}, [], []
    if not decodes:
        maps[x] = ([schedule.m, schedule.k], [rows, depth, x_type.stride])
        stride = padded_codes(depth) if weight.quantization else weight.offset(1, 0)
        maps[right] = ([schedule.n, schedule.k], [height, depth, stride])
    if arithmetic == "expand":
        pointers["scratch"], before = str(x_type.dtype), [_expansion(name, weight, x_type.dtype, _matmul_values(spec))]
    if arithmetic == "fp8":
        pointers["x_scales"] = "f32"
    if schedule.prefetch:
        pointers[f"{name}_start"] = "u8"
    if schedule.splits:
        pointers["scratch_start"] = "f32"
        values["terms_start"] = expansion_bytes(x_type, weight) // 4 * (arithmetic == "expand")
        values["share"] = round_up(ceil_div(depth, schedule.splits), schedule.k)
        after = [_add_splits(spec, rows, pointers, values)]
    if schedule.few:
        other = skinny_schedule(weight, schedule.few)
        other = replace(other, few=schedule.few, stages=schedule.few_stages or other.stages)
        before = [_skinny(_rescheduled(spec, other), rows)]
    programs = ceil_div(rows, schedule.m) * values["tiles"]
    grid = [min(programs, schedule.resident * target.multiprocessors or programs), schedule.splits or 1, 1]
    return [*before, program_of(spec, grid, maps, "gemm", pointers, **values), *after]


def banked_gemm(spec: Spec, rows: int, banks: BankView) -> list[Program]:
    schedule, name = spec.schedule, spec.anchor.inputs[1]
    values = _matmul_values(spec, 1 + (schedule.n > 128))
    weight, picks = spec.type(name, Weight), rows * banks.slots
    values |= {"right": name, "decodes": bool(weight.quantization)} | _fragment_values(spec)
    values |= {"halved": schedule.n > 128, "lists": power_of_two(banks.count), "capacity": rows}
    mapped = schedule.algorithm == "gemm" and not weight.quantization
    maps = {} if not mapped else {name: ([schedule.n, schedule.k], [*weight.shape, weight.shape[1]])}
    tiles = min(picks, picks // schedule.m + banks.count, banks.count * ceil_div(rows, schedule.m))
    grid = [tiles * banks.height // schedule.n, 1, 1]
    if not banks.choices:
        return [program_of(spec, grid, maps, "banked_gemm", **values)]
    signature = {"count": "*i32", banks.choices: "*fp32", "scratch": "*i32"}
    source = source_of(
        "list_picks", "list_picks", signature, padded_slots=power_of_two(banks.slots), block=min(rows, 512), **values
    )
    listing = Program("list_picks", source, signature, 1 if rows <= SMALL_STEP else 8, 1, "", [banks.count, 1, 1])
    return [listing, program_of(spec, grid, maps, "banked_gemm", {"scratch": "i32"}, **values)]
