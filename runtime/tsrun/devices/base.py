"""What the engine asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tsrun.schema import Bucket, ModelInfo, Plan
from tsrun.step import Step, field_offsets

KV_SHARE = 0.9  # of the memory that weights and activations leave


class Device(ABC):
    depth: int  # steps that may be in flight at once
    page_capacity: int

    def __init__(self, plan: Plan, model: ModelInfo) -> None:
        self.plan = plan
        self.vocabulary, self.sampled_vocabulary = model["vocabulary"], model["sampled_vocabulary"]
        self.arena_bytes = max(bucket["arena_bytes"] for bucket in plan["buckets"])
        self.weight_bytes = sum(weight["bytes"] for weight in plan["weights"].values())
        self.most_pages = plan["max_sequences"] * -(-model["max_context"] // plan["page_tokens"])
        largest = plan["buckets"][-1]["tokens"]
        self.step_bytes = field_offsets(largest, plan["max_sequences"])["pages"] + 4 * self.most_pages

    def pages_within(self, memory: int) -> int:
        """How many KV pages fit in `memory` beside the weights and activations."""
        spare = (memory - self.weight_bytes - self.arena_bytes) * KV_SHARE
        return max(1, min(self.most_pages, int(spare // self.plan["page_bytes"])))

    def bucket_for(self, step: Step) -> Bucket:
        return next(bucket for bucket in self.plan["buckets"] if bucket["tokens"] >= len(step.tokens))

    def seen_in(self, prompt: list[int]) -> NDArray[np.int32]:
        """The state behind penalties: bit 0 marks a token of the prompt, and the other bits count generated ones."""
        seen = np.zeros(self.vocabulary, np.int32)
        seen[prompt] = 1
        return seen

    @abstractmethod
    def submit(self, step: Step) -> Callable[[], list[int]]:
        """Starts a step. The result waits for it and gives the token sampled for each output."""

    @abstractmethod
    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs a step and gives the logits of its outputs, valid until the next step."""

    @abstractmethod
    def reset_seen(self, seat: int, prompt: list[int]) -> None: ...

    @abstractmethod
    def commit_pages(self, count: int) -> None:
        """Backs the first `count` KV pages with memory. New pages hold zeros."""

    @abstractmethod
    def clear_pages(self, pages: list[int]) -> None:
        """Attention weights the unused part of a page by zero, so a page that may hold NaN is wiped before reuse."""

    @abstractmethod
    def close(self) -> None: ...
