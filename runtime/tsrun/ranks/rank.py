"""One rank: its device, and what the engine's process can ask of it."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.devices import open_device
from tsrun.devices.base import Device
from tsrun.devices.cpu import CpuDevice
from tsrun.devices.gpu import GpuDevice
from tsrun.devices.quota import default_threads, memory_bytes
from tsrun.errors import Error
from tsrun.step import Guide, Step


class Facts(NamedTuple):
    target: str
    build: str
    traits: dict[str, Any]  # the attributes that `Device` declares


def build_of(artifact: Artifact) -> str:
    return hashlib.sha256(repr(artifact.manifest).encode()).hexdigest()


class Rank:
    """`place` is its number among the `neighbours` that share its machine."""

    device: Device

    def __init__(self, number: int, place: int, neighbours: int) -> None:
        self.number, self._place, self._neighbours = number, place, neighbours
        self._artifact: Artifact | None = None
        self._started: dict[int, Callable[[], Any]] = {}

    def call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """A method of this class, or else of the device."""
        return getattr(self if hasattr(self, name) else self.device, name)(*arguments)

    def answer(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """The result, or the error for the caller to raise."""
        try:
            return self.call(name, arguments)
        except Error as error:
            return type(error)(f"rank {self.number}: {error}")

    def open(self, path: str, kind: str, first_gpu: int, threads: int | None, host_cache: int | None) -> Facts:
        artifact, threads = Artifact(path, self.number), threads or max(1, default_threads() // self._neighbours)
        target, device = open_device(artifact, f"{kind}:{first_gpu + self._place}", threads, host_cache)
        if isinstance(device, CpuDevice):
            device.page_capacity = device.pages_within(memory_bytes() // self._neighbours)
            device.idle_pages //= self._neighbours
        return self.adopt(artifact, target["name"], device)

    def adopt(self, artifact: Artifact, target: str, device: Device) -> Facts:
        self._artifact, self.device = artifact, device
        declared = (name for name in (*Device.__annotations__, *vars(Device)) if not name.startswith("_"))
        traits = {name: value for name in declared if not callable(value := getattr(device, name))}
        return Facts(target, build_of(artifact), traits)

    def invite(self) -> bytes:
        """What the first rank gives the others so that they can join it."""
        if not isinstance(self.device, GpuDevice):
            return b""
        from tsrun.ranks.nccl import invitation

        return invitation(self.device, self.number)

    def join(self, invitation: bytes, ranks: int) -> int:
        """Gives the pages that there is then room for."""
        if isinstance(self.device, GpuDevice):
            from tsrun.ranks.nccl import join

            join(self.device, invitation, self.number, ranks)
        else:
            from tsrun.ranks.mpi import world_words

            cast(CpuDevice, self.device).join(world_words())
        return self.device.page_capacity

    def set(self, trait: str, value: object) -> None:
        setattr(self.device, trait, value)

    def start(self, name: str, work: Step | list[Guide], ticket: int) -> None:
        self._started[ticket] = getattr(self.device, name)(work)

    def collect(self, ticket: int) -> Any:
        return self._started.pop(ticket)()

    def run(self, step: Step) -> None:
        self._logits = self.device.logits(step)

    def last_logits(self) -> NDArray[np.float32]:
        return self._logits

    def close(self) -> None:
        if artifact := self._artifact:
            self._artifact = None
            with artifact:
                self.device.close()
