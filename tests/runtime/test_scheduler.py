"""The scheduler and its page pool, on a pretend device whose pages record the prefix that each slot stands for."""

import random
from collections import deque

import pytest

from tsrun.pages import PagePool
from tsrun.scheduler import Scheduler, Sequence
from tsrun.speculation.planner import Speculator
from tsrun.states import StatePool

PAGE = 4


def following(prefix):
    return hash(prefix) % 3 + (hash(prefix) % 31 == 0) * 9


class Machine:
    def __init__(self, capacity=20, most_idle=20, host_slots=0, depth=1, state_pages=0):
        sizes, self.depth = (PAGE, capacity + state_pages, most_idle, host_slots), depth
        self.pool = StatePool(*sizes, state_pages) if state_pages else PagePool(*sizes)
        self.scheduler = Scheduler(self.pool, max_tokens=16, shared_tokens=8, max_sequences=4)
        self.scheduler.speculator = Speculator((0.01, 0.01))
        self.memory, self.feed, self.in_flight, self.steps, self.restored = {}, {}, deque(), [], 0

    def compute(self, step):
        for source, destination in self.pool.copies:
            self.memory[destination] = [None] * PAGE if source is None else list(self.memory[source])
            self.restored += (source or 0) < 0
        self.pool.copies.clear()
        prefixes, written = {}, set()
        for first, count, end, table in zip(*[iter(step.sequences)] * 4, strict=True):
            slots = [self.memory.setdefault(page, [None] * PAGE) for page in step.pages[table:]]
            prefix = ()
            for position in range(end):
                if (row := first + position - (end - count)) >= first:
                    token = step.tokens[row]
                    page, place = divmod(step.slots[row], PAGE)
                    assert 0 <= page < self.pool.touched <= self.pool.capacity
                    self.memory[page][place] = prefixes[row] = (*prefix, self.feed[~token] if token < 0 else token)
                assert slots[position // PAGE][position % PAGE][:-1] == prefix
                prefix = slots[position // PAGE][position % PAGE]
            if self.scheduler.states:
                assert not any("state" in page for page in slots[: self.pool.pages_for(end)])
                self.recur(step.pages[:table][::-1], prefix, end - count, written)
        tokens = [following(prefixes[output.row]) for output in step.outputs]
        self.feed |= {output.seat: token for output, token in zip(step.outputs, tokens, strict=True)}
        assert len(tokens) <= 4
        return tokens

    def recur(self, words, tokens, start, written):
        """Each page of a state records the tokens that led to it. No two states of a step may share a page."""
        count, lines = words[0], range(self.pool.state_pages)
        positions = words[1 : 1 + count]
        assert positions == sorted({start, *positions, len(tokens)})
        for index, position in enumerate(positions):
            for line in lines:
                page, content = words[1 + (line + 1) * count + index], ["state", line, tokens[:position]]
                assert 0 <= page < self.pool.touched
                assert page not in written
                if index:
                    self.memory[page] = content
                    written.add(page)
                elif start:
                    assert self.memory[page] == content

    def advance(self):
        while len(self.in_flight) < self.depth and (batch := self.scheduler.plan(not self.in_flight)).step.tokens:
            self.steps.append(batch.step)
            self.in_flight.append((batch.sampled, self.compute(batch.step)))
        sampled, tokens = self.in_flight.popleft()
        for sequence, outputs in sampled.items():
            for index in outputs:
                if sequence.finish_reason or not self.scheduler.record(sequence, tokens[index]):
                    break

    def run(self, prompt, count=1, **options):
        self.scheduler.waiting.append(sequence := Sequence(prompt, count, **options))
        while not sequence.finish_reason:
            self.advance()
        return sequence


@pytest.mark.parametrize("state_pages", [0, 1, 3])
@pytest.mark.parametrize("depth", [1, 2])
def test_random_loads_get_their_own_tokens_and_leak_no_page(depth, state_pages, monkeypatch):
    for name, value in (("NEAREST", 2), ("FURTHER", (5,)), ("LEAST_SHARED", 3)):
        monkeypatch.setattr(f"tsrun.states.{name}", value)
    rng, preemptions, restored, cached, drafted, accepted = random.Random(0), 0, 0, 0, 0, 0
    for _ in range(80):
        machine = Machine(
            rng.choice([15, 16, 24, 60]), rng.choice([0, 5, 60]), rng.choice([0, 1, 6, 40]), depth, state_pages
        )
        scheduler, sequences = machine.scheduler, []
        while len(sequences) < 25 or scheduler.waiting or scheduler.running:
            if len(sequences) < 25 and rng.random() < 0.3:
                start = rng.choice(sequences).tokens[: rng.randint(0, 50)] if sequences else []
                prompt = (start + rng.choices(range(3), k=rng.randint(0, 12)))[:40] or [1]
                options = {"prefix_cache": rng.random() < 0.9, "speculate": rng.random() < 0.7}
                sequences.append(Sequence(prompt, rng.randint(1, 20), stop_ids={9}, **options))
                scheduler.waiting.append(sequences[-1])
            if scheduler.waiting or scheduler.running:
                machine.advance()
                if rng.random() < 0.05:
                    scheduler.finish(rng.choice(sequences), "cancelled")
        for sequence in sequences:
            ends = range(len(sequence.prompt), len(sequence.tokens))
            assert sequence.generated == [following(tuple(sequence.tokens[:end])) for end in ends]
            assert sequence.finish_reason in {"stop", "length", "cancelled"}
        assert machine.pool.held == 0
        assert all(len(step.tokens) <= 16 for step in machine.steps)
        preemptions, restored = preemptions + scheduler.totals.preemptions, restored + machine.restored
        cached += scheduler.totals.cached_tokens
        drafted, accepted = drafted + scheduler.totals.drafted_tokens, accepted + scheduler.totals.accepted_tokens
    assert min(preemptions, restored, cached, accepted, drafted - accepted) > 20


def test_a_next_turn_computes_only_its_new_tokens():
    machine = Machine()
    first = machine.run([1, 2] * 5, 4)
    assert machine.run([*first.tokens, 7, 7]).cached == 13  # all but the last sampled token, though 13 is mid-page
    assert machine.run(first.prompt).cached == 9
    assert machine.run([1, 2, 1, 2, 1, 0, 0]).cached == 5
    assert machine.run(first.prompt, prefix_cache=False).cached == 0


@pytest.mark.parametrize(("host_slots", "cached"), [(0, 0), (20, 16)])
def test_evicted_pages_come_back_from_the_host(host_slots, cached):
    machine = Machine(capacity=6, host_slots=host_slots)
    machine.run([1] * 17)
    machine.run([2] * 23)
    assert machine.run([1] * 17).cached == cached


def test_idle_pages_are_reused_before_new_memory():
    machine = Machine(capacity=1000, most_idle=10)
    for token in range(100):
        machine.run([token] * 9)
    assert machine.pool.touched <= 10 + 3


def test_a_long_prompt_does_not_stall_a_stream():
    machine = Machine(capacity=40)
    machine.scheduler.waiting.append(stream := Sequence([1], 50))
    machine.advance()
    machine.run([2] * 70)
    assert len(stream.generated) == len(machine.steps) == 11
    assert max(len(step.tokens) for step in machine.steps) == 8
