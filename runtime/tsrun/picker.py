"""What a request adds to the choice of its tokens: a grammar, logprobs or a bias."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tsrun.devices import host_sampler
from tsrun.errors import RequestError
from tsrun.sampling import FAILED, Logprob, Sampling
from tsrun.step import Guide

if TYPE_CHECKING:
    from tsrun.text.grammar import Matcher


class Picker:
    def __init__(self, matcher: "Matcher | None", top: int | None) -> None:
        """Logprobs are recorded unless `top` is None."""
        self.matcher, self._top = matcher, top
        self.logprobs: list[Logprob] = []

    def _accept(self, token: int) -> None:
        if self.matcher:
            self.matcher.accept(max(token, 0))
        if token == FAILED:
            raise RequestError("the grammar allows none of the model's tokens here. Simplify the schema or regex.")


class DevicePicker(Picker):
    """Guides the device's sampler."""

    def __init__(self, matcher: "Matcher | None", top: int | None) -> None:
        super().__init__(matcher, top)
        self._masks: list[bytearray] = []  # of the outputs in flight

    @staticmethod
    def prepare_all(pickers: list["DevicePicker"]) -> None:
        """Makes the masks for their next tokens."""
        if matchers := {picker: picker.matcher for picker in pickers if picker.matcher}:
            from tsrun.text.grammar import Matcher

            for picker, mask in zip(matchers, Matcher.next_masks(list(matchers.values())), strict=True):
                picker._masks = [mask]

    def guides(self, draft: list[int]) -> list[Guide]:
        """For the next token, and for the one after each drafted token."""
        if self.matcher:
            self._masks += self.matcher.masks_after(draft)
        return [Guide(mask, self._top) for mask in self._masks + [None] * (1 + len(draft) - len(self._masks))]

    def take(self, sample: Logprob) -> None:
        """The sample for the next of those guides."""
        token = sample.token_id
        self._accept(token if not self._masks or self._masks.pop(0)[token >> 3] >> (token & 7) & 1 else FAILED)
        if self._top is not None:
            self.logprobs.append(sample)


class HostPicker(Picker):
    """Samples from a row of logits, for a bias or for a device that takes no guides."""

    def __init__(
        self, how: Sampling, seen: NDArray[np.int32], bias: dict[int, float], matcher: "Matcher | None", top: int | None
    ) -> None:
        super().__init__(matcher, top)
        self._how, self._seen, self._bias = how, seen, bias
        self._allowed: NDArray[np.bool_] | None = None

    def prepare(self) -> None:
        """The work for the next token that needs no logits."""
        if self.matcher:
            bits = np.frombuffer(self.matcher.next_masks([self.matcher])[0], np.uint8)
            self._allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)

    def pick(self, logits: NDArray[np.float32], draw: int) -> int:
        scores = logits.copy()
        if self._how.penalised:
            host_sampler.penalise(scores, self._seen, self._how)
        scores[list(self._bias)] += list(self._bias.values())
        if self._allowed is not None:
            scores[~self._allowed[: len(scores)]] = -np.inf
        token = host_sampler.sample(scores, self._how, draw)
        self._accept(token)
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
