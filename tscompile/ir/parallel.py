"""One graph for several ranks: where a value lies among them, and the operations that only such a graph has."""

from dataclasses import dataclass

from tscompile.ir.ops import Anchor, Op, expect, require
from tscompile.ir.types import Tensor, Type, Weight, ceil_div


def original(index: int) -> int:
    return max(index, ~index)


@dataclass(frozen=True)
class Split:
    """Each rank has as many runs of `unit` columns, by number. `~n` is padding: a copy of run n that does not count."""

    unit: int
    parts: tuple[tuple[int, ...], ...]

    @staticmethod
    def even(width: int, unit: int, ranks: int) -> "Split":
        count = ceil_div(width, unit)
        runs = [min(index, count - 1) ^ -(index >= count) for index in range(ceil_div(count, ranks) * ranks)]
        size = len(runs) // ranks
        return Split(unit, tuple(tuple(runs[rank * size :][:size]) for rank in range(ranks)))

    @property
    def width(self) -> int:
        return self.unit * len(self.parts[0])

    def finer(self, times: int, unit: int, first: int = 0) -> "Split":
        """Of a value that has `times` runs of `unit` for each of these, from its run `first`."""

        def runs(index: int) -> list[int]:
            return [(first + original(index) * times + run) ^ -(index < 0) for run in range(times)]

        return Split(unit, tuple(tuple(run for index in part for run in runs(index)) for part in self.parts))

    def __str__(self) -> str:
        return f"split {len(self.parts[0])}x{self.unit}"


@dataclass(frozen=True)
class Partial:
    """The value is the sum of what the ranks have."""

    def __str__(self) -> str:
        return "partial"


Placement = Split | Partial  # a value without one is whole on every rank


@dataclass(frozen=True)
class AllReduce(Anchor):
    """(x): the sum over the ranks. Columns are gathered by it too, as each rank gives zeros for those of the others."""

    ranks: int

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x = expect(inputs[0], Tensor)
        return (Tensor(x.rows, x.width),)


@dataclass(frozen=True)
class Lookup(Op):
    """(x, table): for each whole number in x, the entry of the table. Rows use its `turns` equal parts in turn."""

    turns: int

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x, (length,) = expect(inputs[0], Tensor), expect(inputs[1], Weight).shape
        require(length % self.turns == 0 and x.dtype == "f32", f"{x} cannot index {self.turns} parts of {length}")
        return (x,)
