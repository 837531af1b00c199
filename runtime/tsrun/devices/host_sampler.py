"""Sampling on the host, for CPU targets. The GPU's sampler draws from the same distribution."""

import math
import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tsrun.sampling import FAILED, GREEDY_BELOW, Sampling
from tsrun.step import Step

GREEDY = Sampling()
LANES = 1024
BLOCK = 256  # summing blocks is far quicker than one cumulative sum over the vocabulary


def penalise(logits: NDArray[np.float32], seen: NDArray[np.int32], how: Sampling) -> None:
    ids = np.flatnonzero(seen[: len(logits)] != 0)
    values, counts = logits[ids], seen[ids] >> 1
    values = np.where(values > 0, values / how.repetition_penalty, values * how.repetition_penalty)
    logits[ids] = values - how.frequency_penalty * counts - how.presence_penalty * (counts > 0)


def leaders(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the `count` greatest, and of any that tie with the last of them."""
    bound = np.float32(-np.inf)
    if 2 * count <= LANES <= len(logits):  # the best of as many lanes are a bound that few tokens reach
        bound = np.partition(logits[: len(logits) // LANES * LANES].reshape(-1, LANES).max(0), -count)[-count]
    ids = np.flatnonzero(logits >= bound)
    values = logits[ids]
    return ids.compress(values >= np.partition(values, -count)[-count])


def _pick(weights: NDArray[np.floating], point: float) -> tuple[int, float]:
    """The index at `point`, in [0, 1), of the cumulative weights, and where in that index's share it fell."""
    ends = weights.cumsum(dtype=np.float64)
    goal = min(point, 1 - 1e-12) * ends[-1]
    index = int(np.searchsorted(ends, goal, side="right"))
    return index, max(0.0, float(1 - (ends[index] - goal) / weights[index]))


def _draw(weights: NDArray[np.float32], point: float) -> int:
    block, point = _pick(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), point)
    return block * BLOCK + _pick(weights[block * BLOCK : (block + 1) * BLOCK], point)[0]


def _points(draw: int) -> Iterator[float]:
    yield draw / 2**31
    yield from iter(random.Random(draw).random, None)


def sample(logits: NDArray[np.float32], how: Sampling, draw: int) -> int:
    """Top-p needs no sorting: a token outside the nucleus is drawn again from those that are likelier."""
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits.item(best)):  # a step leaves the caches cold, and numpy's own test is more code
        return FAILED
    if how.temperature < GREEDY_BELOW:
        return best
    ids = leaders(logits, how.top_k) if 0 < how.top_k < len(logits) else None
    weights = (logits if ids is None else logits[ids]) - logits[best]
    weights /= np.float32(how.temperature)
    np.exp(weights, out=weights)
    nucleus = how.top_p * float(weights.sum()) if how.top_p < 1 else None
    if how.min_p:
        weights *= weights >= how.min_p
    for point in _points(draw):
        index = _draw(weights, point)
        if nucleus is None or weights[index] == 1:
            break
        weights *= weights > weights[index]
        if weights.sum() < nucleus:
            break
    return index if ids is None else int(ids[index])


def sample_step(step: Step, logits: NDArray[np.float32], seen: dict[int, NDArray[np.int32]]) -> list[int]:
    """A token for each output. `seen` is by seat. Rows after a wrong drafted token are only checked for NaN."""
    tokens: list[int] = []
    seat, wrong = -1, False
    for index, output in enumerate(step.outputs):
        wrong = output.seat == seat and (wrong or step.tokens[output.row] != tokens[-1])
        seat, how = output.seat, GREEDY if wrong else output.sampling
        if how.penalised:
            penalise(logits[index], seen[seat], how)
        tokens.append(sample(logits[index], how, output.draw))
        if how.penalised and tokens[-1] != FAILED:
            seen[seat][tokens[-1]] += 2
    return tokens
