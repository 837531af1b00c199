"""Several ranks as one device. Each has the same pages, tokens and logits, so only the first needs to answer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.devices import select_targets
from tsrun.devices.base import Device
from tsrun.devices.gpu import TICKETS
from tsrun.errors import ArtifactError, Error, RequestError
from tsrun.ranks.rank import Facts, build_of
from tsrun.sampling import Logprob
from tsrun.step import Guide, Step


class Team(Protocol):
    """Calls methods of `Rank`, in order. An answer may be an error."""

    def tell(self, name: str, *arguments: Any) -> None:
        """On every rank, without waiting."""

    def ask(self, name: str, *arguments: Any) -> Any:
        """On the first rank."""

    def ask_all(self, name: str, *arguments: Any) -> list[Any]: ...

    def close(self) -> None: ...


def _checked(answers: list[Any]) -> list[Any]:
    for answer in answers:
        if isinstance(answer, Error):
            raise answer
    return answers


class Ranks(Device):
    _traits: tuple[str, ...] = ()

    def __init__(self, artifact: Artifact, team: Team, facts: list[Facts]) -> None:
        if strangers := [str(rank) for rank, found in enumerate(facts) if found.build != build_of(artifact)]:
            raise ArtifactError(f"{artifact.path} is another build for rank {strangers[0]}. Give every rank one file.")
        if len(names := {found.target for found in facts}) > 1:
            raise RequestError(
                f"the ranks chose different targets: {', '.join(sorted(names))}. Name one with --device."
            )
        self.target = select_targets(artifact, facts[0].target)[0]
        super().__init__(artifact.plan(self.target), artifact.manifest["model"])
        vars(self).update(facts[0].traits)
        self._team, self._ticket, self._committed, self._traits = team, 0, 0, tuple(facts[0].traits)

    def __setattr__(self, name: str, value: object) -> None:
        """What a caller sets on this device, such as the size of its cache, holds for every rank's."""
        super().__setattr__(name, value)
        if name in self._traits:
            self._team.tell("set", name, value)

    @staticmethod
    def open(artifact: Artifact, team: Team, *options: Any) -> "Ranks":
        """The options are those of `Rank.open`."""
        try:
            facts = _checked(team.ask_all("open", str(artifact.path.absolute()), *options))
            ranks = Ranks(artifact, team, facts)
            invitation = _checked(team.ask_all("invite"))[0]
            ranks.page_capacity = min(_checked(team.ask_all("join", invitation, len(facts))))
            ranks.idle_pages = min(ranks.page_capacity, *(found.traits["idle_pages"] for found in facts))
        except BaseException:
            team.close()
            raise
        return ranks

    def _ask(self, name: str, *arguments: Any) -> Any:
        return _checked([self._team.ask(name, *arguments)])[0]

    def prepare(self) -> None:
        _checked(self._team.ask_all("prepare"))

    def _start(self, name: str, work: Step | list[Guide]) -> Callable[[], Any]:
        self._ticket = (self._ticket + 1) % TICKETS
        self._team.tell("start", name, work, self._ticket)
        return partial(self._ask, "collect", self._ticket)

    def submit(self, step: Step) -> Callable[[], list[int]]:
        return self._start("submit", step)

    def forward(self, step: Step) -> None:
        self._team.tell("forward", step)

    def sample(self, guides: list[Guide]) -> Callable[[], list[Logprob]]:
        return self._start("sample", guides)

    def logits(self, step: Step) -> NDArray[np.float32]:
        self._team.tell("run", step)
        return np.asarray(self._ask("last_logits"))

    def output_logits(self, index: int) -> NDArray[np.float32]:
        return np.asarray(self._ask("output_logits", index))

    def reset_seen(self, seat: int, prompt: list[int], generated: Sequence[int] = ()) -> None:
        self._team.tell("reset_seen", seat, prompt, generated)

    def copy_page(self, source: int, destination: int) -> None:
        self._team.tell("copy_page", source, destination)

    def commit_pages(self, count: int) -> None:
        if count > self._committed:
            self._team.tell("commit_pages", count)
            self._committed = count

    def clear_pages(self, pages: list[int]) -> None:
        self._team.tell("clear_pages", pages)

    def close(self) -> None:
        self._team.close()
