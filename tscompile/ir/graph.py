"""Graphs: named values, and nodes in the order they run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from tscompile.ir.constants import Constant
from tscompile.ir.ops import Anchor, Op, expect
from tscompile.ir.parallel import Placement
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import DEFAULT_SEQUENCES, Hidden, Index, Rows, Tensor, Type, Weight

# Named after the fields of a step.
INPUTS = {
    "tokens": Index("tokens"),
    "positions": Index("tokens"),
    "slots": Index("tokens"),
    "outputs": Index("outputs"),
    "sinks": Index("outputs"),  # the slots in which a draft head keeps its own hidden states
}


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def renamed(self, names: dict[str, str]) -> "Node":
        op = self.op
        if isinstance(op, Kernel):
            op = replace(op, body=tuple(node.renamed(names) for node in op.body))
        return Node(op, *(tuple(names.get(name, name) for name in side) for side in (self.inputs, self.outputs)))


@dataclass(frozen=True)
class Kernel(Op):
    """Nodes that run as one launch. Only the kernel's own inputs and outputs touch memory."""

    body: tuple[Node, ...] = field(repr=False)
    schedule: Schedule | None = None

    @property
    def anchor(self) -> Node | None:
        """The operation whose loops the others join. Without one, the kernel simply walks over rows."""
        return next((node for node in self.body if isinstance(node.op, Anchor)), None)

    @property
    def title(self) -> str:
        return "_".join(dict.fromkeys(node.op.name for node in self.body))


@dataclass(frozen=True)
class MemoryPlan:
    """Byte offsets: of activations and scratch space in the arena, and of each cache in a page."""

    arena: dict[str, int]
    arena_bytes: int
    page: dict[str, int]
    page_bytes: int
    state_pages: int  # that a sequence's recurrent state takes
    buffers: tuple[tuple[str, int, int, int], ...]  # of the arena: name, bytes, first kernel, last kernel


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    types: dict[str, Type]
    constants: dict[str, Constant]
    result: str
    notes: tuple[str, ...] = ()  # why the last pass declined a rewrite
    memory: MemoryPlan | None = None
    placements: dict[str, Placement] = field(default_factory=dict)  # of the values that are not whole on every rank
    sequences: int = DEFAULT_SEQUENCES  # the most in a step, which has no more outputs than that either

    def row_limit(self, rows: Rows, tokens: int) -> int:
        return tokens if rows == "tokens" else min(tokens, self.sequences)

    def type[T](self, name: str, kind: type[T]) -> T:
        return expect(self.types[name], kind)

    def leaves(self) -> Iterator[Node]:
        """Every node, with kernels opened."""
        for node in self.nodes:
            yield from node.op.body if isinstance(node.op, Kernel) else (node,)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.leaves() for name in node.outputs}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.leaves():
            for name in node.inputs:
                readers[name].append(node)
        return readers


class Builder:
    """Makes a graph node by node. A pass starts from a graph's values and re-emits its nodes."""

    def __init__(self, source: Graph | None = None) -> None:
        self.types: dict[str, Type] = dict(source.types if source else INPUTS)
        self.constants = dict(source.constants) if source else {}
        self.placements = dict(source.placements) if source else {}
        self._sequences = source.sequences if source else DEFAULT_SEQUENCES
        self.nodes: list[Node] = []
        self.notes: list[str] = []
        self._counts: dict[str, int] = defaultdict(int)

    def fresh(self, stem: str, kind: Type) -> str:
        while (name := f"{stem}{self._counts[stem]}") in self.types:
            self._counts[stem] += 1
        self.types[name] = kind
        return name

    def constant(self, source: Constant, kind: Weight) -> str:
        name = self.fresh("w", kind)
        self.constants[name] = source
        return name

    def emit(self, op: Op, *inputs: str, outputs: Iterable[str] | None = None) -> tuple[str, ...]:
        """Adds a node. Given `outputs`, it takes over the definition of those values."""
        results = op.infer(tuple(self.types[name] for name in inputs))
        names = tuple(outputs or (self.fresh(op.name, kind) for kind in results))
        self.types.update(zip(names, results, strict=True))
        self.nodes.append(Node(op, inputs, names))
        return names

    def __call__(self, op: Op, *inputs: str) -> str:
        (name,) = self.emit(op, *inputs)
        return name

    def width(self, name: str) -> int:
        return expect(self.types[name], Tensor).width

    def finish(self, result: str) -> Graph:
        """The graph of `result`, without what it does not need."""
        needed, kept = {result, *INPUTS, *(name for name, kind in self.types.items() if isinstance(kind, Hidden))}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                kept.append(node)
                for inner in node.op.body if isinstance(node.op, Kernel) else (node,):
                    needed.update(inner.inputs, inner.outputs)
        types = {name: kind for name, kind in self.types.items() if name in needed}
        constants = {name: source for name, source in self.constants.items() if name in needed}
        return Graph(
            tuple(reversed(kept)), types, constants, result, tuple(self.notes), None, self.placements, self._sequences
        )
