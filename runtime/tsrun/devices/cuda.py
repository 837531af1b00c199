"""NVIDIA's driver API. Names and numbers are those of cuda.h."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import byref, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import ClassVar

from tsrun.devices.driver import Call
from tsrun.devices.vendor import Api, VendorDriver
from tsrun.errors import HardwareError
from tsrun.schema import Requirements, TensorMap

CAPABILITY_MAJOR, CAPABILITY_MINOR, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 75, 76, 97
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
ALLOCATION_PINNED = LOCATION_DEVICE = 1
ACCESS_READ_WRITE = 3
L2_PROMOTION_128B = 2
TENSOR_MAP_DTYPES = {"i8": (0, 1), "f16": (6, 2), "f32": (7, 4), "bf16": (9, 2)}  # the driver's code, and bytes
DEPENDENT_LAUNCH = ctypes.create_string_buffer(struct.pack("<i4xi60x", 6, 1))  # a CUlaunchAttribute
LAUNCH_CONFIG = struct.Struct("<7I4xQQI4x")

COMMIT_GRAIN = 16 << 20
HOPPER = 90  # from here on, kernels use dependent launch, and instructions that only their own capability has

SECOND_VERSIONS = (
    *("DevicePrimaryCtxRelease", "EventDestroy", "MemAlloc", "MemFree", "MemGetInfo", "MemcpyDtoHAsync"),
    *("MemcpyHtoDAsync", "StreamBeginCapture", "StreamDestroy"),
)


class Cuda(Api):
    prefix = "cu"
    renamed: ClassVar = {name: f"cu{name}_v2" for name in SECOND_VERSIONS}
    missing = "needs an NVIDIA GPU and its driver, and libcuda.so.1 is not installed"

    def explain(self, status: int) -> str:
        text = ctypes.c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return (text.value or b"").decode()


def runs_on(built: int, found: int) -> bool:
    """Whether code for one compute capability runs on another."""
    return built == found or (built < found < HOPPER and built // 10 == found // 10)


class CudaDriver(VendorDriver):
    api = Cuda("libcuda.so.1")
    host_flags = 2  # CU_MEMHOSTALLOC_DEVICEMAP
    multiprocessor_attribute = 16

    def _open(self, ordinal: int, requires: Requirements) -> None:
        api, built = self.api, requires["capability"]
        version = api.number("DriverGetVersion")
        api("Init", 0)
        self._device = api.number("DeviceGet", ordinal)
        major, minor, shared = (
            api.number("DeviceGetAttribute", attribute, self._device)
            for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        )
        if not runs_on(built, 10 * major + minor):
            raise HardwareError(f"needs compute capability {built / 10}, and GPU {ordinal} has {major}.{minor}")
        if version < requires["driver"]:
            needed, found = (f"{number // 1000}.{number % 1000 // 10}" for number in (requires["driver"], version))
            raise HardwareError(f"needs a driver for CUDA {needed} or later, and this one is for CUDA {found}")
        if shared < (used := requires.get("shared", 0)):
            raise HardwareError(f"needs {used:,} bytes of shared memory, and GPU {ordinal} has {shared:,}")
        self._dependent = built >= HOPPER
        self._context = api.get("DevicePrimaryCtxRetain", self._device)
        self._cleanup.callback(api.function("DevicePrimaryCtxRelease"), self._device)

    def _make_current(self) -> None:
        self.api("CtxSetCurrent", self._context)

    def reserve(self, size: int) -> int:
        length, zero = c_uint64(size + -size % COMMIT_GRAIN), c_uint64(0)
        address: c_uint64 = self.api.get("MemAddressReserve", length, zero, zero, zero)
        self._cleanup.callback(self.api.function("MemAddressFree"), address, length)
        self._committed[address.value] = 0
        return address.value

    def commit(self, address: int, size: int) -> None:
        done = self._committed[address]
        if size <= done:
            return
        self._enter()
        start, length, zero = c_uint64(address + done), c_uint64(size + -size % COMMIT_GRAIN - done), c_uint64(0)
        properties = struct.pack("<4i16x", ALLOCATION_PINNED, 0, LOCATION_DEVICE, self._device)
        memory = self._own("MemCreate", length, properties, zero, release="MemRelease")
        self.api("MemMap", start, length, zero, memory, zero)
        self._cleanup.callback(self.api.function("MemUnmap"), start, length)
        access = struct.pack("<3i", LOCATION_DEVICE, self._device, ACCESS_READ_WRITE)
        self.api("MemSetAccess", start, length, access, c_uint64(1))
        self.zero(start.value, length.value)
        self._committed[address] += length.value

    def copy(self, destination: int, source: int, size: int) -> None:
        self._enter()
        self.api("MemcpyAsync", c_uint64(destination), c_uint64(source), c_uint64(size), self.stream)

    def _tensor_map(self, kind: TensorMap, address: int, rows: int, columns: int, stride: int) -> bytes:
        space = ctypes.create_string_buffer(256)
        aligned = ctypes.addressof(space) + -ctypes.addressof(space) % 128
        dtype, item_bytes = TENSOR_MAP_DTYPES[kind["dtype"]]
        self.api(
            "TensorMapEncodeTiled",
            *(c_void_p(aligned), dtype, 2, c_uint64(address), (c_uint64 * 2)(columns, rows)),
            *((c_uint64 * 1)(stride * item_bytes), (c_uint32 * 2)(*reversed(kind["box"]))),
            *((c_uint32 * 2)(1, 1), 0, kind["swizzle"], L2_PROMOTION_128B, 0),
        )
        return ctypes.string_at(aligned, 128)

    def _launcher(self, launch: Call, function: c_uint64, first: bool) -> Callable[[], None]:
        kernel, mapped = launch.kernel, (argument for argument in launch.arguments if argument[1:])
        self.api("FuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel["shared"])
        maps = (self._tensor_map(kind, *place) for kind, place in zip(kernel["tensor_maps"], mapped, strict=True))
        shape = (*launch.grid, kernel["threads"], 1, 1, kernel["shared"])
        attributes = (ctypes.addressof(DEPENDENT_LAUNCH), self._dependent and not first)
        config = LAUNCH_CONFIG.pack(*shape, self.stream.value, *attributes)
        return partial(self.api, "LaunchKernelEx", config, function, self._parameters(launch, maps), None)
