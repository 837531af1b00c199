"""Linear attention, which keeps a state of fixed size for each sequence where attention keeps keys and values."""

from dataclasses import dataclass

from tscompile.ir.ops import Anchor, expect, require
from tscompile.ir.types import State, Tensor, Type, Weight

UNIT_EPSILON = 1e-6  # under the root that scales q and k to length 1


@dataclass(frozen=True)
class GatedDelta(Anchor):
    """(x, gate, a, b, taps, rates, biases, gain[, first block]): a gated delta net (Yang et al., 2024).

    x holds q, k and v side by side. They pass through a causal convolution with `taps` and SiLU, and q and k are scaled
    to length 1. Each value head has a matrix S, which every token decays and then corrects:

        S *= exp(-exp(rate) * softplus(a + bias))
        S += sigmoid(b) * outer(k, v - k S)

    The result is q S / sqrt(key_dim) under an RMS norm with `gain`, times SiLU(gate). Given the number of its first
    block among those of a sequence, the state is a second result, which lasts from step to step.
    """

    state: State
    epsilon: float

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        state, heads = self.state, self.state.heads
        require(heads % state.key_heads == 0, "each key head must serve as many value heads")
        widths = (state.channels, heads * state.value_dim, heads, heads)
        found = [(x.rows, x.width) for x in (expect(value, Tensor) for value in inputs[:4])]
        require(found == [("tokens", width) for width in widths], f"expected every token, in widths of {widths}")
        shapes = [(state.taps, state.channels), (heads,), (heads,), (state.value_dim,)]
        paged = len(inputs) == 9
        require([expect(w, Weight).shape for w in inputs[4:]] == shapes + [(1,)] * paged, f"expected {shapes}")
        return (Tensor("tokens", widths[1]), *[state] * paged)
