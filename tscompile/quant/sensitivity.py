"""How much rounding each weight would change the model's predictions."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from tscompile.ir.graph import Graph, Node
from tscompile.ir.ops import Linear, expect
from tscompile.ir.types import Quantization
from tscompile.ir.weights import Reader
from tscompile.quant.rounding import round_plainly
from tscompile.quant.samples import Walk, spread

SEQUENCES, TOKENS = 24, 192
ACTIVATION_BUDGET = 3 << 30  # bytes kept for the backward pass


def _probe(walk: Walk, node: Node, format: Quantization | None, losses: dict[str, float]) -> Callable[..., Any]:
    """The node's matmul. Its backward pass reads the weight again, so that no two are ever in memory."""
    name = node.inputs[1]

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            context.save_for_backward(x)
            return torch.cat(walk.compute(node, [x, *map(walk.weight, node.inputs[1:])]), 1)

        @staticmethod
        def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
            weight = walk.weight(name)
            if format:
                change = context.saved_tensors[0] @ (round_plainly(weight, format).dequantize() - weight).T
                losses[name] += float((gradient * change).sum(1).square().sum())
            return gradient @ weight

    apply: Any = Probe.apply
    return lambda x: torch.split(apply(x.requires_grad_()), list(expect(node.op, Linear).sections), 1)


def sensitivities(
    graph: Graph,
    read: Reader,
    formats: dict[str, Quantization],
    sequences: list[list[int]],
    progress: Callable[[int, int], None],
) -> dict[str, float]:
    """In proportion to the KL that each matmul's rounding adds, by the model's Fisher information."""
    losses: dict[str, float] = defaultdict(float)
    samples, generator = [sequence[:TOKENS] for sequence in spread(sequences, SEQUENCES)], torch.Generator()
    token_bytes = 4 * sum(getattr(kind, "width", 0) for kind in graph.types.values())
    batch = max(1, ACTIVATION_BUDGET // (token_bytes * TOKENS))
    for start in range(0, len(samples), batch):
        walk = Walk(graph, read, samples[start : start + batch])
        with torch.enable_grad():
            for node in graph.nodes:
                is_linear = isinstance(node.op, Linear)
                walk.advance(node, _probe(walk, node, formats.get(node.inputs[1]), losses) if is_linear else None)
            logits = walk.values[graph.result]
            gradient = logits.detach().softmax(1)
            points = torch.rand(len(logits), 1, generator=generator).to(logits.device)
            drawn = torch.searchsorted(gradient.cumsum(1), points).clamp_max(logits.shape[1] - 1)
            torch.autograd.backward(logits, gradient.scatter_add_(1, drawn, -torch.ones_like(points)))
        progress(min(start + batch, len(samples)), len(samples))
    return losses
