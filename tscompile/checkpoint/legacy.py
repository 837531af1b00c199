"""The format of `torch.save` before 1.6, which `torch.load` reads only with an unrestricted unpickler.

It is five pickles, of which the fourth is the content and the fifth lists its storages. Each storage's length and bytes
follow.
"""

from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch._weights_only_unpickler import Unpickler
from torch.serialization import MAGIC_NUMBER
from torch.storage import TypedStorage


class _Reader(Unpickler):
    def __init__(self, file: BinaryIO, size: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.room = size
        self.storages: dict[str, tuple[torch.Tensor, torch.dtype]] = {}

    def persistent_load(self, pid: Any) -> TypedStorage:
        _, kind, key, _, length, view = pid
        if key not in self.storages:
            self.room -= length * kind.dtype.itemsize
            if self.room < 0:
                raise EOFError("its tensors are larger than the file")
            self.storages[key] = torch.empty(length * kind.dtype.itemsize, dtype=torch.uint8), kind.dtype
        data, dtype = self.storages[key]
        if view or dtype != kind.dtype:
            raise ValueError("a storage is a view of another")
        data.numpy()  # which fixes its size, so that a tensor cannot reach past the bytes that are read
        return TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def load_legacy(path: Path) -> object:
    """With torch's weights-only unpickler. Damage raises nearly any exception."""
    with path.open("rb") as file:
        reader: Any = _Reader(file, path.stat().st_size)
        if reader.load() != MAGIC_NUMBER:
            raise ValueError("it is not from torch.save")
        _, _, content, keys = (reader.load() for _ in range(4))
        if sorted(keys) != sorted(reader.storages):
            raise ValueError("its storages are not those of its tensors")
        for key in keys:
            data, dtype = reader.storages[key]
            size = int.from_bytes(file.read(8), "little") * dtype.itemsize
            if size != len(data) or file.readinto(data.numpy().data) != size:
                raise EOFError("a tensor ends early")
    return content
