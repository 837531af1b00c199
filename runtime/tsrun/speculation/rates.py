"""Running estimates of how often guesses are right, and of what verifying them costs."""

import math
from bisect import bisect_right
from collections.abc import Sequence

PRIOR_WEIGHT = 6  # guesses that the prior counts for
MEMORY = 0.98  # the weight that a guess keeps at each later one of its kind
FADING = 0.995

KNOTS = (0, 1, 3, 5, 7, 11, 15, 31, 64)  # drafted tokens in a step
LEARNING_RATE = 0.08
SURPRISE = 0.25  # a step that is further from its prediction was probably interrupted
RELAPSE = 0.0002  # towards the prior at each step, so that a length that was once found slow is tried again


class HitRates:
    """The chance that a guess is right, for each kind of guess. A sequence's prior is the engine's estimate."""

    def __init__(self, prior: "Sequence[float] | HitRates") -> None:
        self._prior = prior
        self._hits, self._tries = [0.0] * len(prior), [0.0] * len(prior)

    def __len__(self) -> int:
        return len(self._hits)

    def __getitem__(self, kind: int) -> float:
        return (self._hits[kind] + PRIOR_WEIGHT * self._prior[kind]) / (self._tries[kind] + PRIOR_WEIGHT)

    def observe(self, kind: int, hit: bool) -> None:
        self._hits[kind] = MEMORY * self._hits[kind] + hit
        self._tries[kind] = MEMORY * self._tries[kind] + 1
        if isinstance(self._prior, HitRates):
            self._prior.observe(kind, hit)

    def fade(self) -> None:
        self._hits, self._tries = ([FADING * count for count in counts] for counts in (self._hits, self._tries))


def _weights(drafted: int) -> dict[int, float]:
    """Of the two knots around a count."""
    upper = bisect_right(KNOTS, drafted)
    share = (drafted - KNOTS[upper - 1]) / (KNOTS[upper] - KNOTS[upper - 1])
    return {upper - 1: 1 - share, upper: share}


WEIGHTS = [_weights(drafted) for drafted in range(KNOTS[-1])]


class CostCurve:
    """A step's time by its drafted tokens, over that of a step with none."""

    def __init__(self, entry: float, slope: float) -> None:
        self._prior = [1 + entry * (knot > 0) + slope * knot for knot in KNOTS]
        self._costs = list(self._prior)

    def __call__(self, drafted: int) -> float:
        return sum(self._costs[knot] * weight for knot, weight in WEIGHTS[drafted].items())

    def observe(self, drafted: int, cost: float) -> None:
        """Moves the whole curve, and the part around `drafted` twice as far."""
        change = LEARNING_RATE * max(-SURPRISE, min(math.log(cost / self(drafted)), SURPRISE))
        for knot in range(1, len(KNOTS)):
            moved = self._costs[knot] * (1 + change * (1 + WEIGHTS[drafted].get(knot, 0)))
            self._costs[knot] = max(moved, self._costs[knot - 1])

    def relapse(self) -> None:
        self._costs = [cost + RELAPSE * (prior - cost) for cost, prior in zip(self._costs, self._prior, strict=True)]
