"""A kernel apart from its place in the graph. Layers that do the same work have equal specs, and share code."""

from dataclasses import dataclass
from functools import cached_property

from tscompile.ir.graph import INPUTS, Graph, Kernel, MemoryPlan, Node
from tscompile.ir.ops import Norm, Product, Unzip, expect
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import Rows, Tensor, Type


@dataclass(frozen=True)
class Chain:
    """Operations on one tile. Its first value is a section of the anchor's result, or is read from memory."""

    nodes: tuple[Node, ...]
    width: int
    root: str | None = None
    offset: int = 0  # of the section among the anchor's columns

    @property
    def span(self) -> int:
        """The columns that must be in one tile, or 0."""
        return getattr(self.nodes[0].op, "span", 0) if self.nodes else 0

    @property
    def norm(self) -> Node | None:
        return self.nodes[0] if self.nodes and isinstance(self.nodes[0].op, Norm) else None


@dataclass(frozen=True)
class Spec:
    """Values are renamed v0, v1, ..., so no name from a checkpoint can reach generated code."""

    kernel: Kernel
    parameters: tuple[str, ...]  # the inputs, then the outputs
    values: tuple[tuple[str, Type], ...]
    page_bytes: int
    sequences: int  # the most in a step

    @staticmethod
    def of(graph: Graph, node: Node) -> "Spec":
        body = expect(node.op, Kernel).body
        used = dict.fromkeys(name for inner in body for name in inner.inputs + inner.outputs)
        names = {name: name if name in INPUTS else f"v{index}" for index, name in enumerate(used)}
        node = node.renamed(names)
        values = tuple((new, graph.types[old]) for old, new in names.items())
        page_bytes = expect(graph.memory, MemoryPlan).page_bytes
        return Spec(expect(node.op, Kernel), node.inputs + node.outputs, values, page_bytes, graph.sequences)

    @cached_property
    def types(self) -> dict[str, Type]:
        return dict(self.values)

    def type[T](self, name: str, kind: type[T]) -> T:
        return expect(self.types[name], kind)

    @property
    def schedule(self) -> Schedule:
        return expect(self.kernel.schedule, Schedule)

    @property
    def anchor(self) -> Node:
        return expect(self.kernel.anchor, Node)

    @property
    def prologue(self) -> Node | None:
        """The norm ahead of a matmul."""
        return None if self.kernel.body[0] is self.anchor else self.kernel.body[0]

    @property
    def rows(self) -> Rows:
        """Which of the step's counts gives the number of rows."""
        names = (name for node in self.kernel.body for name in node.outputs + node.inputs)
        return next(kind.rows for name in names if isinstance(kind := self.types[name], Tensor))

    @cached_property
    def chains(self) -> list[Chain]:
        body, anchor = self.kernel.body, self.kernel.anchor
        roots = anchor.outputs if anchor else ()
        groups: list[tuple[set[str], list[Node]]] = [({root}, []) for root in roots]
        for node in body[body.index(anchor) + 1 :] if anchor else body:
            group = next((group for group in groups if group[0].intersection(node.inputs)), None)
            if group is None:
                groups.append(group := (set(), []))
            group[0].update(node.outputs)
            group[1].append(node)
        if anchor:
            widths = expect(anchor.op, Product).sections
            return [Chain(tuple(nodes), widths[i], roots[i], sum(widths[:i])) for i, (_, nodes) in enumerate(groups)]
        return [Chain(tuple(nodes), self._width(nodes[0])) for _, nodes in groups]

    def _width(self, node: Node) -> int:
        result = self.types[node.outputs[0]]
        whole = isinstance(result, Tensor) and not isinstance(node.op, Unzip)
        return self.type(node.outputs[0] if whole else node.inputs[0], Tensor).width

    def describe(self) -> str:
        """Text that differs whenever the generated code would."""
        return repr((self.schedule, self.kernel.body, self.parameters, self.values, self.page_bytes))
