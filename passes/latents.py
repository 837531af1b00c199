"""The MLA layout rewrite: a token's cache is its latent and its rotated key, whatever the number of heads."""

from dataclasses import replace

from tscompile.errors import BuildError
from tscompile.ir.constants import TransposedBlocks
from tscompile.ir.graph import Builder, Graph, Node
from tscompile.ir.ops import (
    Banked,
    CacheWrite,
    DecoupledAttention,
    LatentAttention,
    Linear,
    StepAttention,
    expect,
    require,
)
from tscompile.ir.types import Cache, Panels, Tensor, Weight
from tscompile.passes.kv_layout import cache_dtypes
from tscompile.passes.problems import power_of_two
from tscompile.targets import SMALL_STEP, Gpu, Target


def _rewrite(builder: Builder, graph: Graph, node: Node, target: Target) -> None:
    op, (q, rotated_q, k, rotated_k, v) = expect(node.op, DecoupledAttention), node.inputs
    projections = [graph.producers[name] for name in (k, v)]
    require(all(isinstance(each.op, Linear) and len(each.inputs) == 2 for each in projections), "k or v has no latent")
    (latent, key_weight), (twin, value_weight) = (each.inputs for each in projections)
    require(latent == twin, "k and v come from different latents")
    dtype, arithmetic = cache_dtypes(graph, target)

    def cached(x: str) -> str:
        width = builder.width(x)
        kind = Cache(
            1, width, target.page_tokens, power_of_two(max(16, width)), dtype, Panels(1, 16), False, arithmetic
        )
        return builder(CacheWrite(kind), x, "slots")

    def by_head(width: int) -> Banked:
        return Banked((width,), banks=op.heads, slots=op.heads)

    caches, width = (cached(latent), cached(rotated_k)), op.heads * builder.width(latent)
    absorbing = builder.constant(
        TransposedBlocks(graph.constants[key_weight], op.heads, dtype),
        Weight((width, builder.width(k) // op.heads), dtype),
    )
    expands = isinstance(target, Gpu)  # a CPU's steps are too short to gain from it
    attention = LatentAttention(op.scale, earlier=expands)
    mixed, *logarithms = builder.emit(attention, builder(by_head(width), q, absorbing), rotated_q, *caches)
    (earlier,) = builder.emit(by_head(builder.width(v)), mixed, value_weight, outputs=() if expands else node.outputs)
    if expands:
        builder.emit(StepAttention(op.heads, op.scale), *node.inputs, earlier, *logarithms, outputs=node.outputs)


def page_latents(graph: Graph, target: Target, quantized_cache: bool = False) -> Graph:
    """The keys' up-projection is absorbed into the queries, and the values' follows the attention.

    On a GPU that serves the tokens of earlier steps, and the step's own keys and values stay expanded.
    """
    builder = Builder(graph)
    for node in graph.nodes:
        if not isinstance(node.op, DecoupledAttention):
            builder.nodes.append(node)
        elif quantized_cache:
            raise BuildError("--kv-dtype is not implemented for latent attention, whose cache is small. Leave it out.")
        else:
            _rewrite(builder, graph, node, target)
    return builder.finish(graph.result)


def _expanding_pays(graph: Graph, node: Node, latent: int, tokens: int) -> bool:
    """For one head and one token: it saves on each of the keys before it, and costs one up-projection."""
    expanded = (
        sum(graph.type(node.inputs[side], Tensor).width for side in (2, 4)) // expect(node.op, StepAttention).heads
    )
    return tokens > SMALL_STEP and tokens / 2 * (2 * latent - expanded) > latent * expanded


def absorb_latents(graph: Graph, tokens: int) -> Graph:
    """In a step too short to repay expanding its own keys and values, they too are read from the cache."""
    builder, changed = Builder(graph), {}
    for node in graph.nodes:
        if isinstance(node.op, StepAttention):
            projection, attention = (graph.producers[name] for name in node.inputs[5:])
            if not _expanding_pays(graph, node, graph.type(attention.inputs[2], Cache).head_dim, tokens):
                whole = replace(expect(attention.op, LatentAttention), earlier=False)
                changed[attention.outputs] = [Node(whole, attention.inputs, attention.outputs[:1])]
                changed[projection.outputs], changed[node.outputs] = [], [replace(projection, outputs=node.outputs)]
    builder.nodes = [new for node in graph.nodes for new in changed.get(node.outputs, [node])]
    return builder.finish(graph.result)
