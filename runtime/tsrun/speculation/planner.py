"""Decides which guesses a step verifies: those that give the most tokens for the time."""

from collections import Counter, deque
from typing import TYPE_CHECKING

from tsrun.speculation import suffixes
from tsrun.speculation.rates import CostCurve, HitRates

if TYPE_CHECKING:
    from tsrun.scheduler import Sequence

LONGEST_DRAFT = 15
MOST_STREAMS = 16  # a fuller step has no idle arithmetic to spend
LEAST_CHANCE = 0.2
LEAST_GAIN = 1.04
LONGEST_RUN = 32  # of steps with drafts, whose costs are known only against a step without
REMEMBERED_TOKENS = 1 << 14
LEAD_IN = 8  # tokens of a prompt that are remembered with its reply


class Speculator:
    def __init__(self, draft_costs: tuple[float, float]) -> None:
        """`draft_costs` are the shares of a step that any draft adds and that each token adds, until measured."""
        entry, slope = draft_costs
        self._curves = {count: CostCurve(entry, slope / count**0.3) for count in range(1, MOST_STREAMS + 1)}
        self._rates = HitRates(suffixes.PRIOR)
        self._replies = ""
        self._streams = self._run = 0
        self._plain: deque[float] = deque(maxlen=3)  # seconds of the latest steps without drafts, for these streams

    def _guess(self, sequence: "Sequence") -> tuple[list[int], list[float]]:
        """While a token is on its way from the device, this tells only what a draft would be worth after it."""
        if sequence.cursor is None:
            sequence.cursor = suffixes.Cursor(self._replies * sequence.prefix_cache, sequence.tokens, self._rates)
        sequence.cursor.follow(sequence.tokens)
        unseen, matcher = sequence.requested - len(sequence.generated), sequence.picker and sequence.picker.matcher
        most = min(LONGEST_DRAFT, sequence.max_tokens - sequence.requested - 1) + unseen
        tokens, chances = sequence.cursor.draft(matcher.forced() if matcher else [], most, LEAST_CHANCE)
        count = matcher.allows(tokens) if matcher and tokens else len(tokens)
        count = next((index for index in range(count) if tokens[index] in sequence.stop_ids), count)
        return tokens[unseen:count], chances[unseen:count]

    def propose(self, streams: list["Sequence"], room: int) -> dict["Sequence", list[int]]:
        """Drafts of at most `room` tokens in all, for a step that gives each of `streams` a token."""
        curve = self._curves.get(len(streams))
        if not curve or self._run >= LONGEST_RUN:
            return {}
        guesses = {sequence: self._guess(sequence) for sequence in streams if sequence.speculate and sequence.generated}
        offers = [(chance, sequence) for sequence, (_, chances) in guesses.items() for chance in chances]
        offers.sort(key=lambda offer: -offer[0])
        tokens, best, taken = float(len(streams)), LEAST_GAIN * len(streams), 0
        for count, (chance, _) in enumerate(offers[:room], 1):
            tokens += chance
            if (rate := tokens / curve(count)) > best:
                best, taken = rate, count
        lengths = Counter(sequence for _, sequence in offers[:taken])
        return {sequence: guesses[sequence][0][:length] for sequence, length in lengths.items()}

    def observe(self, streams: int, drafted: int, seconds: float) -> None:
        """Takes the time of every step. `streams` is 0 for one that read a prompt."""
        if streams != self._streams:
            self._streams = streams
            self._plain.clear()
        self._run = self._run + 1 if drafted else 0
        if curve := self._curves.get(streams):
            curve.relapse()
            if not drafted:
                self._plain.append(seconds)
            elif self._plain:
                curve.observe(drafted, seconds / sorted(self._plain)[(len(self._plain) - 1) // 2])

    def remember(self, sequence: "Sequence") -> None:
        """Later requests may copy a reply, if both share the prefix cache."""
        if sequence.speculate and sequence.prefix_cache and sequence.generated:
            reply = suffixes.spell(sequence.prompt[-LEAD_IN:] + sequence.generated)
            self._replies = (self._replies + reply + suffixes.END)[-REMEMBERED_TOKENS:]
        sequence.cursor = None
