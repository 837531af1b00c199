"""The settings that choose a token from logits."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

from tsrun.errors import RequestError

FAILED = -1  # what a sampler returns for logits that are not finite
GREEDY_BELOW = 1e-5
MOST_LOGPROBS = 20

RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


class Logprob(NamedTuple):
    """From the model's own distribution, before penalties, temperature and grammar."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of transformers: penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            value = getattr(self, name)
            kind, noun = (Integral, "a whole number") if name == "top_k" else (Real, "a number")
            numeric = isinstance(value, kind)
            if not (numeric and low <= value <= high):
                raise RequestError(f"{name} is {value!r}; give {noun} from {low} to {high}.")

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)
