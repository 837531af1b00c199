"""NCCL, and RCCL, which has the same interface, through ctypes. Names and numbers are those of nccl.h."""

import ctypes
import os
import sys
from ctypes import c_size_t, c_void_p
from typing import ClassVar, cast

from tsrun.devices.driver import Sum
from tsrun.devices.gpu import GpuDevice
from tsrun.devices.vendor import Api, VendorDriver

SUM = 0
DTYPES = {"f32": 7, "bf16": 9}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Nccl(Api):
    prefix = "nccl"
    renamed: ClassVar = {}
    missing = (
        "ranks on GPUs need libnccl.so.2, or for AMD's and Hygon's librccl.so.1. "
        "Run `pip install 'tscompile[nccl]'`, or install RCCL with ROCm or DTK."
    )

    def explain(self, status: int) -> str:
        self.library.ncclGetErrorString.restype = ctypes.c_char_p
        return f"{self.library.ncclGetErrorString(status).decode()}; NCCL_DEBUG=WARN says more"


LIBRARIES = {  # by the prefix of the driver's functions
    "cu": Nccl(*(f"{folder}/nvidia/nccl/lib/libnccl.so.2" for folder in sys.path if folder), "libnccl.so.2"),
    "hip": Nccl(f"{os.getenv('ROCM_PATH', '/opt/rocm')}/lib/librccl.so.1", "librccl.so.1"),
}


def _library(device: GpuDevice) -> tuple[Nccl, VendorDriver]:
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # the arena is mapped piece by piece, and not for sharing
    driver = cast(VendorDriver, device.driver)
    return LIBRARIES.get(driver.api.prefix, LIBRARIES["cu"]), driver


def invitation(device: GpuDevice, rank: int) -> bytes:
    """The first rank makes it. The others only show that they have the library, as `join` would wait for them."""
    nccl = _library(device)[0]
    nccl.function("CommInitRank")
    return b"" if rank else bytes(nccl.get("GetUniqueId", kind=UniqueId))


def join(device: GpuDevice, invited: bytes, rank: int, ranks: int) -> None:
    """The library's buffers come out of the KV cache's share. It connects at the first sum, so one is made now."""
    nccl, driver = _library(device)
    driver.free_memory()  # this makes the GPU current, which is how the library finds it
    group = nccl.get("CommInitRank", ranks, UniqueId.from_buffer_copy(invited), rank, kind=c_void_p)

    def all_reduce(call: Sum) -> None:
        buffers = (c_void_p(call.terms), c_void_p(call.result), c_size_t(call.length))
        nccl("AllReduce", *buffers, DTYPES[call.dtype], SUM, group, driver.stream)

    driver.join(all_reduce, lambda: nccl("CommDestroy", group))
    trial = driver.allocate(4)
    all_reduce(Sum(trial, trial, 1, "f32"))
    driver.read(trial, 4)
    device.page_capacity = min(device.page_capacity, device.pages_within(driver.free_memory() + device.weight_bytes))
