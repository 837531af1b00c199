"""What pooling, selecting and sparse attention mean, in plain float32 torch."""

import torch
from torch.nn import functional

from tscompile.ir.attention_reference import sequences
from tscompile.ir.compressed import Pool, Select, SparseAttention
from tsrun.step import Step

ROWS = 64  # of queries at a time, as each has a score for every head and key


def _pool(op: Pool, bias: torch.Tensor, values: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Over one whole sequence."""
    tokens, runs = len(values), len(values) // op.rate
    values, gates = (x[: runs * op.rate].reshape(runs, *bias.shape) for x in (values, gates))

    def spans(x: torch.Tensor, before_start: float) -> torch.Tensor:
        if op.span == op.rate:
            return x
        earlier, later = x.chunk(2, 2)
        return torch.cat([functional.pad(earlier, (0, 0, 0, 0, 1, 0), value=before_start)[:-1], later], 1)

    entries = (spans(values, 0) * spans(gates + bias, -torch.inf).softmax(1)).sum(1)
    result = entries.new_zeros(tokens, entries.shape[1])
    result[op.rate - 1 :: op.rate] = entries
    return result


def _select(op: Select, q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, age: torch.Tensor) -> torch.Tensor:
    ends = slice(op.rate - 1, None, op.rate)
    scores = ((q.reshape(len(q), -1, op.head_dim) @ keys[ends].T).relu() * weights[..., None]).sum(1)
    scores = functional.pad(scores.masked_fill(age[:, ends] < 0, -torch.inf), (0, op.picks), value=-torch.inf)
    return scores.argsort(dim=1, descending=True, stable=True)[:, : op.picks].float()


def _attend(
    op: SparseAttention, own: list[torch.Tensor], sinks: torch.Tensor, past: list[torch.Tensor], age: torch.Tensor
) -> torch.Tensor:
    (q, table, *chosen), window = own, (age >= 0) & (age < op.span)
    keys, visible = past[0][window.any(0)], window[:, window.any(0)]
    if op.rate:
        ends = slice(op.rate - 1, None, op.rate)
        seen = age[:, ends] >= 0
        for numbers in chosen:
            seen &= functional.pad(torch.zeros_like(seen), (0, op.picks)).scatter(1, numbers.long(), True)[
                :, : -op.picks
            ]
        keys, visible = torch.cat([keys, past[1][ends]]), torch.cat([visible, seen], 1)
    scores = (q.reshape(len(q), -1, op.head_dim) @ keys.T * op.scale).masked_fill(~visible[:, None], -torch.inf)
    mixed = torch.cat([scores, sinks[:, None].expand(len(q), -1, 1)], 2).softmax(2)[..., :-1] @ keys
    pairs, turns = (torch.complex(x[..., 0::2], x[..., 1::2]) for x in (mixed, table[:, None]))
    return torch.view_as_real(pairs * turns.conj()).flatten(1)


def compressed(
    op: Pool | Select | SparseAttention, inputs: list[torch.Tensor], past: list[torch.Tensor], step: Step
) -> torch.Tensor:
    """`past` holds the recalled and the cached inputs by slot."""
    results = []
    for rows, slots, ages in sequences(step):
        so_far = [values[slots] for values in past]
        if isinstance(op, Pool):
            results.append(_pool(op, inputs[2], *so_far)[-len(ages) :])
            continue
        for first in range(0, len(ages), ROWS):
            age, some = ages[first : first + ROWS], slice(rows.start + first, min(rows.start + first + ROWS, rows.stop))
            if isinstance(op, Select):
                results.append(_select(op, inputs[0][some], inputs[1][some], so_far[0], age))
            else:
                own = [inputs[i][some] for i in (0, 3, 5)[: 2 + bool(op.picks)]]
                results.append(_attend(op, own, inputs[2], so_far, age))
    return torch.cat(results)
