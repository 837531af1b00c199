"""The types of values. Storage format and memory layout are part of a type, so passes change them visibly."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

DType = Literal["bf16", "f16", "f32", "fp8", "i8", "u8"]
ITEM_BYTES: dict[DType, int] = {"bf16": 2, "f16": 2, "f32": 4, "fp8": 1, "i8": 1, "u8": 1}

# A step has a row for each of its tokens, and a few of those are outputs: rows whose logits are wanted.
Rows = Literal["tokens", "outputs"]
DEFAULT_SEQUENCES = 64  # the most in one step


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


BYTE_BLOCK = 128


@dataclass(frozen=True)
class Tensor:
    """An activation, row-major. In fp8, each row has an f32 scale in its padding.

    In i8 it is rounded in blocks of BYTE_BLOCK columns, and each 8 rows are stored as tensor cores take them.
    """

    rows: Rows
    width: int
    dtype: DType = "f32"

    @property
    def scale_column(self) -> int:
        return round_up(self.width, 64)

    @property
    def stride(self) -> int:
        """Rows are padded to whole vectors, and kept from all falling into the same cache sets."""
        stride = self.scale_column + {"fp8": 128, "i8": round_up(16 * self.width // BYTE_BLOCK, 64)}.get(self.dtype, 0)
        return stride + 64 * (stride % 1024 == 0)

    def code_place(self, row: Any, column: Any) -> Any:
        """In i8: a block has the first 16 of every 32 columns for each row, and then the others."""
        within = column // 16 % 2 * (4 * BYTE_BLOCK) + row % 8 * (BYTE_BLOCK // 2) + column % BYTE_BLOCK // 32 * 16
        return row // 8 * (8 * self.stride) + column // BYTE_BLOCK * (8 * BYTE_BLOCK) + within + column % 16

    def block_place(self, row: Any, column: Any) -> Any:
        """In i8, after the codes: a block's four bf16 steps, their f32 sum, and the f32 sum of its values.

        Step j is for columns 8j to 8j + 7 of every 32, which are those of one instruction.
        """
        return row // 8 * (8 * self.stride) + 8 * self.width + column // BYTE_BLOCK * 128 + row % 8 * 16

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
CODE_ALIGNMENT = 32  # a row of codes is padded to a multiple of this many columns


def largest_group(*lengths: int) -> int:
    """The largest of GROUPS that divides them all, or 0."""
    return group if (group := math.gcd(GROUPS[0], *lengths)) in GROUPS else 0


def padded_codes(columns: int) -> int:
    return round_up(columns, CODE_ALIGNMENT)


@dataclass(frozen=True)
class Quantization:
    """How a matrix's values are coded. Every row has an f32 scale; `ir/quantized.py` gives the formula."""

    element: Element
    group: int = 0  # columns that share a further scale: one of GROUPS that divides the row, or 0 for none
    scale: DType = "f16"  # of the groups' scales
    zeros: bool = False  # whether each group of an integer format also has a zero point
    mx: bool = False  # MXFP4: groups of 32 fp4 values whose scales are powers of two, as some matrix units take

    @property
    def bits(self) -> int:
        return int(self.element[-1])

    def __str__(self) -> str:
        return self.element + f"/{self.group}:{self.scale}" * bool(self.group) + "+zeros" * self.zeros + "+mx" * self.mx


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: DType  # when quantized: that of the model's unquantized tensors
    layout: Panels = Panels()
    quantization: Quantization | None = None

    @property
    def parts(self) -> "dict[str, Weight]":
        """The plain arrays that hold this weight, by the suffix of their names. `layout` is that of the first.

        With 4 bits, byte i of each four holds columns i and i + 4 of eight.
        """
        if not (format := self.quantization):
            return {"": self}
        (rows, columns), beside = self.shape, Panels(self.layout.height)
        width = padded_codes(columns) * format.bits // 8
        parts = {
            "": Weight((rows, width), "fp8" if format.element == "fp8" else "u8", self.layout),
            "_rows": Weight((rows, 1), "f32", beside),
        }
        if format.group:
            parts["_scales"] = Weight((rows, columns // format.group), format.scale, beside)
        if format.zeros:
            parts["_zeros"] = Weight((rows, columns // format.group), "i8", beside)
        return parts

    def offset(self, row: Any, column: Any) -> Any:
        return self.layout.offset(row, column, self.shape[-1])

    @property
    def bytes(self) -> int:
        if self.quantization:
            return sum(part.bytes for part in self.parts.values())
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
    arithmetic: DType  # of attention's operands; an i8 cache is widened to it
    every: int = 1  # of each run of this many tokens, only the last is kept

    @property
    def head_size(self) -> int:
        return self.page // self.every * self.depth

    @property
    def page_bytes(self) -> int:
        return self.heads * self.head_size * ITEM_BYTES[self.dtype]

    def offset(self, head: Any, token: Any, dimension: Any) -> Any:
        """An element's place in this cache's part of a page."""
        token = token // self.every if self.every > 1 else token
        matrix = (dimension, token, self.page) if self.transposed else (token, dimension, self.depth)
        return head * self.head_size + self.layout.offset(*matrix)

    def __str__(self) -> str:
        sides = (self.depth, self.page) if self.transposed else (self.page // self.every, self.depth)
        return f"paged {self.dtype}[{self.heads} heads of {self.head_dim}]{list(sides)}{self.layout}"


@dataclass(frozen=True)
class Hidden(Cache):
    """Each token's last hidden state, for a draft head. All such values name the same place in a page."""

    @staticmethod
    def of(width: int) -> "Hidden":
        return Hidden(1, width, 1, round_up(width, 64), "bf16", Panels(1, 64), False, "bf16")


@dataclass(frozen=True)
class State:
    """What one layer of linear attention keeps of a sequence: a block of f32 for each value head, in pages.

    A block is the head's matrix, then the last inputs of the convolution of its q, k and v, oldest first.
    """

    dtype: ClassVar[DType] = "f32"
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def block_size(self) -> int:
        return round_up(self.tail(self.taps - 1), 64)

    def tail(self, tap: Any) -> Any:
        """The place of an earlier input in a block."""
        return tap * (2 * self.key_dim + self.value_dim) + self.key_dim * self.value_dim

    def parts(self, head: Any) -> list[tuple[Any, int, int]]:
        """Of a value head's q, k and v: the first channel, the place in an earlier input, and the width."""
        size, key_head = self.key_dim, head // self.group
        return [
            (key_head * size, 0, size),
            ((key_head + self.key_heads) * size, size, size),
            (head * self.value_dim + 2 * self.key_heads * size, 2 * size, self.value_dim),
        ]

    def __str__(self) -> str:
        return f"state[{self.key_heads}x{self.group} heads of {self.key_dim}x{self.value_dim}, {self.taps} taps]"


@dataclass(frozen=True)
class Ring:
    """Rows for the latest tokens of a sequence, in one page of its state. Position p is in row p % rows."""

    rows: int
    width: int
    dtype: DType

    @property
    def bytes(self) -> int:
        return self.rows * self.width * ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"ring {self.dtype}[{self.rows}, {self.width}]"


Type = Tensor | Index | Weight | Cache | State | Ring
