"""Makes RoPE cheap enough to run in a matmul's epilogue."""

from dataclasses import replace

from tscompile.ir.constants import Literal, Permuted
from tscompile.ir.graph import Builder, Graph, Node
from tscompile.ir.ops import Attention, DecoupledAttention, Linear, Norm, RepeatHeads, Rope, RopeTable, Rotate
from tscompile.ir.types import Weight


def _path(graph: Graph, name: str) -> list[Node] | None:
    """The nodes from an attention's q or k back to its projection, if reordering a head's columns is safe in all."""
    path: list[Node] = []
    while len(graph.readers[name]) == 1 and (node := graph.producers.get(name)):
        path.append(node)
        if isinstance(node.op, Linear) and len(node.outputs) == 1:
            return path
        if not isinstance(node.op, Rope | Norm | RepeatHeads):
            break
        name = node.inputs[0]
    return None


def pair_rope(graph: Graph) -> Graph:
    """Reorders the rows of the q and k projections so that the two dimensions of a rotation are neighbours.

    Both get the same order, so scores do not change, and any tile of even width can then rotate by itself.
    """
    builder, rewritten = Builder(graph), {}
    for attention in graph.nodes:
        if isinstance(attention.op, DecoupledAttention):
            rotated, head_dim = attention.inputs[1::2], builder.width(attention.inputs[3])
        elif isinstance(attention.op, Attention):
            rotated, head_dim = attention.inputs[:2], attention.op.head_dim
        else:
            continue
        queries, keys = (_path(graph, name) for name in rotated)
        if not (queries and keys):
            continue
        nodes = queries + keys
        ropes = [node.op for node in nodes if isinstance(node.op, Rope)]
        spans = [node.op.span for node in nodes if isinstance(node.op, Norm)]
        if not ropes or ropes[0].paired:
            continue
        if len(set(ropes)) > 1 or ropes[0].head_dim != head_dim or any(span % head_dim for span in spans):
            builder.notes.append(f"left {attention.outputs[0]} unpaired: q and k are rotated or normed differently")
            continue
        half = len(ropes[0].frequencies)
        order = (*(index + side for index in range(half) for side in (0, half)), *range(2 * half, head_dim))
        for node in nodes:
            if isinstance(node.op, Rope):
                rewritten[node.outputs] = replace(node, op=replace(node.op, paired=True))
            else:
                weights = (
                    builder.constant(Permuted(graph.constants[name], order), graph.type(name, Weight))
                    for name in node.inputs[1:]
                )
                rewritten[node.outputs] = replace(node, inputs=(node.inputs[0], *weights))
    builder.nodes = [rewritten.get(node.outputs, node) for node in graph.nodes]
    return builder.finish(graph.result)


def tabulate_rope(graph: Graph) -> Graph:
    """Computes sines and cosines once a step, in a table that every layer with the same frequencies shares."""
    builder, tables, rest = Builder(graph), {}, []
    for node in graph.nodes:
        rope = node.op
        if isinstance(rope, Rope) and rope.paired:
            x, positions = node.inputs
            if (rope, positions) not in tables:
                still = rope.head_dim // 2 - len(rope.frequencies)  # pairs that do not rotate: cos 1, sin 0
                rows = ([*rope.frequencies] + [0.0] * still, [rope.gain] * len(rope.frequencies) + [1.0] * still)
                literals = (Literal(tuple(value for value in row for _ in range(2))) for row in rows)
                weights = [builder.constant(literal, Weight((rope.head_dim,), "f32")) for literal in literals]
                tables[rope, positions] = builder(RopeTable(), positions, *weights)
            node = Node(Rotate(), (x, tables[rope, positions]), node.outputs)
        elif isinstance(rope, Rope):
            builder.notes.append(f"left {node.outputs[0]} without a table: its dimensions are not paired")
        rest.append(node)
    builder.nodes += rest
    return builder.finish(graph.result)
