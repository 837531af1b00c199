"""Recurrent state goes into pages, so that it shares the KV cache's memory, limits and eviction."""

from dataclasses import replace
from itertools import accumulate

from tscompile.ir.constants import Literal
from tscompile.ir.graph import Builder, Graph
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.types import State, Weight, ceil_div, round_up
from tscompile.passes.compressed import place_rings


def page_states(graph: Graph) -> Graph:
    """Numbers the blocks of every layer's heads. A layer reads its first number as a weight, so layers share code."""
    builder, blocks = Builder(graph), 0
    for node in graph.nodes:
        if isinstance(node.op, GatedDelta):
            first = builder.constant(Literal((blocks,)), Weight((1,), "f32"))
            node = replace(
                node, inputs=(*node.inputs, first), outputs=(*node.outputs, builder.fresh("state", node.op.state))
            )
            blocks += builder.width(node.inputs[2])
        builder.nodes.append(node)
    return builder.finish(graph.result)


def fit_states(graph: Graph, page_bytes: int) -> tuple[int, int]:
    """The size of a page that holds at least one block, and how many such pages the state of a sequence takes."""
    states = [kind for kind in graph.types.values() if isinstance(kind, State)]
    if not states:
        _, least, pages = place_rings(graph.types)
        return round_up(least, page_bytes or 1) if pages else page_bytes, pages
    (block_bytes,) = {4 * state.block_size for state in states}
    page_bytes = round_up(block_bytes, page_bytes or 1)
    return page_bytes, ceil_div(sum(state.heads for state in states), page_bytes // block_bytes)


def chunk_row(state: State, chunk: int) -> dict[str, int]:
    """Where the parts of a token's row of scratch space begin, between a GPU's kernels for chunks of tokens."""
    widths = {
        "channels": round_up(state.channels, 16),  # q, k and v after the convolution
        "solutions": state.heads * chunk,  # the token's row of each head's two triangular matrices
        "scores": state.heads * chunk,
        "decays": round_up(2 * state.heads, 16),  # in f32
        "width": 0,
    }
    return dict(zip(widths, accumulate((width * bool(chunk) for width in widths.values()), initial=0), strict=False))
