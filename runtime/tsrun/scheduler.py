"""Decides what each step computes, and keeps the books of sequences. It knows no device."""

import heapq
import random
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tsrun.errors import Error
from tsrun.pages import Lease, PagePool
from tsrun.sampling import Sampling
from tsrun.states import StatePool
from tsrun.step import Output, Step

if TYPE_CHECKING:
    from tsrun.picker import Picker
    from tsrun.speculation.planner import Speculator
    from tsrun.speculation.suffixes import Cursor

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False)
class Sequence:
    """Its prompt and `max_tokens` together must fit the page pool."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)  # what the device does
    stop_ids: Container[int] = ()
    rng: random.Random = field(default_factory=random.Random)
    prefix_cache: bool = True
    picker: "Picker | None" = None  # for a grammar, logprobs or a bias
    speculate: bool = False
    generated: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Error | None = None
    cached: int = 0  # prompt tokens that the prefix cache supplied
    computed: int = 0  # tokens whose keys and values are cached, or will be by a step in flight
    sound: int = 0  # tokens whose keys and values have led to finite logits, so that others may reuse them
    requested: int = 0  # samples asked of the device, collected or not
    seat: int = -1  # which of the device's per-sequence sampler states this one uses, while it runs
    lease: Lease = field(default_factory=Lease)
    draft: list[int] = field(default_factory=list)  # guesses that a step in flight verifies; the counts above omit them
    cursor: "Cursor | None" = None

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)  # and then the generated ones
        self._draws: list[int] = []

    def draw(self, index: int) -> int:
        """The random bits of a generated token, which are the same however many times a step tries for it."""
        while len(self._draws) <= index:
            self._draws.append(self.rng.getrandbits(31))
        return self._draws[index]


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Batch:
    step: Step
    sampled: dict[Sequence, range] = field(default_factory=dict)  # its outputs: one, and one for each drafted token
    seated: list[Sequence] = field(default_factory=list)  # those that start or resume with this step
    runs_drafter: bool = False  # steps of the draft model go ahead of it

    @property
    def drafted(self) -> int:
        return len(self.step.outputs) - len(self.sampled)

    @property
    def streams(self) -> int:
        """The sequences that it continues, or 0 if it also reads a prompt."""
        return len(self.sampled) * (len(self.step.tokens) == len(self.step.outputs))


class Scheduler:
    def __init__(self, pool: PagePool, max_tokens: int, shared_tokens: int, max_sequences: int) -> None:
        """A step has at most `max_tokens`, or `shared_tokens` if a stream is waiting for it."""
        self.pool, self.max_tokens = pool, max_tokens
        self.shared_tokens = min(max(shared_tokens, 2 * max_sequences), max_tokens)  # prompts always get a share
        self.states = pool if isinstance(pool, StatePool) else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.changed: list[Sequence] = []  # those with a new token or a finish reason; the engine empties it
        self.totals = Totals()
        self.speculator: Speculator | None = None
        self._free_seats = list(range(max_sequences))
        self._most_outputs = min(max_sequences, max_tokens)

    def plan(self, settled: bool) -> Batch:
        """The next step, which may be empty: a token for each stream, then chunks of prompts in order of arrival.

        `settled` says that no step is in flight. A step with drafts is in flight alone, as it starts from the last
        token, and nothing says beforehand where it ends.
        """
        batch = Batch(Step(self.pool.page_tokens))
        if any(sequence.draft for sequence in self.running) or not self._make_room(settled):
            return batch
        reading, streams = [], []
        for sequence in self.running:
            if len(sequence.tokens) > sequence.computed + 1:
                reading.append(sequence)
            elif sequence.requested < sequence.max_tokens:
                streams.append(sequence)
        if self.speculator and not (reading or self.waiting):
            drafts, batch.runs_drafter = self.speculator.propose(streams, self._most_outputs - len(streams))
            if not settled and (drafts or self.speculator.awaits_grammar(streams)):
                return batch
            for sequence, draft in drafts.items():
                lease, start = sequence.lease, sequence.computed + 1
                if self.pool.grow(lease, start + len(draft)):
                    sequence.draft = draft[: self.states.guess(lease, start, len(draft))] if self.states else draft
        for sequence in streams:
            self._schedule(batch, sequence, 1)
        limit = self.shared_tokens if batch.sampled else self.max_tokens
        while (room := limit - len(batch.step.tokens)) > 0 and (reading or self._admit(batch)):
            self._schedule(batch, reading.pop(0) if reading else batch.seated[-1], room)
        return batch

    def _make_room(self, settled: bool) -> bool:
        """Finds a page for each stream that has filled its last, if need be by preempting the youngest sequences."""
        size = self.pool.page_tokens
        for sequence in [s for s in self.running if s.computed == size * len(s.lease.pages)]:
            while sequence.seat >= 0 and sequence.requested < sequence.max_tokens:
                if self.pool.grow(sequence.lease, sequence.computed + 1):
                    break
                if not settled:
                    return False
                self.waiting.appendleft(youngest := self.running[-1])
                self._unseat(youngest)
                self.totals.preemptions += 1
        return True

    def _admit(self, batch: Batch) -> bool:
        """Starts the first waiting sequence if its tokens fit, with a page to spare for each that runs."""
        if not (self.waiting and self._free_seats):
            return False
        sequence, spare = self.waiting[0], len(self.running)
        if not (leased := self.pool.lease(sequence.tokens, spare, sequence.prefix_cache)):
            return False
        first = not sequence.computed
        sequence.lease, sequence.computed = leased
        if first:
            sequence.cached = sequence.computed
            self.totals.prompt_tokens += len(sequence.prompt)
            self.totals.cached_tokens += sequence.cached
        sequence.seat = heapq.heappop(self._free_seats)
        self.running.append(self.waiting.popleft())
        batch.seated.append(sequence)
        return True

    def _schedule(self, batch: Batch, sequence: Sequence, most: int) -> None:
        start = sequence.computed
        tokens = sequence.tokens[start : start + most] or [~sequence.seat]
        lease, end = sequence.lease, start + len(tokens) + len(sequence.draft)
        if self.states:
            self.states.save(lease, start, end, spare=len(self.running))
        row = batch.step.add(tokens + sequence.draft, start, lease.pages, lease.stops(start, end)) + len(tokens) - 1
        sequence.computed += len(tokens)
        if sequence.computed >= len(sequence.tokens):
            outputs, first = batch.step.outputs, len(batch.step.outputs)
            for ahead in range(1 + len(sequence.draft)):
                outputs.append(
                    Output(row + ahead, sequence.seat, sequence.sampling, sequence.draw(sequence.requested + ahead))
                )
            sequence.requested += 1
            batch.sampled[sequence] = range(first, len(outputs))
            self.totals.drafted_tokens += len(sequence.draft)

    def record(self, sequence: Sequence, token: int) -> bool:
        """Takes a sequence's next token, and says whether it was the drafted one, so that the next output counts too.

        The keys and values of wrong guesses lie past `computed`, where the next step overwrites them.
        """
        if accepted := sequence.draft[:1] == [token]:
            sequence.computed += 1
            sequence.requested += 1
            self.totals.accepted_tokens += 1
        sequence.draft = sequence.draft[1:] if accepted else []
        if sequence.prefix_cache:
            sequence.sound, size = len(sequence.tokens), self.pool.page_tokens
            if sequence.sound // size > len(sequence.lease.nodes):
                self.pool.keep(sequence.lease, sequence.tokens, sequence.sound // size * size)
        if self.states:
            self.states.publish(sequence.lease, sequence.tokens)
            if not sequence.draft:
                self.states.settle(sequence.lease, sequence.computed)
        sequence.tokens.append(token)
        sequence.generated.append(token)
        self.totals.generated_tokens += 1
        if token in sequence.stop_ids:
            self.finish(sequence, "stop")
        elif len(sequence.generated) == sequence.max_tokens:
            self.finish(sequence, "length")
        else:
            self.changed.append(sequence)
        return accepted and not sequence.finish_reason

    def finish(self, sequence: Sequence, reason: FinishReason, error: Error | None = None) -> None:
        if sequence.finish_reason:
            return
        if sequence.seat < 0:
            self.waiting.remove(sequence)
        else:
            self._unseat(sequence)
        if self.speculator:
            self.speculator.remember(sequence)
        sequence.error, sequence.finish_reason = error, reason  # readers look at the reason first, with no lock
        self.changed.append(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        heapq.heappush(self._free_seats, sequence.seat)
        if self.states and sequence.sound and sequence.computed <= len(sequence.tokens):
            self.states.retire(sequence.lease, sequence.tokens, sequence.computed)
        else:
            self.pool.keep(sequence.lease, sequence.tokens, sequence.sound)
        self.pool.release(sequence.lease)
        sequence.seat, sequence.sound = -1, 0

    def abort(self, error: Error) -> None:
        """Fails all that runs and forgets every page, for when the books may count work that was never done."""
        for sequence in list(self.running):
            sequence.lease, sequence.sound = Lease(), 0
            self.finish(sequence, "error", error)
        self.pool.reset()
