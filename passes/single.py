"""Rewrites that save launches in a step of one token, where a launch costs more than repeating a little work."""

from dataclasses import replace

from tscompile.ir.graph import Builder, Graph
from tscompile.ir.ops import Banked, Mix, Norm, Product
from tscompile.targets import Gpu, Target


def mix_in_products(graph: Graph, target: Target, tokens: int) -> Graph:
    """The chosen experts' down projections become one long product, which sums over them too."""
    if tokens > 1 or not isinstance(target, Gpu):
        return graph
    builder = Builder(graph)
    for node in graph.nodes:
        source = graph.producers[node.inputs[0]] if isinstance(node.op, Mix) else None
        if source and isinstance(source.op, Banked) and len(source.inputs) == 3:
            op = replace(source.op, sections=(builder.width(node.outputs[0]),))
            builder.emit(op, *source.inputs, node.inputs[1], outputs=node.outputs)
        else:
            builder.nodes.append(node)
    return builder.finish(graph.result)


def repeat_norms(graph: Graph, tokens: int) -> Graph:
    """A norm that only matmuls read is repeated just ahead of each, so that it can be each one's prologue."""
    if tokens > 1:
        return graph
    builder = Builder(graph)
    for node in graph.nodes:
        x = node.inputs[0]
        if isinstance(node.op, Product) and isinstance(norm := (source := graph.producers[x]).op, Norm):
            only_matmuls = all(isinstance(reader.op, Product) for reader in graph.readers[x])
            if only_matmuls and norm.span == builder.width(x) and (graph.readers[x][1:] or builder.nodes[-1] != source):
                node = replace(node, inputs=(builder(norm, *source.inputs), *node.inputs[1:]))
        builder.nodes.append(node)
    return builder.finish(graph.result)
