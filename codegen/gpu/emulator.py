"""A GPU driver that runs an artifact's Triton source in Triton's interpreter, at about a millisecond a tile."""

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tscompile.codegen.gpu import interpreter
from tscompile.codegen.gpu.compiler import load_function
from tscompile.errors import BuildError
from tsrun.artifact import Artifact
from tsrun.devices.driver import Call, Sum, Transfer
from tsrun.devices.quota import memory_bytes

EXECUTED = (
    "its kernels' Triton source, with its schedules, launch plan and weights, in Triton's interpreter. "
    "Its machine code, the chip's own instructions and the vendor's driver did not run"
)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "i32": torch.int32}
DTYPES |= {"fp8e4nv": torch.float8_e4m3fn, "i8": torch.int8, "u8": torch.uint8}


def _bytes_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _argument(kind: str, address: int, *shape: int) -> Any:
    """Kernels get real host addresses, so the launch plan's offsets are exercised as they are on a GPU."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    element, _, box = kind.removeprefix("*").removeprefix("tensordesc<").removesuffix("]>").partition("[")
    pointer = torch.frombuffer(_bytes_at(address, 4), dtype=DTYPES[element])
    if not box:
        return pointer
    return TensorDescriptor(pointer, list(shape[:2]), [shape[2], 1], [int(side) for side in box.split(",")])


class EmulatedDriver:
    def __init__(self) -> None:
        if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
            raise BuildError("Triton is already imported for a GPU. Set TRITON_INTERPRET=1 before importing it.")
        os.environ["TRITON_INTERPRET"] = "1"
        interpreter.adapt()
        self._memory: list[mmap.mmap] = []
        self._functions: dict[str, Any] = {}
        self._folder = tempfile.TemporaryDirectory()

    def free_memory(self) -> int:
        return memory_bytes() // 2

    def allocate(self, size: int) -> int:
        self._memory.append(mmap.mmap(-1, size + mmap.PAGESIZE))
        return int(np.frombuffer(self._memory[-1], np.uint8).ctypes.data)

    allocate_shared = reserve = allocate

    def commit(self, address: int, size: int) -> None:
        """Host memory is committed when it is first written."""

    def start_transfers(self, transfers: list[Transfer]) -> Callable[[], None]:
        for transfer in transfers:
            transfer.read(0, _bytes_at(transfer.address, transfer.size))
        return self.mark(0)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> bytearray:
        return bytearray(_bytes_at(address, size))

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def zero(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def record(self, artifact: Artifact, calls: list[Call | Sum]) -> Callable[[], None]:
        launches = []
        for call in calls:
            assert isinstance(call, Call), "ranks take turns, and sum between their launches"
            if call.symbol not in self._functions:
                folder = Path(tempfile.mkdtemp(dir=self._folder.name))
                source = artifact.read(call.kernel["source"]).decode()
                self._functions[call.symbol] = load_function(source, call.kernel["name"], folder)
            pairs = zip(call.kernel["signature"], call.arguments, strict=True)
            launches.append((self._functions[call.symbol][tuple(call.grid)], [_argument(k, *a) for k, a in pairs]))

        def replay() -> None:
            with np.errstate(all="ignore"):  # rows past the end of a step hold anything
                for launch, arguments in launches:
                    launch(*arguments)

        return replay

    def mark(self, ticket: int) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        self._memory.clear()
        self._folder.cleanup()
