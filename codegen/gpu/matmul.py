"""The programs of a matmul."""

from dataclasses import replace
from functools import partial
from typing import Any

from tscompile.codegen.gpu.banks import BankView
from tscompile.codegen.gpu.chains import weight_tile
from tscompile.codegen.gpu.rendering import POINTERS, Program, branches_of, program_of, source_of
from tscompile.codegen.spec import Spec
from tscompile.ir.ops import Product, expect
from tscompile.ir.types import ITEM_BYTES, Tensor, Weight, ceil_div, padded_codes
from tscompile.passes.problems import power_of_two, thread_columns
from tscompile.passes.schedule import skinny_schedule
from tscompile.targets import MAX_SEQUENCES, Gpu


def _matmul_values(spec: Spec, parts: int = 1) -> dict[str, Any]:
    name = spec.anchor.inputs[1]
    weight, (branches, tiles) = spec.type(name, Weight), branches_of(spec, parts)
    values = {"weight": name, "height": weight.shape[0], "depth": weight.shape[1], "branches": branches, "tiles": tiles}
    values["format"] = weight.quantization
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
    format, span, depth = weight.quantization, thread_columns(weight), weight.shape[1]
    return {
        **{"x": x, "x_type": spec.type(x, Tensor), "bits": format.bits if format else 16},
        **{"span": span, "parts": range(0, depth, 4 * spec.schedule.warps * span), "whole": power_of_two(depth)},
    }


def gemm(spec: Spec, rows: int, target: Gpu) -> list[Program]:
    if spec.schedule.algorithm == "skinny":
        values = _matmul_values(spec) | _fragment_values(spec)
        return [
            program_of(
                spec,
                [ceil_div(spec.schedule.few or rows, spec.schedule.m), values["tiles"], 1],
                {},
                halved=False,
                **values,
            )
        ]
    schedule, arithmetic, (x, name) = spec.schedule, expect(spec.anchor.op, Product).arithmetic, spec.anchor.inputs[:2]
    x_type, weight, halved = spec.type(x, Tensor), spec.type(name, Weight), schedule.n > 128
    values, (height, depth) = _matmul_values(spec, 1 + halved), weight.shape
    decodes, right = bool(weight.quantization) and arithmetic == "float", "scratch" if arithmetic == "expand" else name
    maps = {}
    if not decodes:
        maps[x] = ([schedule.m, schedule.k], [rows, depth, x_type.stride])
        stride = padded_codes(depth) if weight.quantization else weight.offset(1, 0)
        maps[right] = ([schedule.n, schedule.k], [height, depth, stride])
    pointers = (
        {"scratch": str(x_type.dtype)} if arithmetic == "expand" else {"x_scales": "f32"} if arithmetic == "fp8" else {}
    )
    pointers |= {f"{name}_start": "u8"} if schedule.prefetch else {}
    values["row_bytes"] = weight.parts[""].bytes // height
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
    product = program_of(spec, grid, maps, "gemm", pointers, **about, **values)
    if schedule.few:
        other = skinny_schedule(weight)
        other = replace(other, few=schedule.few, stages=schedule.few_stages or other.stages)
        return [*gemm(replace(spec, kernel=replace(spec.kernel, schedule=other)), rows, target), product]
    return [_expansion(name, weight, x_type.dtype, values), product] if arithmetic == "expand" else [product]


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
    listing = Program("list_picks", source, signature, 1 if rows <= MAX_SEQUENCES else 8, 1, "", [banks.count, 1, 1])
    return [listing, program_of(spec, grid, maps, "banked_gemm", {"scratch": "i32"}, **values)]
