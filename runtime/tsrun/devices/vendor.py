"""What CUDA and HIP share. HIP copies CUDA's driver API, so both are called by CUDA's names, less the prefix."""

import ctypes
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from ctypes import byref, c_float, c_int, c_uint64
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar

from tsrun.artifact import Artifact
from tsrun.devices.driver import Call, Sum, Transfer
from tsrun.errors import HardwareError
from tsrun.schema import Requirements

STREAM_NON_BLOCKING = 1
CAPTURE_MODE_RELAXED = 2
EVENT_DISABLE_TIMING = 2
EVENT_RECORD_EXTERNAL = 1
NO_GPU = (34, 100, 101)  # what Init gives for the toolkit's stub library, for no device, and in HIP for no driver

STAGING_BYTES = 4 << 20
UPLOAD_THREADS = 8


class Api(ABC):
    """A vendor's library, through ctypes."""

    prefix: str
    renamed: ClassVar[dict[str, str]]  # functions whose name is not the prefix and CUDA's
    missing: str  # what to say where there is no library

    def __init__(self, *files: str) -> None:
        self._files = files

    @cached_property
    def library(self) -> ctypes.CDLL:
        for file in self._files:
            with suppress(OSError):
                return ctypes.CDLL(file)
        raise HardwareError(self.missing)

    def function(self, name: str) -> Any:
        symbol = self.renamed.get(name) or self.prefix + name
        try:
            return getattr(self.library, symbol)
        except AttributeError:
            raise HardwareError(f"needs a newer driver: this one has no {symbol}") from None

    def __call__(self, name: str, *arguments: Any) -> None:
        function = self.function(name)
        if status := function(*arguments):
            raise HardwareError(f"failed in the driver's {function.__name__}: {self.explain(status)} (error {status})")

    def get(self, name: str, *arguments: Any, kind: Any = c_uint64) -> Any:
        """Calls a function whose first parameter receives the result."""
        result = kind()
        self(name, byref(result), *arguments)
        return result

    def number(self, name: str, *arguments: Any) -> int:
        return int(self.get(name, *arguments, kind=c_int).value)

    @abstractmethod
    def explain(self, status: int) -> str: ...


