"""What the gated delta net means, in plain float32 torch."""

import torch
from torch.nn import functional

from tscompile.ir.recurrent import UNIT_EPSILON, GatedDelta

CHUNK = 64


def _delta_rule(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, log_decays: torch.Tensor, strengths: torch.Tensor
) -> torch.Tensor:
    """Of [heads, tokens, ...]. The corrections of a chunk's tokens solve one triangular system."""
    matrix, results = q.new_zeros(len(q), q.shape[2], v.shape[2]), []
    chunks = zip(*(torch.split(x, CHUNK, 1) for x in (q, k, v, log_decays, strengths)), strict=True)
    for q, k, v, log_decays, strengths in chunks:
        sums = log_decays.cumsum(1)
        between, since_start = (sums - sums.mT).tril().exp().tril(), sums.exp()
        system, misses = strengths * between * (k @ k.mT), strengths * (v - since_start * (k @ matrix))
        corrections = torch.linalg.solve_triangular(system, misses, upper=False, unitriangular=True)
        results.append(since_start * (q @ matrix) + (between * (q @ k.mT)) @ corrections)
        matrix = since_start[:, -1:] * matrix + (k.mT * between[:, -1:]) @ corrections
    return torch.cat(results, 1)


def gated_delta(op: GatedDelta, inputs: list[torch.Tensor]) -> torch.Tensor:
    """Over one whole sequence."""
    (x, gate, a, b, taps, rates, biases, gain), state = inputs[:8], op.state
    padded = functional.pad(x, (0, 0, state.taps - 1, 0))
    mixed = functional.silu((padded.unfold(0, state.taps, 1) * taps.T).sum(2))
    q, k, v = torch.split(mixed, [state.key_heads * state.key_dim] * 2 + [gate.shape[1]], 1)
    q, k = (part.reshape(len(x), -1, state.key_dim).repeat_interleave(state.group, 1) for part in (q, k))
    q, k = (part * (part.square().sum(2, keepdim=True) + UNIT_EPSILON).rsqrt() for part in (q, k))
    parts = (q * state.key_dim**-0.5, k, v, -rates.exp() * functional.softplus(a + biases), b.sigmoid())
    heads = _delta_rule(*(part.reshape(len(x), state.heads, -1).transpose(0, 1) for part in parts)).transpose(0, 1)
    return functional.rms_norm(heads, (state.value_dim,), gain, op.epsilon).flatten(1) * functional.silu(gate)
