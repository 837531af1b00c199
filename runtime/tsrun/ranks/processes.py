"""Ranks that `tsrun` starts on this machine. The caller's process is none of them, so it outlives their failure."""

import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from tsrun.errors import Error, HardwareError, RequestError

NO_MPI = "ranks on CPUs, and ranks under mpirun, need MPI. Run `pip install 'tscompile[mpi]'`."
EXIT_SECONDS = 2  # for a rank to end by itself once its link is closed
WATCH_SECONDS = 10  # between looks for a rank that a signal has suspended
# Defaults for the ranks: here, unpinned, and as many as were built.
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "HYDRA_LAUNCHER": "fork",
    **{f"{owner}_MCA_hwloc_{part}_binding_policy": "none" for owner, part in (("OMPI", "base"), ("PRTE", "default"))},
    **{"OMPI_MCA_rmaps_base_oversubscribe": "1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"},
}


def await_hangup(links: list[Connection], seconds: float | None = None) -> int | None:
    """The place of the first link whose other end closes, or None if none does in that time."""
    poll, descriptors = select.poll(), [link.fileno() for link in links]
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLRDHUP)
    return next((descriptors.index(closed) for closed, _ in poll.poll(seconds and 1000 * seconds)), None)


def _suspended(pids: list[int]) -> dict[int, bytes]:
    """The place of each process that a signal has stopped, with its status, which changes if it runs again."""
    found = {}
    for place, pid in enumerate(pids):
        with suppress(OSError):
            if (status := Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2]).startswith(b"T"):
                found[place] = status
    return found


def _commands(address: str, ranks: int, by_mpi: bool) -> list[list[str]]:
    worker = [sys.executable, "-P", "-m", "tsrun.ranks", address, str(ranks)]
    if not by_mpi:
        return [[*worker, str(rank)] for rank in range(ranks)]
    launcher = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if not (launcher and find_spec("mpi4py")):
        raise HardwareError(NO_MPI)
    return [[launcher, "-n", str(ranks), *worker]]


class Processes:
    """Each rank has a socket to this process. When any of them closes, at either end, every rank exits."""

    def __init__(self, ranks: int, by_mpi: bool) -> None:
        self._owner, self._serial = os.getpid(), 0
        self._links: list[Connection] = []
        self._pids: list[int] = []  # of the ranks, which may be the children of mpiexec
        self._children: list[subprocess.Popen[bytes]] = []
        self._failure: str | None = None
        self._ending = threading.Lock()
        try:
            self._start(ranks, by_mpi)
        except BaseException:
            self._end("the ranks did not start")
            raise
        self._watcher = threading.Thread(target=self._watch, name="tsrun-ranks", daemon=True)
        self._watcher.start()

    def _start(self, ranks: int, by_mpi: bool) -> None:
        with tempfile.TemporaryDirectory(prefix="tsrun-") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/ranks")  # only this user can enter the folder
            listener.listen(ranks)
            for command in _commands(address, ranks, by_mpi):  # in a session of their own, away from Ctrl-C
                quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL if by_mpi else 2}
                environment = ENVIRONMENT | dict(os.environ)
                self._children.append(subprocess.Popen(command, env=environment, start_new_session=True, **quiet))
            while len(self._links) < ranks:
                if wait([listener], 0.05):
                    self._links.append(Connection(listener.accept()[0].detach()))
                elif any(child.poll() is not None for child in self._children):
                    raise HardwareError("a rank ended as it started. Its own message, above, gives the cause.")
        with self._talking():
            greetings = {link: link.recv() for link in self._links}
        self._links.sort(key=greetings.__getitem__)
        self._pids = [pid for _, pid in sorted(greetings.values())]

    def _watch(self) -> None:
        """No limit is set on a step's time, as a healthy one can take any."""
        suspended: dict[int, bytes] = {}
        while (gone := await_hangup(self._links, WATCH_SECONDS)) is None:
            before, suspended = suspended, _suspended(self._pids)
            if stuck := [rank for rank, status in suspended.items() if status == before.get(rank)]:
                self._end(f"rank {stuck[0]} stayed suspended by a signal")
        self._end(f"rank {gone} has stopped")

    def _end(self, cause: str, patience: float = 0) -> None:
        with self._ending:
            self._failure = self._failure or cause
            pids, self._pids = self._pids, []
            for rank in _suspended(pids):  # it would never see its link close
                with suppress(ProcessLookupError):
                    os.kill(pids[rank], signal.SIGKILL)
            for link in self._links:
                with suppress(OSError), socket.fromfd(link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as twin:
                    twin.shutdown(socket.SHUT_RDWR)
            for child in self._children:
                for stop, seconds in ((child.terminate, patience), (child.kill, EXIT_SECONDS)):
                    try:
                        child.wait(seconds)
                    except subprocess.TimeoutExpired:
                        stop()
                child.wait()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Half a message, or one that only some ranks have, cannot be mended."""
        if os.getpid() != self._owner:
            raise RequestError("the model's ranks do not follow a fork. Call tsrun.load in the child process.")
        try:
            yield
        except (OSError, EOFError):
            self._end(f"rank {await_hangup(self._links)} has stopped")
            raise HardwareError(f"{self._failure}, so the model must be loaded again") from None
        except BaseException:
            self._end("the ranks were interrupted")
            raise

    def _send(self, links: list[Connection], name: str, arguments: tuple[Any, ...], serial: int) -> None:
        message = pickle.dumps((name, arguments, serial), pickle.HIGHEST_PROTOCOL)
        with self._talking():
            for link in links:
                link.send_bytes(message)

    def _ask(self, links: list[Connection], name: str, arguments: tuple[Any, ...]) -> list[Any]:
        """Stops at the first error, since the other ranks may be waiting for that one."""
        self._serial += 1
        self._send(links, name, arguments, self._serial)
        answers: dict[object, Any] = {}
        while waiting := [link for link in links if link not in answers]:
            ready = wait(waiting)[0]
            with self._talking():
                serial, answer = waiting[waiting.index(ready)].recv()  # type: ignore[arg-type]
            if serial == self._serial:  # or else its caller was interrupted
                if isinstance(answer, Error):
                    return [answer]
                answers[ready] = answer
        return [answers[link] for link in links]

    def tell(self, name: str, *arguments: Any) -> None:
        self._send(self._links, name, arguments, 0)

    def ask(self, name: str, *arguments: Any) -> Any:
        return self._ask(self._links[:1], name, arguments)[0]

    def ask_all(self, name: str, *arguments: Any) -> list[Any]:
        return self._ask(self._links, name, arguments)

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._end("the ranks were closed", EXIT_SECONDS)