class VendorDriver(ABC):
    api: ClassVar[Api]
    host_flags: ClassVar[int]  # of host memory that kernels write
    multiprocessor_attribute: ClassVar[int]

    def __init__(self, ordinal: int, requires: Requirements) -> None:
        self._cleanup = ExitStack()
        self._functions: dict[str, c_uint64] = {}
        self._images: list[bytes] = []  # HIP may read a module's code again after loading it
        self._events: dict[int, c_uint64] = {}
        self._committed: dict[int, int] = {}
        self._threads = ThreadPoolExecutor(UPLOAD_THREADS)
        self._started = self._threads.submit(self._start, ordinal, requires)

    @classmethod
    def present(cls) -> bool:
        """Whether this machine has such a GPU, in working order or not."""
        with suppress(HardwareError):
            return cls.api.function("Init")(0) not in NO_GPU
        return False

    @classmethod
    def multiprocessors(cls, ordinal: int) -> int:
        cls.api("Init", 0)
        return cls.api.number("DeviceGetAttribute", cls.multiprocessor_attribute, cls.api.number("DeviceGet", ordinal))

    @abstractmethod
    def _open(self, ordinal: int, requires: Requirements) -> None:
        """Raises if the GPU or its driver falls short."""

    @abstractmethod
    def _make_current(self) -> None: ...

    @abstractmethod
    def _launcher(self, launch: Call, function: c_uint64, first: bool) -> Callable[[], None]:
        """The result queues the kernel."""

    @abstractmethod
    def reserve(self, size: int) -> int: ...

    @abstractmethod
    def commit(self, address: int, size: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    def _start(self, ordinal: int, requires: Requirements) -> None:
        self._open(ordinal, requires)
        self._make_current()
        self.stream = self._new_stream()

    def _own(self, name: str, *arguments: Any, release: str) -> c_uint64:
        handle: c_uint64 = self.api.get(name, *arguments)
        self._cleanup.callback(self.api.function(release), handle)
        return handle

    def _new_stream(self) -> c_uint64:
        return self._own("StreamCreate", STREAM_NON_BLOCKING, release="StreamDestroy")

    def _enter(self) -> None:
        """Any thread may call, and each has its own current GPU."""
        self._started.result()
        self._make_current()

    def free_memory(self) -> int:
        self._enter()
        return int(self.api.get("MemGetInfo", byref(c_uint64())).value)

    def allocate(self, size: int) -> int:
        self._enter()
        return self._own("MemAlloc", c_uint64(size), release="MemFree").value

    def allocate_shared(self, size: int) -> int:
        self._enter()
        return self._own("MemHostAlloc", c_uint64(size), self.host_flags, release="MemFreeHost").value

    def start_transfers(self, transfers: list[Transfer]) -> Callable[[], None]:
        pieces = [(transfer, start) for transfer in transfers for start in range(0, transfer.size, STAGING_BYTES)]
        threads = min(UPLOAD_THREADS, len(os.sched_getaffinity(0)), 1 + len(pieces) // 64)
        queue = iter(pieces)
        uploads = [self._threads.submit(self._upload, queue) for _ in range(threads)]

        def wait() -> None:
            for upload in uploads:
                upload.result()

        return wait

    def _upload(self, pieces: Iterator[tuple[Transfer, int]]) -> None:
        """Reads into one pinned buffer while the other is on its way to the device."""
        self._enter()
        staging = self.allocate_shared(2 * STAGING_BYTES)
        streams = [self._new_stream() for _ in range(2)]
        for turn, (transfer, start) in enumerate(pieces):
            stream, source = streams[turn % 2], staging + turn % 2 * STAGING_BYTES
            size = min(STAGING_BYTES, transfer.size - start)
            self.api("StreamSynchronize", stream)
            transfer.read(start, memoryview((ctypes.c_ubyte * size).from_address(source)).cast("B"))
            self.api("MemcpyHtoDAsync", c_uint64(transfer.address + start), c_uint64(source), c_uint64(size), stream)
        for stream in streams:
            self.api("StreamSynchronize", stream)

    def write(self, address: int, data: bytes) -> None:
        self._enter()  # the driver copies pageable memory before it returns
        self.api("MemcpyHtoDAsync", c_uint64(address), data, c_uint64(len(data)), self.stream)

    def read(self, address: int, size: int) -> bytearray:
        self._enter()
        data = bytearray(size)
        buffer = (ctypes.c_char * size).from_buffer(data)
        self.api("MemcpyDtoHAsync", buffer, c_uint64(address), c_uint64(size), self.stream)
        self.api("StreamSynchronize", self.stream)
        return data

    def zero(self, address: int, size: int) -> None:
        self._enter()
        self.api("MemsetD8Async", c_uint64(address), 0, c_uint64(size), self.stream)

    def _function(self, artifact: Artifact, launch: Call) -> c_uint64:
        if launch.symbol not in self._functions:
            self._images.append(artifact.read(launch.kernel["code"]))
            module = self._own("ModuleLoadData", self._images[-1], release="ModuleUnload")
            self._functions[launch.symbol] = self.api.get("ModuleGetFunction", module, launch.kernel["name"].encode())
        return self._functions[launch.symbol]

    def _parameters(self, launch: Call, tensor_maps: Iterator[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
        """As Triton has them: a tensor map is followed by its shape and strides, and two scratch pointers end."""
        values = []
        for address, *shape in launch.arguments:
            if shape:
                values += [next(tensor_maps), *(struct.pack("<q", number) for number in (*shape, 1))]
            else:
                values.append(struct.pack("<Q", address))
        return (ctypes.c_char_p * (len(values) + 2))(*values, bytes(8), bytes(8))

    def join(self, all_reduce: Callable[[Sum], None], leave: Callable[[], None]) -> None:
        """`leave` is called at the close, after the graphs that hold the sums have gone."""
        self._all_reduce = all_reduce
        self._cleanup.callback(leave)

    def record(self, artifact: Artifact, calls: list[Call | Sum]) -> Callable[[], None]:
        return self._capture(self._launchers(artifact, calls))

    def stopwatch(self, artifact: Artifact, groups: list[list[Call]]) -> Callable[[], list[float]]:
        """One graph, with an event between the groups. The result runs it, and gives each group's seconds."""
        self._enter()
        events = [self._own("EventCreate", 0, release="EventDestroy") for _ in range(len(groups) + 1)]
        launchers: list[Callable[[], None]] = []
        for event, calls in zip(events, [[], *groups], strict=True):
            launchers += self._launchers(artifact, calls)
            launchers.append(partial(self.api, "EventRecordWithFlags", event, self.stream, EVENT_RECORD_EXTERNAL))
        replay = self._capture(launchers)

        def measure() -> list[float]:
            replay()
            self.api("StreamSynchronize", self.stream)
            return [self.api.get("EventElapsedTime", *pair, kind=c_float).value / 1e3 for pair in pairwise(events)]

        return measure

    def _launchers(self, artifact: Artifact, calls: Sequence[Call | Sum]) -> list[Callable[[], None]]:
        """Only a kernel that follows one of ours may start early: a library's sum need not even be a kernel."""
        self._enter()
        return [
            partial(self._all_reduce, call)
            if isinstance(call, Sum)
            else self._launcher(call, self._function(artifact, call), not isinstance(before, Call))
            for before, call in zip([None, *calls], calls, strict=False)
        ]

    def _capture(self, launchers: list[Callable[[], None]]) -> Callable[[], None]:
        graph = c_uint64()
        self.api("StreamBeginCapture", self.stream, CAPTURE_MODE_RELAXED)
        try:
            for launch in launchers:
                launch()
        finally:
            self.api("StreamEndCapture", self.stream, byref(graph))
        self._cleanup.callback(self.api.function("GraphDestroy"), graph)
        executable = self._own("GraphInstantiateWithFlags", graph, c_uint64(0), release="GraphExecDestroy")
        return partial(self.api, "GraphLaunch", executable, self.stream)

    def mark(self, ticket: int) -> Callable[[], None]:
        if ticket not in self._events:
            self._events[ticket] = self._own("EventCreate", EVENT_DISABLE_TIMING, release="EventDestroy")
        self.api("EventRecord", self._events[ticket], self.stream)
        return partial(self.api, "EventSynchronize", self._events[ticket])

    def close(self) -> None:
        self._threads.shutdown()
        if not self._started.exception():
            self._enter()
            self.api.function("StreamSynchronize")(self.stream)
        self._cleanup.close()
