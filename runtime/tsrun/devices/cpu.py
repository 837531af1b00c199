"""Runs a CPU target: maps the weights, loads the kernels and keeps a pool of threads inside them."""

import ctypes
import mmap
import os
import threading
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.devices.host_sampled import HostSampled
from tsrun.devices.quota import default_threads, memory_bytes
from tsrun.devices.weights import read_weight
from tsrun.errors import RequestError
from tsrun.schema import Bucket, Launch, TargetEntry
from tsrun.step import Step

POOL_KERNEL = "pool"
POOL_BYTES = 1 << 18
MOST_ARGUMENTS = 24  # the pool passes this many words to every kernel
WORLD_WORDS = ("MPI_Iallreduce", "MPI_Test", "FLOAT", "SUM", "COMM_WORLD")  # what a sum over ranks reads
IDLE_SHARE = 0.1  # of the memory, for pages that only the prefix cache wants
MAP_NORESERVE = 0x4000
MFD_CLOEXEC = 1
_libraries: dict[str, ctypes.CDLL] = {}


def memory_file(name: str) -> int:
    """`os.memfd_create`, which a Python built for old C libraries lacks, such as conda-forge's."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(f"cannot make a file in memory for {name}: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _load_library(artifact: Artifact, member: str) -> ctypes.CDLL:
    """Loads code from memory, once a process. The descriptor stays open, as the loader knows a library by its path."""
    code, digest = artifact.read(member), artifact.manifest["sha256"][member]
    if digest not in _libraries:
        with open(memory_file("tsrun-kernels"), "wb", closefd=False) as file:
            file.write(code)
            file.flush()
            _libraries[digest] = ctypes.CDLL(f"/proc/self/fd/{file.fileno()}")
    return _libraries[digest]


class Cores:
    """The memory and the threads that kernels run with. The compiler has an emulated form."""

    def __init__(self, artifact: Artifact, code: str) -> None:
        self._library = _load_library(artifact, code)
        self._reserved: list[mmap.mmap] = []

    def reserve(self, size: int) -> NDArray[np.uint8]:
        """Zeroed memory that costs nothing until it is written."""
        self._reserved.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE))
        return np.frombuffer(self._reserved[-1], np.uint8)

    def address(self, memory: NDArray[np.uint8]) -> int:
        """Where kernels find reserved memory, or a part of the artifact's mapping."""
        return memory.ctypes.data

    def function(self, name: str) -> int:
        return ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value or 0

    def start(self, pool: int, threads: int) -> None:
        self._pool, self._threads = ctypes.c_void_p(pool), threads
        self._workers = [threading.Thread(target=self._work, args=[n], daemon=True) for n in range(1, threads)]
        for worker in self._workers:
            worker.start()

    def _work(self, thread: int) -> None:
        """Its frame keeps the reserved memory mapped, which Python's exit would free under a spinning thread."""
        self._library.pool_work(self._pool, thread, self._threads)

    def run(self, table: int) -> None:
        self._library.pool_run(self._pool, ctypes.c_void_p(table), self._threads)

    def stop(self) -> None:
        self.run(0)
        for worker in self._workers:
            worker.join()
        self._reserved.clear()


class CpuDevice(HostSampled):
    shared_step = 128

    def __init__(
        self,
        artifact: Artifact,
        target: TargetEntry,
        threads: int | None,
        open_cores: Callable[[Artifact, str], Cores] = Cores,
    ) -> None:
        super().__init__(artifact.plan(target), artifact.manifest["model"])
        plan = self.plan
        self.threads = threads or default_threads()
        memory = memory_bytes()
        self.page_capacity = self.pages_within(memory)
        self.idle_pages = int(IDLE_SHARE * memory / plan["page_bytes"])
        self._cores = cores = open_cores(artifact, plan["kernels"][POOL_KERNEL]["code"])
        self._regions = {
            "pool": cores.reserve(POOL_BYTES),
            "world": cores.reserve(8 * len(WORLD_WORDS)),
            "step": cores.reserve(self.step_bytes),
            "arena": cores.reserve(self.arena_bytes),
            "cache": cores.reserve(self.page_capacity * plan["page_bytes"]),
        }
        mapped = np.frombuffer(artifact.mapping, np.uint8)
        for region, weight in plan["weights"].items():
            if "member" in weight:
                self._regions[region] = mapped[artifact.span(weight["member"])[0] :]
            else:
                self._regions[region] = cores.reserve(weight["bytes"] + mmap.PAGESIZE)
                read_weight(artifact, weight, 0, self._regions[region].data)
        self._addresses = {region: cores.address(memory) for region, memory in self._regions.items()}
        self._tables: dict[int, int] = {}
        self._process = os.getpid()
        cores.start(self._addresses["pool"], self.threads)

    def join(self, words: list[int]) -> None:
        self._regions["world"].view(np.int64)[: len(words)] = words

    def _write_table(self, launches: list[Launch]) -> int:
        """The address of launches as the pool reads them: function, argument count, arguments; then zeros."""
        words: list[int] = []
        for launch in launches:
            words += (self._cores.function(launch["kernel"]), len(launch["arguments"]))
            words += (self._addresses[region] + offset for region, offset in launch["arguments"])
        table = self._regions[f"table {len(self._regions)}"] = self._cores.reserve(
            8 * (len(words) + 2 + MOST_ARGUMENTS)
        )
        table.view(np.int64)[: len(words)] = words
        return self._cores.address(table)

    def _table(self, bucket: Bucket) -> int:
        if id(bucket) not in self._tables:
            self._tables[id(bucket)] = self._write_table(bucket["launches"])
        return self._tables[id(bucket)]

    def stopwatch(self, groups: list[list[Launch]]) -> Callable[[], list[float]]:
        def seconds(table: int) -> float:
            start = time.perf_counter()
            self._cores.run(table)
            return time.perf_counter() - start

        tables = list(map(self._write_table, groups))
        return lambda: list(map(seconds, tables))

    def logits(self, step: Step) -> NDArray[np.float32]:
        if os.getpid() != self._process:
            raise RequestError("the model's threads did not survive a fork. Call tsrun.load in the child process.")
        bucket = self.bucket_for(step)
        block = step.encode(bucket["tokens"], self.plan["max_sequences"])
        self._regions["step"].data[: len(block)] = block
        self._cores.run(self._table(bucket))
        stride = bucket["logits_stride"]  # a draft model's vocabulary may have less padding
        shape, strides = (len(step.outputs), min(self.vocabulary, stride)), (4 * stride, 4)
        return np.ndarray(shape, np.float32, self._regions["arena"], bucket["logits_offset"], strides)

    def _pages(self) -> NDArray[np.uint8]:
        return self._regions["cache"].reshape(-1, self.plan["page_bytes"])

    def copy_page(self, source: int, destination: int) -> None:
        self._pages()[destination] = self._pages()[source]

    def commit_pages(self, count: int) -> None:
        """The operating system commits a page when it is first written."""

    def clear_pages(self, pages: list[int]) -> None:
        self._pages()[pages] = 0

    def close(self) -> None:
        self._cores.stop()
        self._regions.clear()
        super().close()
