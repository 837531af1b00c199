"""What the engine asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tsrun.errors import RequestError
from tsrun.sampling import Logprob
from tsrun.schema import Bucket, Launch, ModelInfo, Plan
from tsrun.step import Guide, Step, field_offsets

KV_SHARE = 0.9  # of the memory that weights and activations leave
MOST_STATES = 7  # that a step names for each sequence, on average: the first, the last, and snapshots or guesses


class Device(ABC):
    depth: int  # steps that may be in flight at once
    shared_step: int  # tokens in a step that mixes prompts with running streams, which wait for all of it
    smallest_bucket = 1  # `tsrun check` raises it, to reach every kernel with a short text
    page_capacity: int
    idle_pages: int  # pages that may be kept only for the prefix cache
    host_pages = 0  # pages that host memory takes when the device evicts them
    draft_costs = (0.03, 0.08)  # shares of a step that any draft adds and that each of its tokens adds, until measured
    penalises_drafts = True  # whether a row's penalties count the drafted tokens before it
    takes_guides = False  # whether it has `forward` and `sample`

    def __init__(self, plan: Plan, model: ModelInfo) -> None:
        self.plan = plan
        self.vocabulary, self.sampled_vocabulary = model["vocabulary"], model["sampled_vocabulary"]
        self._draft_buckets = plan["draft"]["buckets"] if "draft" in plan else []
        self.arena_bytes = max(bucket["arena_bytes"] for bucket in plan["buckets"] + self._draft_buckets)
        self.weight_bytes = sum(weight["bytes"] for weight in plan["weights"].values())
        self.state_pages = plan.get("state_pages", 0)  # that a sequence of a recurrent model takes besides its tokens'
        own_pages = -(-model["max_context"] // plan["page_tokens"]) + MOST_STATES * self.state_pages
        self.most_pages = plan["max_sequences"] * own_pages
        largest = plan["buckets"][-1]["tokens"]
        words = self.most_pages + plan["max_sequences"] * (MOST_STATES + 1)  # page lists, and what goes ahead of them
        self.step_bytes = field_offsets(largest, plan["max_sequences"])["pages"] + 4 * words
        self.least_bytes = self.weight_bytes + self.arena_bytes + (1 + self.state_pages) * plan["page_bytes"]

    def pages_within(self, memory: int) -> int:
        """How many KV pages fit in `memory` beside the weights and activations."""
        spare = (memory - self.weight_bytes - self.arena_bytes) * KV_SHARE
        return max(1 + self.state_pages, min(self.most_pages, int(spare // self.plan["page_bytes"])))

    def limit_memory(self, memory: int) -> None:
        """Keeps weights, activations and KV pages within `memory` bytes, all of which the prefix cache may fill."""
        fixed, page = self.weight_bytes + self.arena_bytes, self.plan["page_bytes"]
        if memory < self.least_bytes:
            least = -(-self.least_bytes // 2**20)
            raise RequestError(f"the memory limit leaves no room for a KV cache. Give more than {least} MiB.")
        self.idle_pages = self.page_capacity = min(self.page_capacity, (memory - fixed) // page)

    def prepare(self) -> None:  # noqa: B027
        """Ends a load, once the size of the cache is settled."""

    def bucket_for(self, step: Step) -> Bucket:
        buckets = self._draft_buckets if step.drafts else self.plan["buckets"]
        tokens = len(step.tokens) if step.drafts else max(len(step.tokens), self.smallest_bucket)
        return next(bucket for bucket in buckets if bucket["tokens"] >= tokens)

    def seen_in(self, prompt: list[int], generated: Sequence[int] = ()) -> NDArray[np.int32]:
        """The state behind penalties: bit 0 marks a token of the prompt, and the other bits count generated ones."""
        seen = np.zeros(self.vocabulary, np.int32)
        seen[prompt] = 1
        np.add.at(seen, np.array(generated, np.intp), 2)
        return seen

    def stopwatch(self, groups: list[list[Launch]]) -> Callable[[], list[float]]:
        """The result runs launches of the last step again, a group at a time, and gives each group's seconds."""
        raise RequestError("this target's kernels cannot be timed one by one. Leave out --profile.")

    def forward(self, step: Step) -> None:
        """Starts a step that stops at its logits. No other may start until `sample` has ended it."""
        raise NotImplementedError

    def sample(self, guides: list[Guide]) -> Callable[[], list[Logprob]]:
        """Ends that step, with a guide for each output. The result waits for it, and is valid until the next call.

        Logprobs that were not asked for mean nothing. An output whose mask allows no token gets a forbidden one.
        """
        raise NotImplementedError

    @abstractmethod
    def submit(self, step: Step) -> Callable[[], list[int]]:
        """Starts a step. The result waits for it and gives the token sampled for each output.

        Neighbouring outputs with one seat verify a draft. Those after a wrong guess mean nothing, and leave no trace.
        """

    @abstractmethod
    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs a step and gives the logits of its outputs, valid until the next step."""

    @abstractmethod
    def output_logits(self, index: int) -> NDArray[np.float32]:
        """The logits of the tokens that can be sampled, after penalties, for an output of the last step."""

    @abstractmethod
    def reset_seen(self, seat: int, prompt: list[int], generated: Sequence[int] = ()) -> None: ...

    @abstractmethod
    def copy_page(self, source: int, destination: int) -> None:
        """Copies after the steps already started. `~n` is slot n of the `host_pages`."""

    @abstractmethod
    def commit_pages(self, count: int) -> None:
        """Backs the first `count` KV pages with memory. New pages hold zeros."""

    @abstractmethod
    def clear_pages(self, pages: list[int]) -> None:
        """Attention weights the unused part of a page by zero, so a page that may hold NaN is wiped before reuse."""

    @abstractmethod
    def close(self) -> None: ...
