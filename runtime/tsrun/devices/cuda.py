"""NVIDIA's driver API through ctypes. Names and numbers are those of cuda.h."""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

from tsrun.artifact import Artifact
from tsrun.devices.driver import Call, Transfer
from tsrun.errors import HardwareError
from tsrun.schema import Requirements, TensorMap

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
STREAM_NON_BLOCKING = 1
CAPTURE_MODE_RELAXED = 2
EVENT_DISABLE_TIMING = 2
HOST_ALLOC_DEVICE_MAP = 2
ALLOCATION_PINNED = LOCATION_DEVICE = 1
ACCESS_READ_WRITE = 3
L2_PROMOTION_128B = 2
TENSOR_MAP_DTYPES = {"i8": (0, 1), "f16": (6, 2), "f32": (7, 4), "bf16": (9, 2)}  # the driver's code, and bytes
DEPENDENT_LAUNCH = ctypes.create_string_buffer(struct.pack("<i4xi60x", 6, 1))  # a CUlaunchAttribute
LAUNCH_CONFIG = struct.Struct("<7I4xQQI4x")

COMMIT_GRAIN = 16 << 20
STAGING_BYTES = 4 << 20
UPLOAD_THREADS = 8


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise HardwareError("needs an NVIDIA GPU and its driver, and libcuda.so.1 is not installed") from None


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise HardwareError(f"failed in the CUDA driver's {name}: {(text.value or b'').decode()} (error {status})")


def _get(name: str, *arguments: Any, kind: Any = c_uint64) -> Any:
    """Calls a function whose first parameter receives the result."""
    result = kind()
    call(name, byref(result), *arguments)
    return result


def _tensor_map(kind: TensorMap, address: int, rows: int, columns: int, stride: int) -> bytes:
    space = ctypes.create_string_buffer(256)
    aligned = ctypes.addressof(space) + -ctypes.addressof(space) % 128
    dtype, item_bytes = TENSOR_MAP_DTYPES[kind["dtype"]]
    call(
        "cuTensorMapEncodeTiled",
        *(c_void_p(aligned), dtype, 2, c_uint64(address)),
        *((c_uint64 * 2)(columns, rows), (c_uint64 * 1)(stride * item_bytes), (c_uint32 * 2)(*reversed(kind["box"]))),
        *((c_uint32 * 2)(1, 1), 0, kind["swizzle"], L2_PROMOTION_128B, 0),
    )
    return ctypes.string_at(aligned, 128)


def _parameters(launch: Call) -> list[bytes]:
    """Triton's calling convention: a tensor map is followed by its shape and strides, and two scratch pointers end."""
    kinds, values = iter(launch.kernel["tensor_maps"]), []
    for address, *shape in launch.arguments:
        if shape:
            values.append(_tensor_map(next(kinds), address, *shape))
            values += (struct.pack("<q", number) for number in (*shape, 1))
        else:
            values.append(struct.pack("<Q", address))
    return [*values, bytes(8), bytes(8)]


