"""Sampling on the host, for CPU targets. The GPU's sampler draws from the same distribution."""

import numpy as np
from numpy.typing import NDArray

from tsrun.sampling import FAILED, GREEDY_BELOW, Sampling
from tsrun.step import Step

GREEDY = Sampling()


def penalise(logits: NDArray[np.float32], seen: NDArray[np.int32], how: Sampling) -> None:
    ids = np.flatnonzero(seen[: len(logits)] != 0)
    values, counts = logits[ids], seen[ids] >> 1
    values = np.where(values > 0, values / how.repetition_penalty, values * how.repetition_penalty)
    logits[ids] = values - how.frequency_penalty * counts - how.presence_penalty * (counts > 0)


def distribution(logits: NDArray[np.float32], how: Sampling) -> NDArray[np.float32]:
    """Weights in proportion to each candidate's probability; zero for those that top-p and min-p drop."""
    weights: NDArray[np.float32] = np.exp((logits - logits.max()) / np.float32(how.temperature))
    floor = how.min_p
    if how.top_p < 1:
        total = float(weights.sum())
        # Tokens under this weight cannot add up to the dropped share, so they need no sorting.
        ranked = np.sort(weights[weights >= (1 - how.top_p) * total / len(weights) / 2])[::-1]
        last = int(np.searchsorted(ranked.cumsum(dtype=np.float64), how.top_p * total))
        floor = max(floor, ranked[min(last, len(ranked) - 1)])
    return weights * (weights >= floor) if floor else weights


def _pick(weights: NDArray[np.floating], point: float) -> tuple[int, float]:
    """The index at `point`, in [0, 1), of the cumulative weights, and where in that index's share it fell."""
    ends = weights.cumsum(dtype=np.float64)
    goal = min(point, 1 - 1e-12) * ends[-1]
    index = int(np.searchsorted(ends, goal, side="right"))
    return index, max(0.0, float(1 - (ends[index] - goal) / weights[index]))


def sample(logits: NDArray[np.float32], how: Sampling, draw: int) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not np.isfinite(logits[best]):
        return FAILED
    if how.temperature < GREEDY_BELOW:
        return best
    ids = None
    if 0 < how.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -how.top_k)[-how.top_k])
    weights = distribution(logits if ids is None else logits[ids], how)
    block = 256  # summing blocks is far quicker than one cumulative sum over the vocabulary
    index, point = _pick(np.add.reduceat(weights, np.arange(0, len(weights), block)), draw / 2**31)
    index = index * block + _pick(weights[index * block : (index + 1) * block], point)[0]
    return index if ids is None else int(ids[index])


def sample_step(step: Step, logits: NDArray[np.float32], seen: dict[int, NDArray[np.int32]]) -> list[int]:
    """A token for each output. `seen` is by seat. Rows after a wrong drafted token are only checked for NaN."""
    tokens: list[int] = []
    seat, wrong = -1, False
    for output, row in zip(step.outputs, logits, strict=True):
        wrong = output.seat == seat and (wrong or step.tokens[output.row] != tokens[-1])
        seat, how = output.seat, GREEDY if wrong else output.sampling
        if how.penalised:
            penalise(row, seen[seat], how)
        tokens.append(sample(row, how, output.draw))
        if how.penalised and tokens[-1] != FAILED:
            seen[seat][tokens[-1]] += 2
    return tokens
