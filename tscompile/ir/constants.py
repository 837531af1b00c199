"""Where a weight's values come from. Passes compose these recipes, and no data is read until it is written out."""

from dataclasses import dataclass

from tscompile.ir.types import DType

F16_MAX, INPUT_LENGTH = 65504.0, 32.0


@dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint."""

    name: str
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.name!r}{'.T' if self.transposed else ''}"


@dataclass(frozen=True)
class Literal:
    values: tuple[float, ...]

    def __str__(self) -> str:
        return f"[{', '.join(f'{value:.4g}' for value in self.values[:4])}, ...]"


@dataclass(frozen=True)
class Stacked:
    """The rows of the parts: one part after another, or alternating."""

    parts: tuple["Constant", ...]
    interleaved: bool = False

    def __str__(self) -> str:
        return f"{'interleave' if self.interleaved else 'stack'}({', '.join(map(str, self.parts))})"


@dataclass(frozen=True)
class Permuted:
    """The source with each block of len(order) rows put in that order."""

    source: "Constant"
    order: tuple[int, ...]

    def __str__(self) -> str:
        return f"permute({self.source})"


@dataclass(frozen=True)
class Banks:
    """Equal matrices, one after another. Together they may exceed memory, so they are read one at a time."""

    parts: tuple["Constant", ...]

    def __str__(self) -> str:
        return f"{len(self.parts)} like {self.parts[0]}"


@dataclass(frozen=True)
class TransposedBlocks:
    """Each of `count` runs of the source's rows, transposed. A quantized source is decoded to `dtype`."""

    source: "Constant"
    count: int
    dtype: DType

    def __str__(self) -> str:
        return f"transpose_blocks({self.source})"


@dataclass(frozen=True)
class Converted:
    """The source in another float type. In f16, a row times an input of `INPUT_LENGTH` must be within range."""

    source: "Constant"
    dtype: DType

    def __str__(self) -> str:
        return str(self.source)


@dataclass(frozen=True)
class Share:
    """One part of a `Split` of the source's rows or columns from `start` to `stop`. Padding columns are zero."""

    source: "Constant"
    start: int
    stop: int
    unit: int
    part: tuple[int, ...]
    columns: bool
    group: int  # of quantized columns, which may be smaller than the source's

    def __str__(self) -> str:
        return f"{'columns' if self.columns else 'rows'}({self.source})"


@dataclass(frozen=True)
class ByRank:
    """Each rank has one of the parts."""

    parts: tuple["Constant", ...]

    def __str__(self) -> str:
        return f"by_rank({self.parts[0]}, ...)"


Constant = Stored | Converted | Literal | Stacked | Permuted | Banks | TransposedBlocks | Share | ByRank
