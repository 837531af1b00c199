"""What the formats of quantized checkpoints share: a matrix of codes with a grid of scales, and its form in the IR."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NoReturn

import torch

from tscompile.checkpoint.tensors import DTYPES, Safetensors
from tscompile.errors import CheckpointError
from tscompile.ir.quantized import TORCH_DTYPES, Quantized
from tscompile.ir.types import GROUPS, DType, Element, Quantization, ceil_div, largest_group

INTEGERS: dict[int, Element] = {4: "int4", 8: "int8"}
EXPONENTS = ("U8", "F8_E8M0")  # scales that are powers of two, biased by 127
# For each dtype of stored scales, the IR's smallest that holds all its values.
SCALE_DTYPES: dict[str, DType] = {**DTYPES, "F8_E4M3": "f16", **dict.fromkeys(EXPONENTS, "bf16")}
DAMAGED = "Check that config.json and the weights belong together, or quantize the model again"


def split_bits(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row's fields of 4 or 8 bits, lowest first, as uint8."""
    assert sys.byteorder == "little"
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), 2).flatten(1)


@cache
def even_groups(columns: int, size: int) -> torch.Tensor:
    """Each column's group. Matrices share it: a copy for each expert of a large model would take gigabytes."""
    return torch.arange(columns) // size


def centred(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The signed values of integer codes."""
    return (codes.int() - (1 << bits - 1)).to(torch.int8)


class Module:
    """The tensors named `NAME.PART`. It records the parts that a format looks at; any others stay unexplained."""

    def __init__(self, tensors: Safetensors, name: str) -> None:
        self.tensors, self.name = tensors, name
        self.claimed: set[str] = set()

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def refuse(self, cause: str, remedy: str = DAMAGED) -> NoReturn:
        raise CheckpointError(f"{self.name} {cause}. {remedy}.")

    def dtype(self, part: str) -> str:
        return self.tensors.header(f"{self.name}.{part}")[0]

    def claim(self, part: str, dtypes: Collection[str], *sides: int | None) -> tuple[int, ...]:
        """The part's shape, which must have these `sides` if any are given. None stands for any length but 0."""
        dtype, shape = self.tensors.header(f"{self.name}.{part}")
        if dtype not in dtypes:
            self.refuse(f"stores {part} as {dtype}", f"Use a checkpoint that has it as {' or '.join(dtypes)}")
        fits = len(shape) == len(sides) and all(side in (None, n) for side, n in zip(sides, shape, strict=True))
        if 0 in shape or (sides and not fits):
            wanted = ", ".join(str(side or "any") for side in sides)
            self.refuse(f"has {part} of shape {list(shape)}, and its format calls for [{wanted}]")
        self.claimed.add(f"{self.name}.{part}")
        return shape

    def read(self, part: str) -> torch.Tensor:
        return self.tensors.read(f"{self.name}.{part}")

    def read_scales(self, part: str) -> torch.Tensor:
        scales = self.read(part)
        return (scales.view(torch.float8_e8m0fnu) if self.dtype(part) in EXPONENTS else scales).float()

    def bits(self, count: int, words: int) -> int:
        """The width of the integers, given that `count` of them fill `words` of 32 bits."""
        if not (fitting := [bits for bits in INTEGERS if ceil_div(bits * count, 32) == words]):
            self.refuse(f"has {32 * words / count:.3g} bits a value", "Use a checkpoint with 4 or 8")
        return fitting[0]

    def read_groups(self, part: str, columns: int, count: int) -> torch.Tensor:
        """Which of `count` groups each column is in."""
        self.claim(part, ("I32", "I64"), columns)
        groups = self.read(part).long()
        if groups.min() < 0 or groups.max() >= count:
            self.refuse(f"has scales for {count} groups, and its {part} names others")
        return groups


@dataclass(frozen=True)
class Matrix:
    """weight[n, k] = (value of codes[n, k] - zeros[b, g]) * scales[b, g] * factor, for b = n // height, g = groups[k].

    The callables read the data, so that no more than one matrix need be in memory.
    """

    module: Module
    element: Element
    rows: int
    groups: torch.Tensor
    codes: Callable[[], torch.Tensor]  # as in `Quantized`
    scales: Callable[[], torch.Tensor]  # float32
    scale_dtype: DType
    zeros: Callable[[], torch.Tensor] | None = None  # int8
    height: int = 1
    factor: float = 1.0
    exponents: bool = False  # whether the scales are stored as such

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.groups)

    @cached_property
    def order(self) -> torch.Tensor | None:
        """The columns in an order that makes each group contiguous, unless they already are."""
        return self.groups.argsort(stable=True) if (self.groups.diff() < 0).any() else None

    @cached_property
    def format(self) -> Quantization:
        zeros = self.zeros is not None and bool(self.zeros().any())
        if not zeros and not self.groups.any():
            return Quantization(self.element)
        counts = self.groups.bincount()
        if not (group := largest_group(*counts.tolist())):
            self.module.refuse(
                f"has a group of {counts[counts % min(GROUPS) > 0][0]} columns",
                f"Use a checkpoint whose groups and rows are multiples of {min(GROUPS)} long",
            )
        mx = self.exponents and (self.element, group) == ("fp4", 32)
        return Quantization(self.element, group, self.scale_dtype if self.groups.any() else "f16", zeros, mx)

    def read(self) -> Quantized:
        kind, codes, scales = self.format, self.codes(), self.scales()
        if not (scales * self.factor).isfinite().all() or (kind.element == "fp8" and (codes & 127 == 127).any()):
            self.module.refuse("holds infinite or NaN values", "Download it again, or quantize the model again")
        codes = codes.contiguous() if self.order is None else codes.index_select(1, self.order)
        blocks, row_scales = torch.arange(self.rows) // self.height, torch.full((self.rows,), self.factor)
        if not self.groups.any():
            row_scales, scales = row_scales * scales[blocks, 0], torch.ones_like(scales)
        if not kind.group:
            return Quantized(kind, codes, row_scales)
        places = blocks[:, None], self.groups.sort().values[:: kind.group]
        zeros = self.zeros()[places] if self.zeros and kind.zeros else None
        return Quantized(kind, codes, row_scales, scales[places].to(TORCH_DTYPES[kind.scale]), zeros)


# Describes a module's weight, or gives None if it is not quantized.
Describer = Callable[[Module], Matrix | None]