class CudaDriver:
    def __init__(self, ordinal: int, requires: Requirements) -> None:
        self._cleanup = ExitStack()
        self._functions: dict[str, c_uint64] = {}
        self._events: dict[int, c_uint64] = {}
        self._committed: dict[int, int] = {}
        self._threads = ThreadPoolExecutor(UPLOAD_THREADS)
        self._started = self._threads.submit(self._start, ordinal, requires)

    def _start(self, ordinal: int, requires: Requirements) -> None:
        version = _get("cuDriverGetVersion", kind=c_int).value
        if version < requires["driver"]:
            needed, found = (f"{number // 1000}.{number % 1000 // 10}" for number in (requires["driver"], version))
            raise HardwareError(f"needs a driver for CUDA {needed} or later, and this one is for CUDA {found}")
        call("cuInit", 0)
        self._device = _get("cuDeviceGet", ordinal, kind=c_int).value
        major, minor = (
            _get("cuDeviceGetAttribute", part, self._device, kind=c_int).value
            for part in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
        if 10 * major + minor != requires["capability"]:
            raise HardwareError(
                f"needs compute capability {requires['capability'] / 10}, and GPU {ordinal} has {major}.{minor}"
            )
        self._context = self._own("cuDevicePrimaryCtxRetain", self._device)
        self._cleanup.callback(_library().cuDevicePrimaryCtxRelease_v2, self._device)
        call("cuCtxSetCurrent", self._context)
        self.stream = self._own("cuStreamCreate", STREAM_NON_BLOCKING, release="cuStreamDestroy_v2")

    def _own(self, name: str, *arguments: Any, release: str | None = None) -> c_uint64:
        handle: c_uint64 = _get(name, *arguments)
        if release:
            self._cleanup.callback(getattr(_library(), release), handle)
        return handle

    def _enter(self) -> None:
        """Makes the context current, as any thread may call."""
        self._started.result()
        call("cuCtxSetCurrent", self._context)

    def free_memory(self) -> int:
        self._enter()
        return int(_get("cuMemGetInfo_v2", byref(c_uint64())).value)

    def allocate(self, size: int) -> int:
        return self._own("cuMemAlloc_v2", c_uint64(size), release="cuMemFree_v2").value

    def allocate_shared(self, size: int) -> int:
        self._enter()
        return self._own("cuMemHostAlloc", c_uint64(size), HOST_ALLOC_DEVICE_MAP, release="cuMemFreeHost").value

    def reserve(self, size: int) -> int:
        length, zero = c_uint64(size + -size % COMMIT_GRAIN), c_uint64(0)
        address = self._own("cuMemAddressReserve", length, zero, zero, zero)
        self._cleanup.callback(_library().cuMemAddressFree, address, length)
        self._committed[address.value] = 0
        return address.value

    def commit(self, address: int, size: int) -> None:
        done = self._committed[address]
        if size <= done:
            return
        self._enter()
        start, length, zero = c_uint64(address + done), c_uint64(size + -size % COMMIT_GRAIN - done), c_uint64(0)
        properties = struct.pack("<4i16x", ALLOCATION_PINNED, 0, LOCATION_DEVICE, self._device)
        memory = self._own("cuMemCreate", length, properties, zero, release="cuMemRelease")
        call("cuMemMap", start, length, zero, memory, zero)
        self._cleanup.callback(_library().cuMemUnmap, start, length)
        access = struct.pack("<3i", LOCATION_DEVICE, self._device, ACCESS_READ_WRITE)
        call("cuMemSetAccess", start, length, access, c_uint64(1))
        self.zero(start.value, length.value)
        self._committed[address] += length.value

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
        streams = [self._own("cuStreamCreate", STREAM_NON_BLOCKING, release="cuStreamDestroy_v2") for _ in range(2)]
        for turn, (transfer, start) in enumerate(pieces):
            stream, source = streams[turn % 2], staging + turn % 2 * STAGING_BYTES
            size = min(STAGING_BYTES, transfer.size - start)
            call("cuStreamSynchronize", stream)
            transfer.read(start, memoryview((ctypes.c_ubyte * size).from_address(source)).cast("B"))
            call("cuMemcpyHtoDAsync_v2", c_uint64(transfer.address + start), c_uint64(source), c_uint64(size), stream)
        for stream in streams:
            call("cuStreamSynchronize", stream)

    def write(self, address: int, data: bytes) -> None:
        self._enter()  # the driver copies pageable memory before it returns
        call("cuMemcpyHtoDAsync_v2", c_uint64(address), data, c_uint64(len(data)), self.stream)

    def read(self, address: int, size: int) -> bytearray:
        self._enter()
        data = bytearray(size)
        buffer = (ctypes.c_char * size).from_buffer(data)
        call("cuMemcpyDtoHAsync_v2", buffer, c_uint64(address), c_uint64(size), self.stream)
        call("cuStreamSynchronize", self.stream)
        return data

    def copy(self, destination: int, source: int, size: int) -> None:
        self._enter()
        call("cuMemcpyAsync", c_uint64(destination), c_uint64(source), c_uint64(size), self.stream)

    def zero(self, address: int, size: int) -> None:
        self._enter()
        call("cuMemsetD8Async", c_uint64(address), 0, c_uint64(size), self.stream)

    def _function(self, artifact: Artifact, launch: Call) -> c_uint64:
        if launch.symbol not in self._functions:
            module = self._own("cuModuleLoadData", artifact.read(launch.kernel["code"]), release="cuModuleUnload")
            function = self._own("cuModuleGetFunction", module, launch.kernel["name"].encode())
            call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.kernel["shared"])
            self._functions[launch.symbol] = function
        return self._functions[launch.symbol]

    def record(self, artifact: Artifact, calls: list[Call]) -> Callable[[], None]:
        self._enter()
        prepared = [(launch, self._function(artifact, launch), _parameters(launch)) for launch in calls]
        graph = c_uint64()
        call("cuStreamBeginCapture_v2", self.stream, CAPTURE_MODE_RELAXED)
        try:
            for index, (launch, function, values) in enumerate(prepared):
                shape = (*launch.grid, launch.kernel["threads"], 1, 1, launch.kernel["shared"])
                config = LAUNCH_CONFIG.pack(*shape, self.stream.value, ctypes.addressof(DEPENDENT_LAUNCH), index > 0)
                call("cuLaunchKernelEx", config, function, (ctypes.c_char_p * len(values))(*values), None)
        finally:
            call("cuStreamEndCapture", self.stream, byref(graph))
        self._cleanup.callback(_library().cuGraphDestroy, graph)
        executable = self._own("cuGraphInstantiateWithFlags", graph, c_uint64(0), release="cuGraphExecDestroy")
        return partial(call, "cuGraphLaunch", executable, self.stream)

    def mark(self, ticket: int) -> Callable[[], None]:
        if ticket not in self._events:
            self._events[ticket] = self._own("cuEventCreate", EVENT_DISABLE_TIMING, release="cuEventDestroy_v2")
        call("cuEventRecord", self._events[ticket], self.stream)
        return partial(call, "cuEventSynchronize", self._events[ticket])

    def close(self) -> None:
        self._threads.shutdown()
        if not self._started.exception():
            self._enter()
            _library().cuStreamSynchronize(self.stream)
        self._cleanup.close()
