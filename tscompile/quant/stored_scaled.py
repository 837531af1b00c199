"""compressed-tensors, FP8 and ModelOpt: a row of codes for each output, with a scale for each block of the matrix."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch

from tscompile.checkpoint.config import Config
from tscompile.checkpoint.tensors import DTYPES
from tscompile.ir.types import Element, ceil_div
from tscompile.quant.stored_matrix import (
    EXPONENTS,
    INTEGERS,
    SCALE_DTYPES,
    Describer,
    Matrix,
    Module,
    centred,
    even_groups,
    split_bits,
)

Block = tuple[int, int]  # the rows and columns that share a scale
FP4_BLOCKS = [(1, 16), (1, 32)]  # NVFP4 and MXFP4
COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense"),
)
STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")


def _one_of(settings: Config, name: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    return settings.choice(name, {choice: choice for choice in choices}, choices[0])


def _nested(settings: Config, name: str) -> Config:
    return Config(settings.section(name), f"{name} of {settings.origin}")


def _entries(settings: Config, name: str) -> list[Config]:
    section = _nested(settings, name)
    return [_nested(section, key) for key in section.values]


def _stated_blocks(settings: Config, name: str) -> list[Block]:
    if (sides := settings.get(name)) is None:
        return []
    if not (isinstance(sides, list) and len(sides) == 2 and all(type(side) is int and side > 0 for side in sides)):
        settings.refuse(name, "it must be two positive whole numbers")
    return [(sides[0], sides[1])]


def _matrix(
    module: Module,
    element: Element,
    shape: tuple[int, ...],
    codes: Callable[[], torch.Tensor],
    scale: str,
    blocks: Collection[Block],
) -> Matrix:
    """The scales cover the tensor, a row, or one of `blocks`. Their shape says which; the last block may be partial."""
    rows, columns = shape
    stored = module.claim(scale, SCALE_DTYPES)
    grid = (*stored, 1, 1)[: max(2, len(stored))]
    fitting = {
        (min(height, rows), min(width, columns))
        for height, width in [*blocks, (rows, columns), (1, columns)]
        if (ceil_div(rows, height), ceil_div(columns, width)) == grid
    }
    if len(fitting) != 1:
        module.refuse(
            f"is {rows} by {columns}, and its {scale} of shape {list(stored)} fits "
            f"{'several' if fitting else 'none'} of the block sizes that the settings give: {sorted(set(blocks))}"
        )
    height, width = fitting.pop()
    return Matrix(
        module,
        element,
        rows,
        even_groups(columns, width),
        codes,
        scales=lambda: module.read_scales(scale).view(grid),
        scale_dtype=SCALE_DTYPES[module.dtype(scale)],
        height=height,
        exponents=module.dtype(scale) in EXPONENTS,
    )


def _floats(module: Module, part: str, scale: str, blocks: Collection[Block]) -> Matrix:
    """FP8, or bytes that each hold two FP4 values."""
    rows, width = module.claim(part, ("F8_E4M3", "U8", "I8"), None, None)
    if module.dtype(part) == "F8_E4M3":
        return _matrix(module, "fp8", (rows, width), lambda: split_bits(module.read(part), 8), scale, blocks)
    return _matrix(module, "fp4", (rows, 2 * width), lambda: split_bits(module.read(part), 4), scale, FP4_BLOCKS)


def _scalar(module: Module, part: str) -> float:
    if math.prod(module.claim(part, DTYPES)) != 1 or not 0 < (value := float(module.read(part))) < math.inf:
        module.refuse(f"has a {part} that is not one positive number")
    return value


def _is_coded(module: Module) -> bool:
    return "weight" in module and module.dtype("weight") not in DTYPES


def fp8(settings: Config) -> Describer:
    _one_of(settings, "fmt", ("e4m3", "float8_e4m3fn"))
    _one_of(settings, "scale_fmt", ("float", "ue8m0"))
    blocks = _stated_blocks(settings, "weight_block_size")

    def describe(module: Module) -> Matrix | None:
        scale = next((part for part in ("weight_scale", "scale") if part in module), "weight_scale_inv")
        return _floats(module, "weight", scale, blocks) if _is_coded(module) else None

    return describe


def modelopt(settings: Config) -> Describer:
    for scope in (settings, *_entries(settings, "quantized_layers")):
        _one_of(scope, "quant_algo", MODELOPT_ALGORITHMS)

    def describe(module: Module) -> Matrix | None:
        if not _is_coded(module):
            return None
        matrix = _floats(module, "weight", "weight_scale", [])
        return replace(matrix, factor=_scalar(module, "weight_scale_2")) if matrix.element == "fp4" else matrix

    return describe


def _packed_integers(module: Module, blocks: Collection[Block]) -> Matrix:
    rows, words = module.claim("weight_packed", ("I32",), None, None)
    module.claim("weight_shape", ("I32", "I64"), 2)
    shape = module.read("weight_shape").tolist()
    if shape[0] != rows or shape[1] < 1:
        module.refuse(f"has {rows} packed rows, and a weight_shape of {shape}")
    bits = module.bits(shape[1], words)

    def codes() -> torch.Tensor:
        return split_bits(module.read("weight_packed"), bits)[:, : shape[1]]

    return _matrix(module, INTEGERS[bits], tuple(shape), codes, "weight_scale", blocks)


def _byte_integers(module: Module, bits: int, blocks: Collection[Block]) -> Matrix:
    def codes() -> torch.Tensor:
        shifted = module.read("weight").view(torch.uint8) + (1 << bits - 1)
        if int(shifted.max()) >> bits:
            module.refuse(f"has values beyond the {bits} bits that the settings give")
        return shifted

    shape = module.claim("weight", ("I8",), None, None)
    return _matrix(module, INTEGERS[bits], shape, codes, "weight_scale", blocks)


def _with_zero_points(matrix: Matrix) -> Matrix:
    """They lie like the scales. Packed ones run down the rows."""
    module, part = matrix.module, "weight_zero_point"
    if matrix.element not in INTEGERS.values():
        module.claim(part, SCALE_DTYPES)
        if module.read(part).float().any():
            module.refuse("has floating-point codes with zero points", "Use a symmetric checkpoint")
        return matrix
    rows, count = matrix.scales().shape
    if module.dtype(part) == "I8":
        module.claim(part, ("I8",), *module.claim("weight_scale", SCALE_DTYPES) or [1])
        return replace(matrix, zeros=lambda: module.read(part).view(rows, count))
    bits = int(matrix.element[-1])
    module.claim(part, ("I32",), ceil_div(rows * bits, 32), count)
    return replace(matrix, zeros=lambda: centred(split_bits(module.read(part).T, bits), bits).T[:rows])


def _describe_compressed(module: Module, schemes: list[Config], blocks: list[Block]) -> Matrix | None:
    def always(name: str, value: object) -> bool:
        """Whether all integer schemes have this setting, so that it holds whichever is the module's."""
        stated = [scheme.get(name) for scheme in schemes if scheme.get("type", "int") == "int"]
        return bool(stated) and all(each == value for each in stated)

    if "weight_packed" in module and module.dtype("weight_packed") == "U8":
        matrix = _floats(module, "weight_packed", "weight_scale", blocks)
        if module.dtype("weight_scale") == "F8_E4M3":
            matrix = replace(matrix, factor=1 / _scalar(module, "weight_global_scale"))
    elif "weight_packed" in module:
        matrix = _packed_integers(module, blocks)
    elif not _is_coded(module):
        return None
    elif module.dtype("weight") == "F8_E4M3":
        matrix = _floats(module, "weight", "weight_scale", blocks)
    else:
        matrix = _byte_integers(module, 4 if always("num_bits", 4) else 8, blocks)
    integers = matrix.element in INTEGERS.values()
    if "weight_zero_point" in module or (integers and always("symmetric", False)):
        matrix = _with_zero_points(matrix)
    if "weight_g_idx" in module or (integers and always("actorder", "group")):
        count = int(matrix.groups[-1]) + 1
        matrix = replace(matrix, groups=module.read_groups("weight_g_idx", matrix.shape[1], count))
    return matrix


def compressed_tensors(settings: Config) -> Describer:
    settings.only({"transform_config": {}, "moe_sparsity_config": {}})
    if _nested(settings, "sparsity_config").get("format", "dense") != "dense":
        settings.refuse("sparsity_config", "tscompile reads only dense storage. Save the checkpoint in that form")
    groups, blocks = _entries(settings, "config_groups"), []
    for scope in (settings, *groups):
        _one_of(scope, "format", COMPRESSED_FORMATS)
    schemes = [_nested(group, "weights") for group in groups if group.get("weights")]
    for scheme in schemes:
        _one_of(scheme, "type", ("int", "float"))
        _one_of(scheme, "strategy", STRATEGIES)
        if scheme.integer("num_bits", 8) not in INTEGERS:
            scheme.refuse("num_bits", "tscompile implements 4 and 8 bits")
        if (size := scheme.integer("group_size", -1, least=-1)) > 0:
            blocks.append((1, size))
        blocks += _stated_blocks(scheme, "block_structure")
    return partial(_describe_compressed, schemes=schemes, blocks=blocks)
