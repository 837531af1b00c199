"""Decides which guesses a step verifies: those that give the most tokens for the time."""

from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tsrun.speculation import suffixes
from tsrun.speculation.drafter import Drafter
from tsrun.speculation.rates import KNOTS, CostCurve, HitRates
from tsrun.step import Step

if TYPE_CHECKING:
    from tsrun.scheduler import Batch, Sequence

LONGEST_DRAFT = 15
MOST_STREAMS = 16  # a fuller step has no idle arithmetic to spend
LEAST_CHANCE = 0.2
LEAST_GAIN, GAIN_PER_STREAM = 1.04, 0.04  # a draft slows the other streams too, so in company it must promise more
MOST_DELAY = 1.5  # of a step, for a stream that has no draft in it
LONGEST_RUN = 32  # of steps with drafts, whose costs are known only against a step without
REMEMBERED_TOKENS = 1 << 14
PAUSE_SECONDS = 1e-4  # for which a GPU idles before a step that was not queued ahead
LEAD_IN = 8  # tokens of a prompt that are remembered with its reply

Drafting = list[tuple[Step, Callable[[], list[int]]]]  # a draft model's steps, each with what collects its tokens


class Proposal(NamedTuple):
    drafts: dict["Sequence", list[int]]
    runs_drafter: bool = False  # the draft model promises most: it makes these drafts, or else catches up


def _choose(
    guesses: dict["Sequence", tuple[list[int], list[float]]], curve: CostCurve, streams: int, room: int
) -> tuple[float, dict["Sequence", list[int]]]:
    """The likeliest guesses, as many as give the most tokens for the time, and that rate."""
    offers = [(chance, sequence) for sequence, (_, chances) in guesses.items() for chance in chances]
    offers.sort(key=lambda offer: -offer[0])
    tokens, best, taken = float(streams), (LEAST_GAIN + GAIN_PER_STREAM * (streams - 1)) * streams, 0
    served = set()
    for count, (chance, sequence) in enumerate(offers[:room], 1):
        served.add(sequence)
        tokens, cost = tokens + chance, curve(count)
        if (rate := tokens / cost) > best and (cost <= MOST_DELAY or len(served) == streams):
            best, taken = rate, count
    lengths = Counter(sequence for _, sequence in offers[:taken])
    return best, {sequence: guesses[sequence][0][:length] for sequence, length in lengths.items()}


class Speculator:
    def __init__(self, draft_costs: tuple[float, float], drafter: Drafter | None = None) -> None:
        """`draft_costs` are the shares of a step that any draft adds and that each token adds, until measured."""
        entry, slope = draft_costs
        self._drafter, model_cost = drafter, drafter.cost if drafter else 0
        self._curves = {
            (count, by_model): CostCurve(entry, slope / (1 + slope * (count - 1)) + by_model * model_cost / count)
            for count in range(1, MOST_STREAMS + 1)
            for by_model in (False, True)
        }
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

    def propose(self, streams: list["Sequence"], room: int) -> Proposal:
        """Drafts of at most `room` tokens in all, for a step that gives each of `streams` a token."""
        count = len(streams)
        if not 0 < count <= MOST_STREAMS:
            return Proposal({})
        room = min(room, KNOTS[-1] - 1) * (self._run < LONGEST_RUN)
        copied = {sequence: self._guess(sequence) for sequence in streams if sequence.speculate and sequence.generated}
        rate, drafts = _choose(copied, self._curves[count, False], count, room)
        if self._drafter:
            model_rate, guessed = _choose(self._drafter.guesses(streams), self._curves[count, True], count, room)
            if model_rate > rate:
                return Proposal(guessed if self._drafter.ready(streams) else drafts, runs_drafter=True)
        return Proposal(drafts)

    def awaits_grammar(self, streams: list["Sequence"]) -> bool:
        """Whether to wait for the tokens in flight, as a grammar may force more that would save a step.

        The longer a grammar has forced nothing, the less likely it is to do so next.
        """
        if len(streams) > MOST_STREAMS:
            return False
        chance = sum(1 / (4 + m.unforced) for s in streams if s.speculate and s.picker and (m := s.picker.matcher))
        return chance * min(self._plain, default=1.0) > PAUSE_SECONDS * len(streams)

    def start(self, batch: "Batch", submit: Callable[[Step], Callable[[], list[int]]]) -> Drafting:
        """Queues the draft model's steps, each of which leaves its guesses on the device for the next."""
        if not (self._drafter and batch.runs_drafter and batch.streams):
            return []
        return [(step, submit(step)) for step in self._drafter.steps(list(batch.sampled))]

    def resolve(self, batch: "Batch", drafting: Drafting) -> None:
        """Waits for the draft model, and puts its guesses in the place of their seats."""
        if not (self._drafter and drafting and drafting[0][0].outputs):
            return
        guesses = {
            ~o.seat: token for step, collect in drafting for o, token in zip(step.outputs, collect(), strict=True)
        }
        for sequence in batch.sampled:
            if sequence.draft and not sequence.finish_reason:
                sequence.draft = self._drafter.place(sequence).guesses = [guesses[seat] for seat in sequence.draft]

    def observe(self, streams: int, drafted: int, seconds: float, by_model: bool = False) -> None:
        """Takes the time of every step. `streams` is 0 for one that did other work too."""
        if streams != self._streams:
            self._streams = streams
            self._plain.clear()
        self._run = self._run + 1 if drafted else 0
        if not 0 < streams <= MOST_STREAMS:
            return
        self._curves[streams, False].relapse()
        if self._drafter and not by_model:
            self._curves[streams, True].relapse()
            self._drafter.relapse()
        if not drafted:
            self._plain.append(seconds)
        elif self._plain:
            self._curves[streams, by_model].observe(drafted, seconds / sorted(self._plain)[(len(self._plain) - 1) // 2])

    def restart(self, sequence: "Sequence") -> None:
        """For a sequence whose pages are no longer those that the draft model filled."""
        if self._drafter:
            self._drafter.forget(sequence)

    def remember(self, sequence: "Sequence") -> None:
        """Later requests may copy a reply, if both share the prefix cache."""
        if sequence.speculate and sequence.prefix_cache and sequence.generated:
            reply = suffixes.spell(sequence.prompt[-LEAD_IN:] + sequence.generated)
            self._replies = (self._replies + reply + suffixes.END)[-REMEMBERED_TOKENS:]
        sequence.cursor = None
        self.restart(sequence)
