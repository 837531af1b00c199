"""A device that gives logits and leaves sampling to numpy."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tsrun.devices import host_sampler
from tsrun.devices.base import Device
from tsrun.schema import ModelInfo, Plan
from tsrun.step import Step


class HostSampled(Device):
    depth = 1

    def __init__(self, plan: Plan, model: ModelInfo) -> None:
        super().__init__(plan, model)
        self._seen: dict[int, NDArray[np.int32]] = {}
        self._feed: dict[int, int] = {}  # the last token sampled for each seat
        self._logits: NDArray[np.float32] = np.empty((0, 0), np.float32)

    def output_logits(self, index: int) -> NDArray[np.float32]:
        return self._logits[index, :]

    def submit(self, step: Step) -> Callable[[], list[int]]:
        if min(step.tokens) < 0:
            step.tokens = [self._feed[~token] if token < 0 else token for token in step.tokens]
        self._logits = self.logits(step)[:, : self.sampled_vocabulary]
        tokens = host_sampler.sample_step(step, self._logits, self._seen)
        for index, output in enumerate(step.outputs):
            self._feed[output.seat] = max(tokens[index], 0)
        return lambda: tokens

    def reset_seen(self, seat: int, prompt: list[int], generated: Sequence[int] = ()) -> None:
        self._seen[seat] = self.seen_in(prompt, generated)

    def close(self) -> None:
        self._logits = np.empty((0, 0), np.float32)
