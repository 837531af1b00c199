"""What is known about each value of an ONNX graph while it is raised.

Shapes, masks and positions do not depend on the tokens, so they are simply computed, for a few steps called probes.
What does depend on the tokens is a view of a value of the IR, or a formula that waits for a pattern to complete.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir
from numpy.typing import NDArray

from tscompile.onnx.matrices import Matrix

Array = NDArray[Any]


class Unraisable(Exception):
    def __init__(self, cause: str, node: onnx_ir.Node | None = None) -> None:
        super().__init__(cause)
        self.cause, self.node = cause, node


def check(condition: object, cause: str) -> None:
    if not condition:
        raise Unraisable(cause)


@dataclass(frozen=True)
class Probe:
    """A step of one sequence."""

    past: int
    tokens: int

    @property
    def seen(self) -> int:
        return self.past + self.tokens

    @property
    def positions(self) -> Array:
        return np.arange(self.past, self.seen, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Known:
    arrays: tuple[Array, ...]  # one for each probe
    name: str = "constant"
    table: "Known | None" = None  # if this is that table's row for each position

    @property
    def is_constant(self) -> bool:
        return all(array is self.arrays[0] or np.array_equal(array, self.arrays[0]) for array in self.arrays)

    @property
    def constant(self) -> Array:
        check(self.is_constant, "an operand that should be constant changes with the step")
        return self.arrays[0]

    @property
    def scalar(self) -> float | None:
        return float(self.arrays[0].item()) if self.arrays[0].size == 1 and self.is_constant else None


@dataclass(frozen=True)
class Past:
    """An input with the keys or values of earlier steps."""

    name: str
    heads: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class Projection:
    """A matmul that is emitted only when read, by when its bias and the rows that each reader wants are known."""

    x: str
    matrix: Matrix
    bias: Matrix | None = None


@dataclass(frozen=True, eq=False)
class View:
    """An activation as ONNX has arranged it. `columns` gives the source's column at each place, for one token.

    The tokens lie along `axis`, outside whatever `columns` has there.
    """

    source: str | Projection
    columns: Array
    axis: int
    cached: bool = False  # whether the earlier tokens of the sequence are there too

    def length(self, probe: Probe) -> int:
        return probe.seen if self.cached else probe.tokens

    def shape(self, probe: Probe) -> tuple[int, ...]:
        sides = enumerate(self.columns.shape)
        return tuple(side * self.length(probe) if axis == self.axis else side for axis, side in sides)

    def same_as(self, other: "View") -> bool:
        same_rows = (self.source, self.axis, self.cached) == (other.source, other.axis, other.cached)
        return same_rows and np.array_equal(self.columns, other.columns)


@dataclass(frozen=True, eq=False)
class Term:
    """A formula in one activation, `root`, that is not yet an operation of the IR."""

    op: str
    operands: tuple["Value", ...]
    root: View
    node: onnx_ir.Node


@dataclass(frozen=True, eq=False)
class Scores:
    """Attention, on its way from q times k to the weights of the values."""

    q: View
    k: View
    scale: float
    visible: Known | None = None
    stage: str = "scores"  # then "weights", after the softmax; or "nan", for the test of those


Value = Known | Past | View | Term | Scores


@dataclass
class Call:
    """A node with its operands. An attribute that no rule has read is refused."""

    node: onnx_ir.Node
    inputs: list[Value | None]
    _read: set[str] = field(default_factory=set)

    def optional[T](self, index: int, kind: type[T]) -> T | None:
        return None if index >= len(self.inputs) or self.inputs[index] is None else self.operand(index, kind)

    def operand[T](self, index: int, kind: type[T]) -> T:
        if not isinstance(value := self.inputs[index], kind):
            raise Unraisable(f"its input {index} is not of a kind that tscompile implements there")
        return value

    def constant(self, index: int) -> Array:
        return self.operand(index, Known).constant

    def no_inputs_from(self, index: int) -> None:
        for extra in range(index, len(self.inputs)):
            check(self.inputs[extra] is None, f"tscompile does not implement its input {extra}")

    def attribute(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self.node.attributes[name].value if name in self.node.attributes else default

    def only(self, **neutral: object) -> None:
        for name, off in neutral.items():
            check((value := self.attribute(name, off)) == off, f"tscompile does not implement {name}={value}")

    def check_attributes_used(self) -> None:
        for name in self.node.attributes:
            check(name in self._read, f"tscompile does not implement its attribute {name}")
