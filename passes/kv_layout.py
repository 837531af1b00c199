"""The GQA layout rewrite: keys and values go into pages once for each KV head, and are never repeated."""

from tscompile.ir.graph import Builder, Graph
from tscompile.ir.ops import Attention, CacheWrite, Linear, PagedAttention, RepeatHeads
from tscompile.ir.types import Cache, DType, Weight, round_up
from tscompile.targets import Cpu, Target


def _unrepeated(graph: Graph, name: str, head_dim: int) -> str:
    node = graph.producers[name]
    return node.inputs[0] if isinstance(node.op, RepeatHeads) and node.op.head_dim == head_dim else name


def _checkpoint_dtype(graph: Graph) -> DType:
    first = next(node for node in graph.nodes if isinstance(node.op, Linear))
    return graph.type(first.inputs[1], Weight).dtype


def page_kv(graph: Graph, target: Target) -> Graph:
    """The cache has the checkpoint's dtype. On a CPU a page is laid out like a weight, so one matmul serves both."""
    builder, dtype = Builder(graph), _checkpoint_dtype(graph)
    layout = target.matrix_layout(dtype)
    for node in graph.nodes:
        if not isinstance(op := node.op, Attention):
            builder.nodes.append(node)
            continue
        k, v = (_unrepeated(graph, name, op.head_dim) for name in node.inputs[1:])
        if builder.width(k) != builder.width(v):
            builder.notes.append(f"left the heads of {node.outputs[0]} repeated: k and v are grouped differently")
            k, v = node.inputs[1:]
        shape = (builder.width(k) // op.head_dim, op.head_dim, target.page_tokens)
        depth = round_up(op.head_dim, max(layout.height, layout.run))
        keys = builder(CacheWrite(Cache(*shape, depth, dtype, layout, False)), k, "slots")
        values = builder(CacheWrite(Cache(*shape, depth, dtype, layout, isinstance(target, Cpu))), v, "slots")
        builder.emit(PagedAttention(op.scale, op.window), node.inputs[0], keys, values, outputs=node.outputs)
    return builder.finish(graph.result)
