"""MPI through mpi4py: the handles that a CPU's step sums with, and ranks that `mpirun` started."""

import atexit
import ctypes
import os
import signal
import sys
import time
from functools import cache
from typing import Any

from tsrun.devices.cpu import WORLD_WORDS
from tsrun.errors import HardwareError, RequestError
from tsrun.ranks.processes import NO_MPI
from tsrun.ranks.rank import Rank

EAGER_SECONDS, NAP_SECONDS = 0.02, 0.001  # MPI itself would wait for a message at full speed


@cache
def _library() -> Any:
    """A process that exits without `finish` has failed, and its launcher ends the others."""
    try:
        import mpi4py

        mpi4py.rc(thread_level="serialized", errors="fatal", finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise HardwareError(NO_MPI) from None
    return MPI


def start() -> Any:
    return _library().COMM_WORLD


def finish() -> None:
    _library().Finalize()


def world_words() -> list[Any]:
    """The functions are those of whichever MPI mpi4py loaded."""
    mpi, linked = _library(), ctypes.CDLL(_library().__file__)
    return [
        ctypes.cast(linked[name], ctypes.c_void_p).value if name.startswith("MPI_") else getattr(mpi, name).handle
        for name in WORLD_WORDS
    ]


class World:
    """The first rank also runs the engine, and sends the others what to do."""

    def __init__(self) -> None:
        self._all = start().Dup()
        machine = self._all.Split_type(_library().COMM_TYPE_SHARED)
        self.rank, self._claimed = Rank(self._all.Get_rank(), machine.Get_rank(), machine.Get_size()), False

    def _receive(self, source: int) -> Any:
        since = time.monotonic()
        while not self._all.iprobe(source):
            os.sched_yield() if time.monotonic() - since < EAGER_SECONDS else time.sleep(NAP_SECONDS)
        return self._all.recv(source=source)

    def _send(self, message: object) -> None:
        for rank in range(1, self._all.Get_size()):
            self._all.send(message, rank)

    def follow(self) -> None:
        while message := self._receive(0):
            name, arguments, asked = message
            if asked:
                self._all.send(self.rank.answer(name, arguments), 0)
            else:
                self.rank.call(name, arguments)
        finish()

    def dismiss(self) -> None:
        self._send(None)
        finish()

    def claim(self) -> "World":
        if self._claimed:
            raise RequestError("under mpirun, the ranks run one model at a time. Close the other first.")
        self._claimed = True
        return self

    def tell(self, name: str, *arguments: Any) -> None:
        self._send((name, arguments, False))
        try:
            self.rank.call(name, arguments)
        except BaseException as error:  # the others would wait for this rank for ever
            print(f"error: rank 0: {error!r}", file=sys.stderr, flush=True)
            self._all.Abort(1)

    def ask(self, name: str, *arguments: Any) -> Any:
        return self.rank.answer(name, arguments)

    def ask_all(self, name: str, *arguments: Any) -> list[Any]:
        self._send((name, arguments, True))
        return [self.ask(name, *arguments), *map(self._receive, range(1, self._all.Get_size()))]

    def close(self) -> None:
        self.tell("close")
        self._claimed = False


@cache
def _joined() -> World:
    joined = World()
    if joined.rank.number:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the first may still have requests to finish
        joined.follow()
        sys.exit()
    atexit.register(joined.dismiss)
    return joined


def world(ranks: int) -> World:
    """Returns only in the first rank."""
    joined = _joined()
    if (size := start().Get_size()) != ranks:
        raise RequestError(
            f"the artifact was built for {ranks} ranks, and MPI has {size}. Give `-n {ranks}` to the mpirun of the MPI "
            "that mpi4py loads."
        )
    return joined
