"""Has a model keep each token's last hidden state in its pages, for a draft head to read."""

from dataclasses import replace

from tscompile.errors import BuildError
from tscompile.ir.graph import Builder, Graph, Node
from tscompile.ir.ops import Gather, Keep, Linear, Norm, Recall
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import Hidden
from tscompile.targets import Target


def keep_hidden(graph: Graph) -> Graph:
    """The last norm moves ahead of the choice of output rows, so that it sees every token."""
    *body, choice, norm, head = graph.nodes
    if not (choice.inputs[1:] == ("outputs",) and isinstance(norm.op, Norm) and isinstance(head.op, Linear)):
        raise BuildError("a draft head needs a model that ends in a norm and one matmul. Build with `--draft none`.")
    builder = Builder(graph)
    builder.nodes = body
    hidden = builder(norm.op, choice.inputs[0], *norm.inputs[1:])
    builder(Keep(Hidden.of(builder.width(hidden))), hidden, "slots")
    builder.nodes += [Node(Gather(), (hidden, "outputs"), norm.outputs), head]
    return builder.finish(graph.result)


def keep_streams(graph: Graph) -> Graph:
    """For a head that reads the streams which the last hyper-connection sums."""
    builder = Builder(graph)
    for node in graph.nodes:
        if isinstance(op := node.op, HyperConnection) and op.last:
            streams = builder.fresh(op.name, graph.types[node.inputs[4]])
            builder.emit(replace(op, kept=True), *node.inputs, outputs=(*node.outputs, streams))
            builder(Keep(Hidden.of(builder.width(streams))), streams, "slots")
        else:
            builder.nodes.append(node)
    return builder.finish(graph.result)


def page_hidden(graph: Graph, target: Target) -> Graph:
    builder = Builder(graph)
    for node in graph.nodes:
        if isinstance(node.op, Keep | Recall):
            op = replace(node.op, cache=replace(node.op.cache, page=target.page_tokens))
            builder.emit(op, *node.inputs, outputs=node.outputs)
        else:
            builder.nodes.append(node)
    return builder.finish(graph.result)
