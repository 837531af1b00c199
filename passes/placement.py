"""Each operation's rule for running on several ranks: what it computes there, and which parts it then reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, groupby

import torch

from tscompile.ir import ops
from tscompile.ir.compressed import SparseAttention
from tscompile.ir.constants import Constant, Stacked
from tscompile.ir.graph import Graph, Node
from tscompile.ir.parallel import Partial, Placement, Split, original
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.shares import places, shares
from tscompile.ir.types import GROUPS, Tensor, Weight

UNIT = 32  # columns that stay together, so that a CPU rounds the same blocks of activations as one rank would

# What a rank reads: a whole value, its part of one, or a weight of its own.
Operand = str | tuple[str, Split] | tuple[Constant, Weight]


@dataclass(frozen=True)
class Local:
    """A node as each rank runs it."""

    op: ops.Op
    operands: Sequence[Operand]
    placements: Sequence[Placement | None]


def split_heads(heads: int, groups: int, ranks: int) -> Split:
    """Whole groups for each rank; with fewer groups than ranks, a part of one. The unit is left to the caller."""
    size, sharing = heads // groups, max(1, ranks // groups)
    if sharing == 1:
        return Split.even(groups, 1, ranks).finer(size, 1)
    pieces = Split.even(size, 1, sharing)
    parts = [part for group in range(groups) for part in pieces.finer(1, 1, group * size).parts]
    return Split(1, (*parts, *[tuple(~original(head) for head in parts[-1])] * (ranks - len(parts))))


@lru_cache(maxsize=64)
def _fitting_group(split: Split, width: int, group: int) -> int | None:
    """The largest size of group, up to the given one, whose columns on a rank all have the same scale."""
    located = (places(split.unit, part, width) for part in split.parts)
    groups = torch.stack([torch.where(counts, columns // group, -1) for columns, counts in located])
    sizes = (size for size in GROUPS if size <= group and split.width % size == 0)
    return next((size for size in sizes if not groups.view(-1, size).diff().any()), None)


def _span(op: ops.Op) -> int | None:
    """For an operation that treats each run of columns alike and apart, the length of the runs."""
    if isinstance(op, ops.Elementwise):
        return 1
    return op.span if isinstance(op, ops.Norm) else op.head_dim if isinstance(op, ops.Rope) else None


class Rules:
    def __init__(self, graph: Graph, ranks: int) -> None:
        self.graph, self.ranks = graph, ranks

    def width(self, name: str) -> int:
        return self.graph.type(name, Tensor).width

    def depth(self, product: Node) -> int:
        return self.graph.type(product.inputs[1], Weight).shape[1]

    def even(self, width: int, matrix: str | None = None) -> Split:
        """In whole groups of a matrix that has these columns."""
        format = self.graph.type(matrix, Weight).quantization if matrix else None
        return Split.even(width, max(UNIT, format.group if format else 0), self.ranks)

    def rows(self, name: str, split: Split) -> tuple[Constant, Weight]:
        kind = self.graph.type(name, Weight)
        source = shares(self.graph.constants[name], split, range(kind.shape[0]))
        return source, replace(kind, shape=(split.width, *kind.shape[1:]))

    def columns(self, name: str, split: Split) -> tuple[Constant, Weight] | None:
        """Quantized values never change. A group that ranks must share becomes smaller ones with its scale."""
        kind, group = self.graph.type(name, Weight), 0
        if (format := kind.quantization) and format.group:
            if not (group := _fitting_group(split, kind.shape[1], format.group) or 0):
                return None
            kind = replace(kind, quantization=replace(format, group=group))
        source = shares(self.graph.constants[name], split, range(kind.shape[-1]), True, group)
        return source, replace(kind, shape=(*kind.shape[:-1], split.width))

    def by_heads(self, node: Node) -> Local | None:
        """For the operations that have heads, or are a table: these are split whatever their readers want."""
        match op := node.op:
            case ops.Gather() if node is self.graph.readers["tokens"][0]:
                split = self.even(self.width(node.outputs[0]), node.inputs[0])
                return Local(op, [self.columns(node.inputs[0], split) or node.inputs[0], "tokens"], [split])
            case ops.Attention(head_dim):
                heads, repeat = self.width(node.inputs[0]) // head_dim, self.graph.producers[node.inputs[1]].op
                groups = heads // repeat.times if isinstance(repeat, ops.RepeatHeads) else heads
                split = replace(split_heads(heads, groups, self.ranks), unit=head_dim)
                return Local(op, [(name, split) for name in node.inputs], [split])
            case ops.DecoupledAttention(heads):
                split = Split.even(heads, 1, self.ranks)
                parts = [(name, replace(split, unit=self.width(name) // heads)) for name in node.inputs]
                return Local(replace(op, heads=split.width), [*parts[:3], node.inputs[3], parts[4]], [parts[4][1]])
            case ops.Banked() if not node.inputs[2:] and self.width(node.inputs[0]) > self.depth(node):
                split, height = Split.even(op.banks, 1, self.ranks), op.sections[0] // op.banks
                taken, made = replace(split, unit=self.depth(node)), replace(split, unit=height)
                op = replace(op, sections=(made.width,), banks=split.width, slots=split.width)
                return Local(op, [(node.inputs[0], taken), self.rows(node.inputs[1], made)], [made])
            case SparseAttention():  # in the groups of heads that its projection has
                (q, keys, sinks, *rest), reader = node.inputs, self.graph.readers[node.outputs[0]][0]
                width = self.depth(reader) if isinstance(reader.op, ops.Banked) else op.head_dim
                split = Split.even(self.width(q), width, self.ranks)
                own = self.rows(sinks, replace(split, unit=width // op.head_dim))
                return Local(op, [(q, split), keys, own, *rest], [split])
            case GatedDelta():
                return self._delta(node, op)
        return None

    def _delta(self, node: Node, op: GatedDelta) -> Local:
        state, (x, gate, a, b, taps, rates, biases, gain) = op.state, node.inputs
        heads = split_heads(state.heads, state.key_heads, self.ranks)
        keys, unit = _grouped(heads, state.group)[0], math.gcd(state.key_dim, state.value_dim)
        size, values = state.key_dim // unit, replace(heads, unit=state.value_dim)
        sections = [keys.finer(size, unit, side * state.key_heads * size) for side in (0, 1)]
        sections.append(heads.finer(state.value_dim // unit, unit, 2 * state.key_heads * size))
        channels = Split(unit, tuple(q + k + v for q, k, v in zip(*(each.parts for each in sections), strict=True)))
        operands: list[Operand] = [(x, channels), (gate, values), (a, heads), (b, heads)]
        operands += [self.columns(taps, channels) or taps, self.rows(rates, heads), self.rows(biases, heads), gain]
        return Local(replace(op, state=replace(state, heads=heads.width, key_heads=keys.width)), operands, [values])

    def in_parts(self, node: Node, wanted: list[Split | None]) -> Local | None:
        """Computes only the parts that are wanted."""
        op, split = node.op, wanted[0]
        if isinstance(op, ops.Linear) and any(wanted):
            return self._sections(node, op, wanted)
        if split is None:
            return None
        if isinstance(op, ops.RepeatHeads) and split.unit == op.head_dim:
            heads, times = _grouped(split, op.times)
            return Local(replace(op, times=times), [(node.inputs[0], heads)], [split])
        if isinstance(op, ops.TakeColumns):
            return Local(op, [node.inputs[0], self.rows(node.inputs[1], split)], [split])
        if isinstance(op, ops.Rotate) and split.unit % self.width(node.inputs[1]) == 0:
            return Local(op, [(node.inputs[0], split), node.inputs[1]], [split])
        if (span := _span(op)) and split.unit % span == 0:
            activations = {name for name in node.inputs if isinstance(self.graph.types[name], Tensor)}
            return Local(op, [(name, split) if name in activations else name for name in node.inputs], [split])
        return None

    def _sections(self, node: Node, op: ops.Linear, wanted: list[Split | None]) -> Local:
        splits = [split or Split(width, ((0,),) * self.ranks) for split, width in zip(wanted, op.sections, strict=True)]
        spans = [range(stop - width, stop) for stop, width in zip(accumulate(op.sections), op.sections, strict=True)]
        widths, operands = tuple(split.width for split in splits), list[Operand](node.inputs[:1])
        for name in node.inputs[1:]:
            kind = self.graph.type(name, Weight)
            parts = tuple(shares(self.graph.constants[name], *each) for each in zip(splits, spans, strict=True))
            kind = replace(kind, shape=(sum(widths), *kind.shape[1:]))
            operands.append((Stacked(parts) if parts[1:] else parts[0], kind))
        return Local(replace(op, sections=widths), operands, wanted)

    def offer(self, name: str, matrix: str | None = None) -> Split | None:
        """How a value can be made in parts with no collective, for a product with `matrix`. Heads decide it if any."""
        node = self.graph.producers[name]
        if self.graph.readers[name][1:]:
            return None
        if isinstance(node.op, ops.Linear | ops.TakeColumns):
            free = isinstance(node.op, ops.Linear) or self.offer(node.inputs[0])
            return self.even(self.width(name), matrix) if free else None
        if not isinstance(node.op, ops.Gather) and (local := self.by_heads(node)):
            return ops.expect(local.placements[0], Split)
        if not (span := _span(node.op)):
            return None
        inputs = (x for x in node.inputs if isinstance(self.graph.types[x], Tensor))
        offers = [split for x in inputs if (split := self.offer(x, matrix)) and split.unit % span == 0]
        return min(offers, key=self.even(self.width(name), matrix).__eq__, default=None)

    def in_terms(self, node: Node) -> Local | None:
        """A product with an input in parts, of which each rank gives one term. Only the first adds the bias."""
        if not (isinstance(node.op, ops.Linear) and (split := self.offer(*node.inputs[:2]))):
            return None
        if not (matrix := self.columns(node.inputs[1], split)):
            return None
        first = Split(sum(node.op.sections), ((0,), *[(~0,)] * (self.ranks - 1)))
        biases = [self.columns(name, first) or name for name in node.inputs[2:]]
        return Local(node.op, [(node.inputs[0], split), matrix, *biases], [Partial()] * len(node.outputs))


def _grouped(heads: Split, size: int) -> tuple[Split, int]:
    """The groups of `size` heads that each rank's heads belong to, and how many of its heads each one serves."""
    groups = [[original(head) // size for head in part] for part in heads.parts]
    times = math.gcd(
        size if len(groups[0]) > size else 0, *(len(list(run)) for part in groups for _, run in groupby(part))
    )
    return Split(heads.unit, tuple(tuple(part[::times]) for part in groups)), times
