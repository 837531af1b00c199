"""Drops the rows whose logits nobody wants as early as possible."""

from dataclasses import replace

from tscompile.ir.graph import Builder, Graph
from tscompile.ir.ops import Elementwise, Gather, Linear, Norm, Unzip
from tscompile.ir.parallel import AllReduce
from tscompile.ir.types import Tensor


def narrow_to_outputs(graph: Graph, tokens: int, sequences: int) -> Graph:
    """Moves the choice of output rows up to the last attention, so the last layer's MLP sees only those rows.

    A step of one token has nothing to choose, and a small step too little to gain.
    """
    graph = replace(graph, sequences=sequences)
    choices = [node for node in graph.nodes if node.inputs[1:] == ("outputs",)]
    if not choices or 1 < tokens <= sequences:
        return graph
    cut, whole = graph.nodes.index(choices[0]), {node.outputs[0]: node.inputs[0] for node in choices}
    while tokens > 1 and isinstance(graph.nodes[cut - 1].op, Linear | Norm | Elementwise | Unzip | AllReduce):
        cut -= 1
    builder = Builder(graph)
    builder.nodes = list(graph.nodes[:cut])
    tail = [node.renamed(whole) for node in graph.nodes[cut:] if node not in choices]
    made = {name for node in tail for name in node.outputs}
    entering = dict.fromkeys(name for node in tail for name in node.inputs if name not in made)
    narrowed = {
        name: builder(Gather(), name, "outputs")
        for name in entering
        if tokens > 1 and isinstance(graph.types[name], Tensor)
    }
    for node in tail:
        builder.emit(node.op, *node.renamed(narrowed).inputs, outputs=node.outputs)
    return builder.finish(graph.result)
