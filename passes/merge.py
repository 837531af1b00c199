"""Merges projections of one input, so that the input is read once and one launch does the work."""

from dataclasses import replace

from tscompile.ir.constants import Stacked
from tscompile.ir.graph import Builder, Graph, Node
from tscompile.ir.ops import Elementwise, Linear, Multiply, Unzip
from tscompile.ir.types import Tensor, Weight


def _product(graph: Graph, name: str) -> Node | None:
    """The product that a value reaches through elementwise operations alone."""
    while len(readers := graph.readers[name]) == 1 and isinstance(readers[0].op, Elementwise):
        if isinstance(readers[0].op, Multiply):
            return readers[0]
        name = readers[0].outputs[0]
    return None


def _merge(builder: Builder, graph: Graph, group: list[Node]) -> None:
    outputs = [name for node in group for name in node.outputs]
    widths = tuple(graph.type(name, Tensor).width for name in outputs)
    products = [_product(graph, name) for name in outputs]
    gated = len(outputs) == 2 and products[0] is not None and products[0] is products[1]
    weights = []
    for names in list(zip(*(node.inputs for node in group), strict=True))[1:]:
        first = graph.type(names[0], Weight)
        source = Stacked(tuple(graph.constants[name] for name in names), interleaved=gated)
        weights.append(builder.constant(source, replace(first, shape=(sum(widths), *first.shape[1:]))))
    x = group[0].inputs[0]
    if gated:
        builder.emit(Unzip(), builder(Linear((sum(widths),)), x, *weights), outputs=outputs)
    else:
        builder.emit(Linear(widths), x, *weights, outputs=outputs)


def merge_linears(graph: Graph) -> Graph:
    """Q, K and V become sections of one matmul. Gate and up rows alternate, so a tile holds both sides of a product."""
    builder = Builder(graph)
    for node in graph.nodes:
        group = []
        if isinstance(node.op, Linear):
            group = [reader for reader in graph.readers[node.inputs[0]] if isinstance(reader.op, Linear)]
        formats = {tuple(replace(graph.type(name, Weight), shape=()) for name in member.inputs[1:]) for member in group}
        if len(formats) > 1:
            builder.notes.append(f"left the projections of {node.inputs[0]} apart: their formats or biases differ")
        if len(group) < 2 or len(formats) > 1:
            builder.nodes.append(node)
        elif node is group[0]:
            _merge(builder, graph, group)
    return builder.finish(graph.result)
