"""Chooses a sequence's tokens on the host, for what a device's sampler cannot do: grammars, biases and logprobs."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tsrun.devices import host_sampler
from tsrun.errors import RequestError
from tsrun.sampling import FAILED, Sampling

if TYPE_CHECKING:
    from tsrun.text.grammar import Matcher


class Logprob(NamedTuple):
    """From the model's own distribution, before penalties, temperature and grammar."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


class Picker:
    def __init__(
        self, how: Sampling, seen: NDArray[np.int32], bias: dict[int, float], matcher: "Matcher | None", top: int | None
    ) -> None:
        """Logprobs are recorded unless `top` is None."""
        self._how, self._seen, self._bias, self.matcher, self._top = how, seen, bias, matcher, top
        self._allowed: NDArray[np.bool_] | None = None
        self.logprobs: list[Logprob] = []

    def prepare(self) -> None:
        """The work for the next token that needs no logits."""
        if self.matcher:
            self._allowed = self.matcher.allowed()

    def pick(self, logits: NDArray[np.float32], draw: int) -> int:
        scores = logits.copy()
        if self._how.penalised:
            host_sampler.penalise(scores, self._seen, self._how)
        scores[list(self._bias)] += list(self._bias.values())
        if self._allowed is not None:
            scores[~self._allowed[: len(scores)]] = -np.inf
        token = host_sampler.sample(scores, self._how, draw)
        if self.matcher:
            self.matcher.accept(max(token, 0))
        if token == FAILED:
            raise RequestError("the grammar allows none of the model's tokens here. Simplify the schema or regex.")
        if self._how.penalised:
            self._seen[token] += 2
        if self._top is not None:
            self.logprobs.append(_logprob(logits, token, self._top))
        return token


def _logprob(logits: NDArray[np.float32], token: int, top: int) -> Logprob:
    peak = logits.max()
    total = float(peak + np.log(np.exp(shifted := logits - peak, out=shifted).sum()))
    best = host_sampler.leaders(logits, top).tolist() if top else []
    ranked = [(other, float(logits[other]) - total) for other in sorted(best, key=lambda other: -logits[other])[:top]]
    return Logprob(token, float(logits[token]) - total, ranked)
