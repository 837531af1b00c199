"""The tensors of a checkpoint. Opening one reads only the headers."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.files import damaged, whole
from tscompile.errors import CheckpointError
from tscompile.ir.quantized import Data
from tscompile.ir.types import DType, Weight

SINGLE, INDEX_SUFFIX = "model.safetensors", ".index.json"
DTYPES: dict[str, DType] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.")  # left by DataParallel and torch.compile
SHARED_VALUES = 1 << 26  # read through one mapping before it is dropped

Header = tuple[str, tuple[int, ...]]  # the dtype, as safetensors spells it, and the shape


def indexed_shards(path: Path) -> dict[str, str]:
    index = Config(read_json(path), path.name)
    shards = index.section("weight_map")
    if not shards or not all(isinstance(file, str) and file == Path(file).name != ".." for file in shards.values()):
        index.refuse("weight_map", "it must name, for each tensor, a file in the same folder")
    return shards


class Tensors(ABC):
    """Named tensors, read one at a time. A wrapper may show tensors that it derives from those of another source."""

    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    def __contains__(self, name: str) -> bool:
        return name in self.names

    @abstractmethod
    def type(self, name: str, shape: tuple[int, ...]) -> Weight:
        """The type of a tensor that the configuration says has `shape`."""

    @abstractmethod
    def read(self, name: str) -> Data: ...

    def column_order(self, name: str) -> tuple[int, ...] | None:
        """If `read` gives a matrix's columns in another order than the model's: the model's column for each."""
        return None


class TensorFiles(Tensors):
    """One file of tensors, or the shards that an index names."""

    def __init__(self, path: Path) -> None:
        shards = indexed_shards(path) if path.name.endswith(INDEX_SUFFIX) else {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._headers: dict[str, Header] = {}
        for shard in sorted(set(shards.values())) or [path.name]:
            stored = self._list(path.parent / shard)
            if absent := [key for key, home in shards.items() if home == shard and key not in stored]:
                raise CheckpointError(f"{path.name} puts {absent[0]} in {shard}, which lacks it. Download both again.")
            for key in sorted(key for key in stored if shards.get(key, shard) == shard):
                if (name := WRAPPERS.sub("", key)) in self._places:
                    raise CheckpointError(f"{path} holds {name} twice. Save it again with one copy.")
                self._places[name], self._headers[name] = (path.parent / shard, key), stored[key]

    @abstractmethod
    def _list(self, path: Path) -> dict[str, Header]: ...

    @abstractmethod
    def _read(self, path: Path, key: str) -> torch.Tensor: ...

    @property
    def renamed(self) -> bool:
        """Whether wrappers' prefixes were taken off any names."""
        return any(name != key for name, (_, key) in self._places.items())

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def header(self, name: str) -> Header:
        if name not in self:
            raise CheckpointError(f"the checkpoint lacks {name}, which config.json calls for. Check that they match.")
        return self._headers[name]

    def type(self, name: str, shape: tuple[int, ...]) -> Weight:
        dtype, found = self.header(name)
        if dtype not in DTYPES:
            raise CheckpointError(f"{name} is stored as {dtype}. Use a checkpoint in bf16, fp16 or fp32.")
        if found != shape:
            raise CheckpointError(
                f"{name} has shape {list(found)}, and config.json calls for {list(shape)}. Check that they match."
            )
        return Weight(shape, DTYPES[dtype])

    def read(self, name: str) -> torch.Tensor:
        return self._read(*self._places[name])


def _open(path: Path) -> Any:
    try:
        return safe_open(whole(path), "pt")
    except SafetensorError as error:
        raise damaged(path, str(error)) from None


class Safetensors(TensorFiles):
    def __init__(self, path: Path) -> None:
        """`path` is a file, an index, or a folder in which one has its usual name."""
        if path.is_dir():
            index = path / (SINGLE + INDEX_SUFFIX)
            path = index if index.exists() and not (path / SINGLE).exists() else path / SINGLE
        super().__init__(path)
        self._kept: dict[Path, Any] = {}
        self._kept_values = 0

    def _list(self, path: Path) -> dict[str, Header]:
        with _open(path) as file:
            slices = {key: file.get_slice(key) for key in list(file.keys())}
            return {key: (part.get_dtype(), tuple(part.get_shape())) for key, part in slices.items()}

    def _read(self, path: Path, key: str) -> torch.Tensor:
        """A large tensor has its own mapping of the file, so memory is given back as soon as it is dropped.

        Opening a file parses its header, which may list thousands of experts, so small tensors share one for a while.
        """
        values = math.prod(self._headers[WRAPPERS.sub("", key)][1])
        if values > SHARED_VALUES // 16:
            with _open(path) as file:
                return cast(torch.Tensor, file.get_tensor(key))
        if self._kept_values > SHARED_VALUES:
            self._kept, self._kept_values = {}, 0
        file = self._kept[path] = self._kept.get(path) or _open(path)
        self._kept_values += values
        return cast(torch.Tensor, file.get_tensor(key).clone())


class Derived(Tensors):
    """Tensors that are computed as they are read, in front of those of another source, if there is one."""

    def __init__(self, base: Tensors | None = None) -> None:
        self._base = base
        self._added: dict[str, tuple[Weight, Callable[[], Data]]] = {}

    def add(self, name: str, kind: Weight, compute: Callable[[], Data]) -> None:
        self._added[name] = (kind, compute)

    def _source(self, name: str) -> Tensors:
        if self._base is None:
            raise KeyError(name)
        return self._base

    @property
    def names(self) -> list[str]:
        return [*(self._base.names if self._base else []), *self._added]

    def __contains__(self, name: str) -> bool:
        return name in self._added or (self._base is not None and name in self._base)

    def type(self, name: str, shape: tuple[int, ...]) -> Weight:
        return self._added[name][0] if name in self._added else self._source(name).type(name, shape)

    def read(self, name: str) -> Data:
        return self._added[name][1]() if name in self._added else self._source(name).read(name)

    def column_order(self, name: str) -> tuple[int, ...] | None:
        return None if name in self._added else self._source(name).column_order(name)
