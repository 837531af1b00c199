"""GPTQ and AWQ: integers packed into `qweight`, with `qzeros` and `scales`. All three have a column for each output."""

from collections.abc import Callable
from functools import partial

import torch

from tscompile.checkpoint.config import Config
from tscompile.checkpoint.tensors import DTYPES
from tscompile.ir.types import ceil_div
from tscompile.quant.stored_matrix import INTEGERS, Describer, Matrix, Module, centred, even_groups, split_bits

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight consecutive outputs lies in its word
GPTQ_FORMATS = {"gptq": 1, "gptq_v2": 0}  # how much less than a zero point is stored


def _check_bits(settings: Config, name: str, allowed: tuple[int, ...]) -> None:
    if settings.get(name, 4) not in allowed:
        settings.refuse(name, f"for this format tscompile implements {' and '.join(map(str, allowed))} bits")


def _stated_groups(module: Module, settings: Config, columns: int, count: int) -> torch.Tensor:
    """`group_size` applies unless it is -1, or this module has a size of its own."""
    size = settings.integer("group_size", -1, least=-1)
    if size < 1 or ceil_div(columns, size) != count:
        if columns % count:
            module.refuse(f"has scales for {count} groups, which do not fit its {columns} columns")
        size = columns // count
    return even_groups(columns, size)


def _matrix(
    module: Module,
    bits: int,
    groups: torch.Tensor,
    codes: Callable[[], torch.Tensor],
    zeros: Callable[[], torch.Tensor],
) -> Matrix:
    """`codes` and `zeros` give unsigned integers with a column for each output, and perhaps padding."""
    rows = module.claim("scales", DTYPES)[1]
    return Matrix(
        module,
        INTEGERS[bits],
        rows,
        groups,
        codes=lambda: codes()[: len(groups), :rows].T,
        scales=lambda: module.read_scales("scales").T,
        scale_dtype=DTYPES[module.dtype("scales")],
        zeros=lambda: centred(zeros()[:, :rows], bits).T,
    )


def awq(settings: Config) -> Describer:
    for name in ("bits", "w_bit"):
        _check_bits(settings, name, (4,))
    for name in ("version", "format", "checkpoint_format"):
        if str(settings.get(name, "gemm")).lower() != "gemm":
            settings.refuse(name, "of AWQ's layouts tscompile implements only GEMM. Use a checkpoint in that one")
    if settings.get("backend") == "llm-awq":
        settings.refuse("backend", "of AWQ's layouts tscompile implements only GEMM. Use a checkpoint in that one")
    settings.only({"rotation": None, "adapter": None})

    def describe(module: Module) -> Matrix | None:
        if "qweight" not in module:
            return None
        count, rows = module.claim("scales", DTYPES, None, None)
        columns, words = module.claim("qweight", ("I32",), None, ceil_div(rows, 8))

        def outputs(part: str) -> torch.Tensor:
            return split_bits(module.read(part), 4).view(-1, words, 8)[..., AWQ_NIBBLES].flatten(1)

        module.claim("qzeros", ("I32",), count, words)
        groups = _stated_groups(module, settings, columns, count)
        return _matrix(module, 4, groups, partial(outputs, "qweight"), partial(outputs, "qzeros"))

    return describe


def _gptq_zeros(module: Module, bits: int, offset: int, borrows: bool) -> torch.Tensor:
    """Format v1 wraps a zero point of 0. A tool that subtracts from the whole word then borrows from the next field."""
    words = module.read("qzeros")
    if borrows:
        return split_bits(words + offset * (0x11111111 if bits == 4 else 0x01010101), bits)
    return (split_bits(words, bits) + offset) & (1 << bits) - 1


def _check_symmetry(module: Module, zeros: torch.Tensor, offset: int, stated: bool) -> None:
    """A symmetric matrix's zero points are known, so they show whether the checkpoint's label is true."""
    if (zeros == 2 * offset - 1).all():
        label, actual = sorted(GPTQ_FORMATS, key=lambda name: GPTQ_FORMATS[name] != offset)
        module.refuse(
            f"has the zero points of format {actual}, and the checkpoint is labelled {label}",
            f'Set checkpoint_format to "{actual}" in its quantization settings',
        )
    if stated and zeros.any():
        module.refuse(
            "has asymmetric zero points, and the checkpoint says sym: true", "If they are right, set it false"
        )


def gptq(settings: Config) -> Describer:
    _check_bits(settings, "bits", tuple(INTEGERS))
    settings.only({"is_marlin_format": False, "rotation": None, "adapter": None})
    offsets = [settings.choice(name, GPTQ_FORMATS) for name in ("checkpoint_format", "format") if settings.get(name)]
    if len(set(offsets)) > 1:
        settings.refuse("format", "checkpoint_format says otherwise. Remove the one that is wrong")
    offset, act_order = offsets[0] if offsets else 1, settings.flag("desc_act", False)
    borrows = "gptqmodel" in str(settings.section("meta").get("quantizer"))
    symmetric = settings.flag("sym", True)
    # `dynamic` may give some modules other settings. What they store says which.
    all_symmetric = symmetric and "sym" in settings.values and not settings.get("dynamic")

    def describe(module: Module) -> Matrix | None:
        if "qweight" not in module:
            return None
        count, rows = module.claim("scales", DTYPES, None, None)
        bits = module.bits(rows, module.claim("qzeros", ("I32",), count, None)[1])
        columns = module.claim("qweight", ("I32",), None, rows)[0] * 32 // bits
        if "g_idx" in module:
            groups = module.read_groups("g_idx", columns, count)
        elif act_order and count > 1:
            module.refuse("has no g_idx, which desc_act calls for")
        else:
            groups = _stated_groups(module, settings, columns, count)
        zeros = partial(_gptq_zeros, module, bits, offset, borrows)
        if symmetric:
            _check_symmetry(module, centred(zeros()[:, :rows], bits), offset, all_symmetric)
        return _matrix(module, bits, groups, lambda: split_bits(module.read("qweight").T, bits).T, zeros)

    return describe
