"""The steps of an 8-bit KV cache: one for each channel, from the range that calibration text reaches."""

from collections.abc import Callable

import torch

from tscompile.ir.graph import Graph
from tscompile.ir.ops import Attention, RepeatHeads, Rope
from tscompile.ir.weights import Reader
from tscompile.quant.samples import Walk, spread

SEQUENCES = 16
HEADROOM = 1.3  # over the largest value seen; anything beyond is clipped


def kv_ranges(
    graph: Graph, read: Reader, sequences: list[list[int]], progress: Callable[[int, int], None]
) -> dict[str, tuple[float, ...]]:
    """For each value that attention caches, the magnitude that each of its columns may reach.

    A rotated pair gets its length, which no position can exceed. The graph's RoPE must already be paired.
    """
    walk, ranges = Walk(graph, read, spread(sequences, SEQUENCES)), {}
    cached = {name for node in graph.nodes if isinstance(node.op, Attention) for name in node.inputs[1:]}
    cached |= {node.inputs[0] for node in graph.nodes if isinstance(node.op, RepeatHeads) and node.outputs[0] in cached}
    for node in walk.nodes(progress):
        walk.advance(node)
        for name in cached.intersection(node.outputs):
            values = walk.values[name]
            if isinstance(node.op, Rope):
                values = torch.unflatten(values, 1, (-1, 2)).square().sum(2).sqrt().repeat_interleave(2, 1)
            peaks = values.abs().amax(0)
            ranges[name] = tuple((HEADROOM * peaks.clamp_min(1e-3 * peaks.mean() + 1e-20)).tolist())
    return ranges
