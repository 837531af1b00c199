"""`--tp`: one graph that every rank runs, on weights of its own."""

from collections import defaultdict

import torch

from tscompile.ir import ops
from tscompile.ir.constants import ByRank, Literal
from tscompile.ir.graph import Builder, Graph, Node
from tscompile.ir.parallel import AllReduce, Partial, Placement, Split
from tscompile.ir.shares import places
from tscompile.ir.types import Tensor, Weight
from tscompile.passes.expert_placement import Loads, find_mixtures, place_experts
from tscompile.passes.placement import Local, Operand, Rules


def _plan(rules: Rules) -> dict[Node, Local]:
    """From the result backwards, each node tells those before it which parts it wants."""
    graph, plan = rules.graph, {}
    wishes: dict[str, set[Split | None]] = defaultdict(set, {graph.result: {rules.even(rules.width(graph.result))}})
    for node in reversed(graph.nodes):
        wanted = [wishes[name].pop() if len(wishes[name]) == 1 else None for name in node.outputs]
        if local := rules.by_heads(node) or rules.in_parts(node, wanted) or rules.in_terms(node):
            plan[node] = local
        for operand in local.operands if local else node.inputs:
            match operand:
                case str(name):  # what a reordering mixes is still made in parts, and then gathered
                    mixed = local and isinstance(node.op, ops.TakeColumns) and name in graph.producers
                    wishes[name].add(rules.offer(name) if mixed else None)
                case (str(name), Split() as split):
                    wishes[name].add(split)
    return plan


class _Sharder(Builder):
    """A value keeps its name for what the rank computes. Other forms of it are made when they are first read."""

    def __init__(self, graph: Graph, ranks: int) -> None:
        super().__init__(graph)
        self.graph, self.ranks = graph, ranks
        self._forms: dict[tuple[str, Split | None], str] = {}

    def _take(self, x: str, orders: list[torch.Tensor], placement: Placement) -> str:
        source = ByRank(tuple(Literal(tuple(order.tolist())) for order in orders))
        taken = self(ops.TakeColumns(), x, self.constant(source, Weight((len(orders[0]),), "f32")))
        self.placements[taken] = placement
        return taken

    def _convert(self, name: str, split: Split | None) -> str:
        width, has = self.graph.type(name, Tensor).width, self.placements.get(name)
        if split:
            return self._take(self.form(name), [places(split.unit, part, width)[0] for part in split.parts], split)
        if isinstance(has, Split):
            orders = [torch.full((width,), -1) for _ in has.parts]
            for order, part in zip(orders, has.parts, strict=True):
                columns, counts = places(has.unit, part, width)
                order[columns[counts]] = torch.arange(has.width)[counts]
            name = self._take(name, orders, Partial())
        return self(AllReduce(self.ranks), name)

    def form(self, name: str, split: Split | None = None) -> str:
        if self.placements.get(name) == split:
            return name
        if (name, split) not in self._forms:
            self._forms[name, split] = self._convert(name, split)
        return self._forms[name, split]

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return self.form(operand)
        return self.form(*operand) if isinstance(operand[1], Split) else self.constant(*operand)

    def add(self, node: Node, local: Local | None) -> None:
        terms = {ops.Add: node.inputs, ops.Scale: node.inputs, ops.Mix: node.inputs[:1]}.get(type(node.op), ())
        if not local and terms and all(self.placements.get(name) == Partial() for name in terms):
            self.emit(node.op, *terms, *map(self.form, node.inputs[len(terms) :]), outputs=node.outputs)
            self.placements[node.outputs[0]] = Partial()  # a linear operation, so the sum can wait
        elif local:
            self.emit(local.op, *map(self.operand, local.operands), outputs=node.outputs)
            self.placements |= {name: at for name, at in zip(node.outputs, local.placements, strict=True) if at}
        else:
            self.emit(node.op, *map(self.form, node.inputs), outputs=node.outputs)
            if isinstance(node.op, ops.Anchor):
                cause = "its input and its result are needed whole" if isinstance(node.op, ops.Linear) else "no rule"
                self.notes.append(f"left {node.outputs[0]} on every rank: {cause}")


def shard(graph: Graph, ranks: int, loads: Loads | None = None) -> Graph:
    """Splits heads, MLPs, tables and experts, and sums over the ranks where a whole value is needed.

    Every rank repeats an operation that has no rule, on whole values, so a new one is correct from the start.
    """
    plan, mixtures, builder = _plan(Rules(graph, ranks)), find_mixtures(graph), _Sharder(graph, ranks)
    homes = zip(mixtures, place_experts(mixtures, ranks, loads), strict=True)
    ending = {mixture.nodes[-1]: (mixture, home) for mixture, home in homes}
    inside = {node for mixture in mixtures for node in mixture.nodes}
    for node in graph.nodes:
        if node in ending:
            mixture, home = ending[node]
            changed = mixture.localise(builder, builder.form(mixture.choices), home)
            for member in dict.fromkeys(mixture.nodes):
                member = changed.get(member, member)
                builder.emit(member.op, *map(builder.form, member.inputs), outputs=member.outputs)
            builder.placements[node.outputs[0]] = Partial()
        elif node not in inside:
            builder.add(node, plan.get(node))
    return builder.finish(builder.form(graph.result))
