"""Small hand-made graphs for the tests of passes."""

import torch

from tscompile.ir.constants import Stored
from tscompile.ir.graph import Builder, Kernel
from tscompile.ir.ops import Gather, Linear
from tscompile.ir.reference import Evaluator
from tscompile.ir.types import Weight
from tscompile.ir.verifier import verify
from tsrun.sampling import Sampling
from tsrun.step import Output, Step


class Sketch(Builder):
    """A builder with random weights, and `x`: 16 columns for each token."""

    def __init__(self):
        super().__init__()
        self.tensors, self._generator = {}, torch.Generator().manual_seed(0)
        self.x = self(Gather(), self.weight(20, 16), "tokens")

    def weight(self, *shape, dtype="f32"):
        self.tensors[name := f"t{len(self.tensors)}"] = torch.randn(shape, generator=self._generator) / 3
        return self.constant(Stored(name), Weight(shape, dtype))

    def linear(self, x, width, bias=False, dtype="f32"):
        return self(Linear((width,)), x, self.weight(width, self.width(x), dtype=dtype), *[self.weight(width)] * bias)

    def assert_same(self, before, after, chunks=(5, 1, 3)):
        verify(after)
        evaluators, start = [Evaluator(graph, self.tensors.__getitem__) for graph in (before, after)], 0
        for count in chunks:
            step = Step(4)
            step.add(list(range(start, start + count)), start, [2, 0, 1])
            step.outputs.append(Output(count - 1, 0, Sampling(), 0))
            torch.testing.assert_close(*(evaluate(step) for evaluate in evaluators))
            start += count


def outline(graph):
    """The operations in order, with those of one kernel joined by +."""
    bodies = (node.op.body if isinstance(node.op, Kernel) else (node,) for node in graph.nodes)
    return " ".join("+".join(node.op.name for node in body) for body in bodies)
