"""Runs a GPU target's ranks in turn on one GPU, or in the interpreter. The host makes the sums between their turns."""

from collections.abc import Callable
from itertools import groupby
from typing import Any, cast

import torch

from tscompile.ir.quantized import TORCH_DTYPES
from tscompile.ir.types import DType
from tsrun.artifact import Artifact
from tsrun.devices.driver import Call, Driver, Sum
from tsrun.devices.gpu import GpuDevice
from tsrun.ranks.device import Ranks
from tsrun.ranks.rank import Rank
from tsrun.schema import TargetEntry

EXECUTED = "The ranks took turns, and the host made their sums in place of NCCL"


class _Waiting:
    """A driver whose recorded launches wait for those of the other ranks."""

    def __init__(self, driver: Driver, turns: "_Turns") -> None:
        self._driver, self._turns = driver, turns

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def record(self, artifact: Artifact, calls: list[Call | Sum]) -> Callable[[], None]:
        stages: list[Callable[[], None] | Sum] = []
        for is_sum, run in groupby(calls, lambda call: isinstance(call, Sum)):
            group = list(run)
            stages += cast(list[Sum], group) if is_sum else [self._driver.record(artifact, group)]
        return lambda: self._turns.arrive(self._driver, stages)


class _Turns:
    """The first rank is called last, so the whole step has run before it answers."""

    def __init__(self, count: int) -> None:
        self.ranks = [Rank(number, number, count) for number in range(count)]
        self._arrived: dict[Driver, list[Callable[[], None] | Sum]] = {}

    def arrive(self, driver: Driver, stages: list[Callable[[], None] | Sum]) -> None:
        self._arrived[driver] = stages
        if len(self._arrived) < len(self.ranks):
            return
        arrived, self._arrived = self._arrived, {}
        for stage in zip(*arrived.values(), strict=True):
            if sums := {driver: part for driver, part in zip(arrived, stage, strict=True) if isinstance(part, Sum)}:
                _sum(sums)
            for launch in filter(callable, stage):
                launch()

    def tell(self, name: str, *arguments: Any) -> None:
        self.ask_all(name, *arguments)

    def ask(self, name: str, *arguments: Any) -> Any:
        return self.ranks[0].call(name, arguments)

    def ask_all(self, name: str, *arguments: Any) -> list[Any]:
        return [rank.call(name, arguments) for rank in reversed(self.ranks)][::-1]

    def close(self) -> None:
        self.tell("close")


def _sum(sums: dict[Driver, Sum]) -> None:
    dtype = TORCH_DTYPES[cast(DType, next(iter(sums.values())).dtype)]
    terms = (driver.read(call.terms, call.length * dtype.itemsize) for driver, call in sums.items())
    total = torch.stack([torch.frombuffer(data, dtype=dtype) for data in terms]).sum(0).view(torch.uint8)
    for driver, call in sums.items():
        driver.write(call.result, total.numpy().tobytes())


def in_turn(artifact: Artifact, target: TargetEntry, open_driver: Callable[[], Driver]) -> Ranks:
    turns, facts = _Turns(artifact.manifest["ranks"]), []
    for rank in turns.ranks:
        own = Artifact(artifact.path, rank.number)
        device = GpuDevice(own, target, cast(Driver, _Waiting(open_driver(), turns)))
        facts.append(rank.adopt(own, target["name"], device))
    return Ranks(artifact, turns, facts)
