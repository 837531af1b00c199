"""Expert parallelism: each expert lives on one rank, which computes the picks that chose it."""

from collections.abc import Sequence
from dataclasses import replace

from tscompile.errors import BuildError
from tscompile.ir import ops
from tscompile.ir.constants import Banks, ByRank, Literal
from tscompile.ir.graph import Builder, Graph, Node
from tscompile.ir.parallel import Lookup
from tscompile.ir.types import Weight, ceil_div

Loads = Sequence[Sequence[float]]  # for each mixture in order, how often each of its routed experts is picked


class Mixture:
    """The nodes from the banked products that follow one set of choices to the `Mix` of their results."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self.graph, self.nodes = graph, nodes
        product = next(node for node in nodes if isinstance(node.op, ops.Banked))
        self.choices, self.banks = product.inputs[2], ops.expect(product.op, ops.Banked).banks
        self.experts = self.banks - getattr(graph.producers[self.choices].op, "shared", 0)

    def localise(self, builder: Builder, choices: str, homes: list[list[int]]) -> dict[Node, Node]:
        """Each node for ranks that have these experts. All have the shared ones too, and take rows in turn."""
        ranks, size, shared = len(homes), max(map(len, homes)), range(self.experts, self.banks)
        held = [[*home, *[0] * (size - len(home)), *shared] for home in homes]

        def table(rank: int) -> Literal:
            own = {expert: place for place, expert in enumerate(homes[rank])}
            turn = own | {expert: size + place for place, expert in enumerate(shared)}
            tables = (turn if row == rank else own for row in range(ranks))
            return Literal(tuple(places.get(bank, -1) for places in tables for bank in range(self.banks)))

        tables = builder.constant(ByRank(tuple(map(table, range(ranks)))), Weight((ranks * self.banks,), "f32"))
        local, changed = builder(Lookup(ranks), choices, tables), {}
        for node in self.nodes:
            if isinstance(node.op, ops.Banked):
                x, name, _ = node.inputs
                kind, parts = self.graph.type(name, Weight), ops.expect(self.graph.constants[name], Banks).parts
                source = Banks(tuple(ByRank(tuple(parts[bank] for bank in banks)) for banks in zip(*held, strict=True)))
                shape = (kind.shape[0] // self.banks * len(held[0]), kind.shape[1])
                inputs = (x, builder.constant(source, replace(kind, shape=shape)), local)
                changed[node] = Node(replace(node.op, banks=len(held[0]), ranks=ranks), inputs, node.outputs)
            elif isinstance(node.op, ops.Mix):
                changed[node] = replace(node, inputs=(*node.inputs, local))
        return changed


def _feeding(graph: Graph, name: str) -> list[Node] | None:
    """The routed products, and elementwise operations on them, that make a value; None if anything else does."""
    node = graph.producers[name]
    if isinstance(node.op, ops.Banked) and node.inputs[2:] and isinstance(graph.constants[node.inputs[1]], Banks):
        return [*(_feeding(graph, node.inputs[0]) or []), node]
    if not isinstance(node.op, ops.Elementwise):
        return None
    paths = [_feeding(graph, operand) for operand in node.inputs]
    return [*(earlier for path in paths for earlier in path or []), node] if all(paths) else None


def find_mixtures(graph: Graph) -> list[Mixture]:
    found = []
    for mix in graph.nodes:
        if isinstance(mix.op, ops.Mix) and (nodes := _feeding(graph, mix.inputs[0])):
            closed = all(reader in (*nodes, mix) for node in nodes for reader in graph.readers[node.outputs[0]])
            if closed and len({node.inputs[2] for node in nodes if isinstance(node.op, ops.Banked)}) == 1:
                found.append(Mixture(graph, [*nodes, mix]))
    return found


def balance(loads: Sequence[float], ranks: int) -> list[list[int]]:
    """The busiest expert first, each goes to the least busy rank that has room. Equal loads are dealt out in turn."""
    homes: list[list[int]] = [[] for _ in range(ranks)]
    totals, room = [0.0] * ranks, ceil_div(len(loads), ranks)
    for expert in sorted(range(len(loads)), key=lambda expert: -loads[expert]):
        rank = min((rank for rank in range(ranks) if len(homes[rank]) < room), key=totals.__getitem__)
        homes[rank].append(expert)
        totals[rank] += loads[expert]
    return homes


def place_experts(mixtures: list[Mixture], ranks: int, loads: Loads | None) -> list[list[list[int]]]:
    counts = [mixture.experts for mixture in mixtures]
    if loads is not None and [len(layer) for layer in loads] != counts:
        raise BuildError(
            f"--expert-loads has {sum(map(len, loads))} experts in {len(loads)} layers, and this model has "
            f"{sum(counts)} in {len(counts)}. Measure this model with `tscompile profile`."
        )
    return [balance(layer, ranks) for layer in loads or [[1] * count for count in counts]]
