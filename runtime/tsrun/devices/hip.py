"""HIP, from AMD's ROCm or Hygon's DTK. Names and numbers are those of hip_runtime_api.h."""

import ctypes
import os
import re
from collections.abc import Callable
from ctypes import c_uint64
from functools import partial
from typing import ClassVar

from tsrun.devices.driver import Call
from tsrun.devices.vendor import Api, VendorDriver
from tsrun.errors import HardwareError
from tsrun.schema import Requirements

MEMCPY_DEFAULT = 4
PROPERTIES_BYTES = 8192  # more than any release's hipDeviceProp_t
FILES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")


class Hip(Api):
    prefix = "hip"
    renamed: ClassVar = {
        "EventCreate": "hipEventCreateWithFlags",
        "MemAlloc": "hipMalloc",
        "MemFree": "hipFree",
        "MemFreeHost": "hipHostFree",
        "MemHostAlloc": "hipHostMalloc",
        "StreamCreate": "hipStreamCreateWithFlags",
    }
    missing = (
        "needs an AMD GPU with ROCm or a Hygon DCU with DTK, and libamdhip64.so is not installed "
        "(set ROCM_PATH, or run DTK's env.sh)"
    )

    def explain(self, status: int) -> str:
        self.library.hipGetErrorString.restype = ctypes.c_char_p
        return str(self.library.hipGetErrorString(status).decode())


class HipDriver(VendorDriver):
    api = Hip(*(f"{folder}{file}" for folder in (f"{os.getenv('ROCM_PATH', '/opt/rocm')}/lib/", "") for file in FILES))
    host_flags = 0x40000002  # hipHostMallocCoherent | hipHostMallocMapped
    multiprocessor_attribute = 63

    def _open(self, ordinal: int, requires: Requirements) -> None:
        self.api("Init", 0)
        self._device = self.api.number("DeviceGet", ordinal)
        if (found := self._architecture()) != requires["architecture"]:
            raise HardwareError(f"needs a {requires['architecture']} GPU, and GPU {ordinal} is {found}")
        if (version := self.api.number("RuntimeGetVersion")) < requires["driver"]:
            needed, found = (f"{number // 10**7}.{number // 10**5 % 100}" for number in (requires["driver"], version))
            raise HardwareError(f"needs HIP {needed} or later, and this is HIP {found}")

    def _architecture(self) -> str:
        """The name is searched for, as DTK and ROCm put it at different places in the structure."""
        properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
        revision = "R0600" * hasattr(self.api.library, "hipGetDevicePropertiesR0600")
        self.api(f"GetDeviceProperties{revision}", properties, self._device)
        name = re.search(rb"gfx[0-9a-f]+", properties.raw)
        return name[0].decode() if name else "of an unknown kind"

    def _make_current(self) -> None:
        self.api("SetDevice", self._device)

    def reserve(self, size: int) -> int:
        """Takes the memory at once: HIP's virtual memory functions are marked as beta."""
        address = self.allocate(size)
        self._committed[address] = 0
        return address

    def commit(self, address: int, size: int) -> None:
        if size > (done := self._committed[address]):
            self.zero(address + done, size - done)
            self._committed[address] = size

    def copy(self, destination: int, source: int, size: int) -> None:
        self._enter()
        self.api("MemcpyAsync", c_uint64(destination), c_uint64(source), c_uint64(size), MEMCPY_DEFAULT, self.stream)

    def _launcher(self, launch: Call, function: c_uint64, first: bool) -> Callable[[], None]:
        shape = (*launch.grid, launch.kernel["threads"], 1, 1, launch.kernel["shared"])
        parameters = self._parameters(launch, iter(()))
        return partial(self.api, "ModuleLaunchKernel", function, *shape, self.stream, parameters, None)
