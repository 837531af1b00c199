"""Merges projections of one input, so that the input is read once and one launch does the work."""

from dataclasses import replace
from itertools import combinations

from tscompile.ir.constants import Banks, Constant, Stacked
from tscompile.ir.graph import Builder, Graph, Node
from tscompile.ir.ops import Elementwise, Linear, Multiply, Product, Unzip, expect
from tscompile.ir.types import Weight


def _product(graph: Graph, name: str) -> Node | None:
    """The product that a value reaches through elementwise operations alone."""
    while len(readers := graph.readers[name]) == 1 and isinstance(readers[0].op, Elementwise):
        if isinstance(readers[0].op, Multiply):
            return readers[0]
        name = readers[0].outputs[0]
    return None


def _gated_pair(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Two whose results are multiplied together, or nothing."""
    products = [(node, _product(graph, node.outputs[0])) for node in nodes if len(node.outputs) == 1]
    return next(([a, b] for (a, ours), (b, theirs) in combinations(products, 2) if ours and ours is theirs), [])


def _stacked(parts: tuple[Constant, ...], interleaved: bool) -> Constant:
    if isinstance(parts[0], Banks):
        banks = zip(*(expect(part, Banks).parts for part in parts), strict=True)
        return Banks(tuple(Stacked(bank, interleaved) for bank in banks))
    return Stacked(parts, interleaved)


def _merge(builder: Builder, graph: Graph, group: list[Node]) -> None:
    outputs = [name for node in group for name in node.outputs]
    widths, gated = tuple(map(builder.width, outputs)), bool(_gated_pair(graph, group))
    inputs = []
    for names in zip(*(node.inputs for node in group), strict=True):
        if isinstance(first := graph.types[names[0]], Weight):
            shape = (sum(graph.type(name, Weight).shape[0] for name in names), *first.shape[1:])
            source = _stacked(tuple(graph.constants[name] for name in names), gated)
            inputs.append(builder.constant(source, replace(first, shape=shape)))
        else:
            inputs.append(names[0])
    op = expect(group[0].op, Product)
    if gated:
        builder.emit(Unzip(), builder(replace(op, sections=(sum(widths),)), *inputs), outputs=outputs)
    else:
        builder.emit(replace(op, sections=widths), *inputs, outputs=outputs)


def _form(graph: Graph, node: Node) -> tuple[object, ...]:
    """What two products must share to be merged. A weight with other readers would be stored twice, so it stays."""
    kinds = ((name, graph.types[name]) for name in node.inputs)
    own = (
        replace(kind, shape=()) if isinstance(kind, Weight) and not graph.readers[name][1:] else name
        for name, kind in kinds
    )
    return type(node.op), *own


def _group(graph: Graph, node: Node) -> list[Node]:
    """A gate and its up projection merge by themselves, and no other banked products do."""
    alike = [reader for reader in graph.readers[node.inputs[0]] if _form(graph, reader) == _form(graph, node)]
    if node in (pair := _gated_pair(graph, alike)):
        return pair
    return [other for other in alike if other not in pair] if isinstance(node.op, Linear) else [node]


def merge_linears(graph: Graph) -> Graph:
    """Q, K and V become sections of one matmul. Gate and up rows alternate, so a tile holds both sides of a product."""
    builder = Builder(graph)
    for node in graph.nodes:
        group = _group(graph, node) if isinstance(node.op, Product) else [node]
        if isinstance(node.op, Linear):
            forms = {_form(graph, other) for other in graph.readers[node.inputs[0]] if isinstance(other.op, Linear)}
            if len(forms) > 1:
                builder.notes.append(f"left the projections of {node.inputs[0]} apart: their formats or biases differ")
        if len(group) == 1:
            builder.nodes.append(node)
        elif node is group[0]:
            _merge(builder, graph, group)
    return builder.finish(graph.result)
