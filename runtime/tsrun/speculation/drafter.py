"""Drafts with the artifact's draft model, whose keys and values have a part of each of the model's pages.

It reads a sequence only once its guesses promise a gain, so a draft that does not pay is not run.
A head reads the model's hidden state at one position together with the token at the next.
"""

from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import mul
from typing import TYPE_CHECKING

from tsrun.sampling import Sampling
from tsrun.schema import Plan
from tsrun.speculation.rates import HitRates
from tsrun.step import Output, Step

if TYPE_CHECKING:
    from tsrun.scheduler import Sequence

LONGEST_DRAFT = 7
MOST_BEHIND = 32  # tokens that the step of a first guess may also read
PRIOR = (0.7, 0.7, 0.7)  # for the first guess of a draft, the second, and the rest
GREEDY = Sampling()


@dataclass
class Place:
    rates: HitRates
    read: int = 0  # positions that the draft model has keys and values for
    guesses: list[int] = field(default_factory=list)  # the last that it made, if they are not yet scored
    shared: int = 0  # pages that the prefix cache had when it last read
    private: list[int] = field(default_factory=list)  # the pages after those

    def holds(self, pages: list[int]) -> bool:
        """A page that fills up is exchanged for its twin if the prefix cache has one, perhaps one not yet read."""
        return pages[self.shared : self.shared + len(self.private)] == self.private

    def score(self, tokens: list[int]) -> None:
        """`tokens` are those that came in the place of the guesses."""
        for depth, (guess, token) in enumerate(zip(self.guesses, tokens, strict=False)):
            self.rates.observe(min(depth, len(PRIOR) - 1), guess == token)
            if guess != token:
                break
        self.guesses = []


class Drafter:
    def __init__(self, plan: Plan) -> None:
        self._entry, self._page_tokens = plan["draft"], plan["page_tokens"]
        self._shift, self._largest = int(self._entry["reads_hidden"]), self._entry["buckets"][-1]["tokens"]
        self._first_seat = plan["max_sequences"] + 1
        self.cost = self._entry["cost"]
        self.rates = HitRates(PRIOR)
        self._places: dict[Sequence, Place] = {}

    def forget(self, sequence: "Sequence") -> None:
        self._places.pop(sequence, None)

    def place(self, sequence: "Sequence") -> Place:
        if not ((place := self._places.get(sequence)) and place.holds(sequence.lease.pages)):
            pages = sum(1 for _ in takewhile(lambda node: node.drafted, sequence.lease.nodes))
            read = min(pages * self._page_tokens, len(sequence.tokens) - 1) - self._shift
            self._places[sequence] = Place(HitRates(self.rates), max(read, 0))
        return self._places[sequence]

    def _behind(self, sequence: "Sequence") -> int:
        """The tokens that it has yet to read, or 0 for a sequence that it does not serve."""
        if not (sequence.speculate and sequence.generated) or (
            len(sequence.tokens) + LONGEST_DRAFT > self._entry["max_context"]
        ):
            return 0
        return len(sequence.tokens) - self._shift - self.place(sequence).read

    def _most_behind(self, streams: int) -> int:
        return min(MOST_BEHIND, self._largest // streams)

    def ready(self, streams: list["Sequence"]) -> bool:
        """Not while any stream is well behind, since only a step with no guesses catches up."""
        return max(map(self._behind, streams)) <= self._most_behind(len(streams))

    def guesses(self, streams: list["Sequence"]) -> dict["Sequence", tuple[list[int], list[float]]]:
        """For each stream that it serves, the seats in which its guesses would be, and their chances."""
        found = {}
        for index, sequence in enumerate(streams):
            if (place := self._places.get(sequence)) and place.guesses:
                place.score(sequence.tokens[place.read + self._shift :])
            if self._behind(sequence):
                depths, rates = (
                    range(min(LONGEST_DRAFT, sequence.max_tokens - sequence.requested - 1)),
                    self._places[sequence].rates,
                )
                chances = accumulate((rates[min(depth, len(PRIOR) - 1)] for depth in depths), mul)
                found[sequence] = [~(self._first_seat + index * LONGEST_DRAFT + d) for d in depths], list(chances)
        return found

    def relapse(self) -> None:
        """Guesses are scored only when they are made, so bad scores must fade for any more to be made."""
        for rates in (self.rates, *(place.rates for place in self._places.values())):
            rates.fade()

    def _read(self, step: Step, sequence: "Sequence", count: int) -> None:
        place, last = self._places[sequence], self._entry["vocabulary"] - 1
        tokens = sequence.tokens[place.read + self._shift :][:count]
        step.add([min(token, last) for token in tokens], place.read, sequence.lease.pages)  # its padding may be shorter
        place.read += count
        place.shared, place.private = len(sequence.lease.nodes), sequence.lease.private
        for node in sequence.lease.nodes[: place.read // self._page_tokens]:
            node.drafted = True

    def steps(self, streams: list["Sequence"]) -> list[Step]:
        """What must run before a step of these streams: a step for each guess, or one that only catches up."""
        guessing = [sequence for sequence in streams if sequence.draft and sequence.draft[0] < 0]
        if not guessing:
            step = Step(self._page_tokens, drafts=True)
            for sequence in streams:
                behind, room = self._behind(sequence), self._largest - len(step.tokens)
                if room and behind > self._most_behind(len(streams)):
                    self._read(step, sequence, min(behind, room))
            return [step] if len(step.tokens) > 1 else []
        steps = []
        for depth in range(max(len(sequence.draft) for sequence in guessing)):
            deep = [sequence for sequence in guessing if len(sequence.draft) > depth]
            steps.append(step := Step(self._page_tokens, drafts=True, pages=[0] * len(deep)))
            for index, sequence in enumerate(deep):
                pages, end = sequence.lease.pages, len(sequence.tokens) - self._shift + depth
                if depth:
                    step.add([sequence.draft[depth - 1]], end - 1, pages)
                else:
                    self._read(step, sequence, self._behind(sequence))
                step.outputs.append(Output(len(step.tokens) - 1, ~sequence.draft[depth], GREEDY, 0))
                step.pages[index] = pages[end // self._page_tokens] * self._page_tokens + end % self._page_tokens
        return steps
