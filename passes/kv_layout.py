"""The GQA layout rewrite: keys and values go into pages once for each KV head, and are never repeated."""

from collections.abc import Callable

from tscompile.ir.constants import Literal
from tscompile.ir.graph import Builder, Graph
from tscompile.ir.ops import Attention, CacheWrite, Linear, PagedAttention, RepeatHeads
from tscompile.ir.parallel import Split
from tscompile.ir.shares import shares
from tscompile.ir.types import Cache, DType, Weight, round_up
from tscompile.targets import Cpu, Target

Ranges = Callable[[str], tuple[float, ...]]


def _unrepeated(graph: Graph, name: str, head_dim: int) -> str:
    node = graph.producers[name]
    return node.inputs[0] if isinstance(node.op, RepeatHeads) and node.op.head_dim == head_dim else name


def cache_dtypes(graph: Graph, target: Target, quantized: bool = False) -> tuple[DType, DType]:
    """That of the cache, and that of attention's operands."""
    first = next(node for node in graph.nodes if isinstance(node.op, Linear))
    own = graph.type(first.inputs[1], Weight).dtype
    dtype = "i8" if quantized else own
    return dtype, "f32" if isinstance(target, Cpu) and target.matrix_layout(dtype).run == 1 else own


def page_kv(graph: Graph, target: Target, ranges: Ranges | None = None) -> Graph:
    """The cache has the checkpoint's dtype, or 8 bits given the `ranges` of the cached values' columns.

    On a CPU a page is laid out like a weight, so one matmul serves both.
    """
    builder, (dtype, arithmetic) = Builder(graph), cache_dtypes(graph, target, ranges is not None)
    layout = target.matrix_layout(dtype)

    def steps(name: str) -> list[str]:
        values = tuple(reach / 127 for reach in ranges(name)) if ranges else ()
        split = graph.placements.get(name)
        source = shares(Literal(values), split, range(len(values))) if isinstance(split, Split) else Literal(values)
        return [builder.constant(source, Weight((builder.width(name),), "f32"))] if ranges else []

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
        key_steps, value_steps, flipped = steps(k), steps(v), isinstance(target, Cpu)
        keys = builder(CacheWrite(Cache(*shape, depth, dtype, layout, False, arithmetic)), k, "slots", *key_steps)
        values = builder(CacheWrite(Cache(*shape, depth, dtype, layout, flipped, arithmetic)), v, "slots", *value_steps)
        inputs = (node.inputs[0], keys, values, *key_steps, *value_steps)
        builder.emit(PagedAttention(op.scale, op.window), *inputs, outputs=node.outputs)
    return builder.finish(graph.result)
