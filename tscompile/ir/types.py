"""The types of values. Storage format and memory layout are part of a type, so passes change them visibly."""

from dataclasses import dataclass
from typing import Any, Literal

DType = Literal["bf16", "f16", "f32"]
ITEM_BYTES: dict[DType, int] = {"bf16": 2, "f16": 2, "f32": 4}

# A step has a row for each of its tokens, and a few of those are outputs: rows whose logits are wanted.
Rows = Literal["tokens", "outputs"]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


@dataclass(frozen=True)
class Panels:
    """A matrix stored as [rows / height][columns / run][height][run], padded with zeros. Height 1 is row-major."""

    height: int = 1
    run: int = 1

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        return round_up(rows, self.height), round_up(columns, self.run)

    def offset(self, row: Any, column: Any, columns: int) -> Any:
        """The element's place. Works on integers, arrays and the code generators' expressions alike."""
        stride = round_up(columns, self.run)
        if self.height == 1:
            return row * stride + column
        within = column // self.run * (self.height * self.run) + row % self.height * self.run + column % self.run
        return row // self.height * (self.height * stride) + within

    def __str__(self) -> str:
        return "" if self == Panels() else f" panels({self.height}x{self.run})"


@dataclass(frozen=True)
class Tensor:
    """An activation, row-major."""

    rows: Rows
    width: int
    dtype: DType = "f32"

    @property
    def stride(self) -> int:
        """Rows are padded to whole vectors, and kept from all falling into the same cache sets."""
        stride = round_up(self.width, 64)
        return stride + 64 * (stride % 1024 == 0)

    def __str__(self) -> str:
        return f"{self.dtype}[{self.rows}, {self.width}]"


@dataclass(frozen=True)
class Index:
    """One integer a row, read from the step."""

    rows: Rows

    def __str__(self) -> str:
        return f"i32[{self.rows}]"


Element = Literal["int4", "int8", "fp4", "fp8"]  # the floats are e2m1 and e4m3
GROUPS = (128, 64, 32, 16)


@dataclass(frozen=True)
class Quantization:
    """How a matrix's values are coded. Every row has an f32 scale; `ir/quantized.py` gives the formula."""

    element: Element
    group: int = 0  # columns that share a further scale: one of GROUPS that divides the row, or 0 for none
    scale: DType = "f16"  # of the groups' scales
    zeros: bool = False  # whether each group of an integer format also has a zero point

    @property
    def bits(self) -> int:
        return int(self.element[-1])

    def __str__(self) -> str:
        return self.element + f"/{self.group}:{self.scale}" * bool(self.group) + "+zeros" * self.zeros


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: DType  # when quantized: that of the model's unquantized tensors
    layout: Panels = Panels()
    quantization: Quantization | None = None

    @property
    def bytes(self) -> int:
        rows, columns = self.layout.padded(*(1, *self.shape)[-2:])
        return rows * columns * ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.quantization or self.dtype}{list(self.shape)}{self.layout}"


@dataclass(frozen=True)
class Cache:
    """One layer's keys or values, in pages. A head's part of a page is a [page, depth] matrix, or its transpose."""

    heads: int
    head_dim: int
    page: int
    depth: int  # head_dim, padded with zeros
    dtype: DType
    layout: Panels
    transposed: bool

    @property
    def head_size(self) -> int:
        return self.page * self.depth

    @property
    def page_bytes(self) -> int:
        return self.heads * self.head_size * ITEM_BYTES[self.dtype]

    def offset(self, head: Any, token: Any, dimension: Any) -> Any:
        """An element's place in this cache's part of a page."""
        matrix = (dimension, token, self.page) if self.transposed else (token, dimension, self.depth)
        return head * self.head_size + self.layout.offset(*matrix)

    def __str__(self) -> str:
        sides = (self.depth, self.page) if self.transposed else (self.page, self.depth)
        return f"paged {self.dtype}[{self.heads} heads of {self.head_dim}]{list(sides)}{self.layout}"


Type = Tensor | Index | Weight | Cache
