"""Decides what each step computes, and keeps the books of sequences and KV pages. It knows no device."""

import heapq
import random
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

from tsrun.errors import Error, HardwareError
from tsrun.sampling import FAILED, Sampling
from tsrun.step import Output, Step

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: Container[int] = ()
    rng: random.Random = field(default_factory=random.Random)
    generated: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Error | None = None
    computed: int = 0  # tokens whose keys and values are cached, or will be by a step in flight
    requested: int = 0  # samples asked of the device, collected or not
    seat: int = -1  # which of the device's per-sequence sampler states this one uses
    pages: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, page_tokens: int, page_capacity: int, max_tokens: int, max_sequences: int) -> None:
        self.page_tokens, self.page_capacity, self.max_tokens = page_tokens, page_capacity, max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.pages_touched = 0
        self._free_pages: list[int] = []
        self._free_seats = list(range(max_sequences))

    def _most_pages(self, sequence: Sequence) -> int:
        return -(-(len(sequence.prompt) + sequence.max_tokens - 1) // self.page_tokens)

    def admit(self) -> list[Sequence]:
        """Starts waiting sequences, in order, while all that run could reach their limits at once."""
        admitted = []
        while self.waiting and self._free_seats:
            if self.running and sum(map(self._most_pages, [*self.running, self.waiting[0]])) > self.page_capacity:
                break
            sequence = self.waiting.popleft()
            sequence.seat = heapq.heappop(self._free_seats)
            self.running.append(sequence)
            admitted.append(sequence)
        return admitted

    def grow(self, pages: list[int], tokens: int) -> None:
        """Extends a page list to hold `tokens`, lowest pages first so that little memory is committed."""
        while len(pages) * self.page_tokens < tokens:
            if self._free_pages:
                pages.append(heapq.heappop(self._free_pages))
            elif self.pages_touched < self.page_capacity:
                pages.append(self.pages_touched)
                self.pages_touched += 1
            else:
                raise HardwareError(
                    f"memory for the KV cache ran out at {self.page_capacity * self.page_tokens} tokens. "
                    "Shorten the prompt, lower max_tokens or free memory on the device."
                )

    def release(self, pages: list[int]) -> None:
        while pages:
            heapq.heappush(self._free_pages, pages.pop())

    def plan(self) -> tuple[Step, list[Sequence]]:
        """The next step, and the sequence behind each of its outputs. Older sequences go first."""
        step, sampled = Step(self.page_tokens), []
        for sequence in list(self.running):
            room = self.max_tokens - len(step.tokens)
            if room == 0 or sequence.requested == sequence.max_tokens:
                continue
            start, prompt = sequence.computed, sequence.prompt
            if start < len(prompt):
                tokens = prompt[start : start + room]
            else:
                tokens = sequence.generated[start - len(prompt) :] or [~sequence.seat]
            try:
                self.grow(sequence.pages, start + len(tokens))
            except HardwareError as error:
                self.finish(sequence, "error", error)
                continue
            row = step.add(tokens, start, sequence.pages)
            sequence.computed += len(tokens)
            if sequence.computed >= len(prompt):
                draw = sequence.rng.getrandbits(31)
                step.outputs.append(Output(row + len(tokens) - 1, sequence.seat, sequence.sampling, draw))
                sequence.requested += 1
                sampled.append(sequence)
        return step, sampled

    def record(self, sequence: Sequence, token: int) -> None:
        if sequence.finish_reason:
            return  # the device ran one step past the end
        if token == FAILED:
            cause = "the model produced logits that are not finite. Check the checkpoint with `tscompile verify`."
            self.finish(sequence, "error", Error(cause))
            return
        sequence.generated.append(token)
        if token in sequence.stop_ids:
            self.finish(sequence, "stop")
        elif len(sequence.generated) == sequence.max_tokens:
            self.finish(sequence, "length")

    def finish(self, sequence: Sequence, reason: FinishReason, error: Error | None = None) -> None:
        if sequence.finish_reason:
            return
        sequence.finish_reason, sequence.error = reason, error
        if sequence.seat < 0:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            heapq.heappush(self._free_seats, sequence.seat)
            self.release(sequence.pages)
