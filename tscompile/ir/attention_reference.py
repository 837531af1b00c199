"""What attention over paged sequences means, in plain torch."""

import math
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from tscompile.ir import ops
from tscompile.ir.sparse import MIDDLE_CODE, BudgetedAttention
from tscompile.ir.types import Cache
from tsrun.step import SEQUENCE_FIELDS, Step


def sequences(step: Step) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Each one's rows, the slots of all its tokens, and how much later each row is than each of those."""
    for first_row, count, end, first_page in torch.tensor(step.sequences).view(-1, len(SEQUENCE_FIELDS)).tolist():
        seen, size = torch.arange(end), step.page_tokens
        slots = torch.tensor(step.pages)[first_page + seen // size] * size + seen % size
        yield slice(first_row, first_row + count), slots, seen[end - count :, None] - seen


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step, head_dim: int, scale: float, window: int | None
) -> torch.Tensor:
    results = []
    for rows, slots, age in sequences(step):
        query, key, value = (
            torch.unflatten(part, 1, (-1, head_dim)).transpose(0, 1)[None] for part in (q[rows], k[slots], v[slots])
        )
        visible = (age >= 0) & (age < (window or len(slots)))
        heads = functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
        results.append(heads[0].transpose(0, 1).flatten(1))
    return torch.cat(results)


def _chosen_pages(op: BudgetedAttention, queries: torch.Tensor, pages: torch.Tensor) -> list[int]:
    """The best of each group, for queries [queries, size] and all but the recent pages [pages, tokens, size]."""
    mean = pages.mean(1, keepdim=True)
    steps = (pages - mean).abs().amax(2, keepdim=True) / 2 + 1e-30
    sketched = mean + (((pages - mean) / steps + 2).floor().clamp(0, 3) - MIDDLE_CODE) * steps
    scores = (sketched @ queries.T).amax((1, 2))
    return [first + op.groups * int(scores[first :: op.groups].argmax()) for first in range(1, op.groups + 1)]


def attend_sparsely(
    op: BudgetedAttention, cache: Cache, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step
) -> torch.Tensor:
    size, page = cache.head_dim, step.page_tokens
    result = attend(q, k, v, step, size, op.scale, None)
    for rows, slots, age in sequences(step):
        if len(age) == 1 and (last := (len(slots) - 1) // page) >= op.pages:
            recent, numbers = last - op.recent + 1, torch.arange(len(slots)) // page
            for head, queries in enumerate(q[rows].view(cache.heads, -1, size)):
                keys, values = (part[slots, head * size : (head + 1) * size] for part in (k, v))
                chosen = torch.tensor([0, *_chosen_pages(op, queries, keys[: recent * page].view(recent, page, size))])
                read = torch.isin(numbers, chosen) | (numbers >= recent)
                result[rows].view(cache.heads, -1, size)[head] = (queries @ keys[read].T * op.scale).softmax(
                    1
                ) @ values[read]
    return result


def joined(heads: int, *parts: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.unflatten(part, 1, (heads, -1)) for part in parts], 2)


def so_far(age: torch.Tensor) -> torch.Tensor:
    return age >= 0


def before_step(age: torch.Tensor) -> torch.Tensor:
    return age[:1] > 0


def attend_in_full(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: Step,
    scale: float,
    visible: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of [rows or slots, heads or 1, depth]: the result, and the base-2 logarithm of each softmax's sum."""
    results, logarithms = [], []
    for rows, slots, age in sequences(step):
        scores = (torch.einsum("qhd,khd->hqk", q[rows], k[slots]) * scale).masked_fill(~visible(age), -1e30)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), v[slots]).flatten(1))
        logarithms.append(scores.logsumexp(2).T / math.log(2))
    return torch.cat(results), torch.cat(logarithms)


def continue_attention(op: ops.StepAttention, step: Step, *inputs: torch.Tensor) -> torch.Tensor:
    q, rotated_q, k, rotated_k, v, earlier, earlier_logarithms = inputs
    alone = Step(1)
    for rows, _, _ in sequences(step):
        alone.add(step.tokens[rows], 0, list(range(rows.start, rows.stop)))
    queries, keys = joined(op.heads, q, rotated_q), joined(op.heads, k, rotated_k.repeat(1, op.heads))
    own, logarithms = attend_in_full(queries, keys, joined(op.heads, v), alone, op.scale, so_far)
    share = ((logarithms - earlier_logarithms) * math.log(2)).sigmoid()[..., None]
    return torch.lerp(joined(op.heads, earlier), joined(op.heads, own), share).flatten(1)
