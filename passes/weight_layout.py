"""Puts each matmul's weight in the order that the target reads it."""

from dataclasses import replace

from tscompile.ir.graph import Graph
from tscompile.ir.ops import Product
from tscompile.ir.types import Weight
from tscompile.targets import Target


def lay_out_weights(graph: Graph, target: Target) -> Graph:
    """A tied embedding is stored once: its rows are gathered from the matmul's layout."""
    types = dict(graph.types)
    for node in graph.nodes:
        if isinstance(node.op, Product):
            weight = graph.type(node.inputs[1], Weight)
            types[node.inputs[1]] = replace(weight, layout=target.matrix_layout(weight.parts[""].dtype))
    return replace(graph, types=types, notes=())
