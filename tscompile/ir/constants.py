"""Where a weight's values come from. Passes compose these recipes, and no data is read until it is written out."""

from dataclasses import dataclass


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


Constant = Stored | Literal | Stacked | Permuted
