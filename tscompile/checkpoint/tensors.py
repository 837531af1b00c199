"""The tensors of a safetensors checkpoint. Opening one reads only the headers."""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tscompile.checkpoint.config import Config, read_json
from tscompile.errors import CheckpointError
from tscompile.ir.quantized import Data
from tscompile.ir.types import DType, Weight

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES: dict[str, DType] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.")  # left by DataParallel and torch.compile


def indexed_shards(folder: Path) -> dict[str, str]:
    index = Config(read_json(folder / INDEX), INDEX)
    shards = index.section("weight_map")
    if not shards or not all(isinstance(file, str) and file == Path(file).name for file in shards.values()):
        index.refuse("weight_map", "it must name, for each tensor, a file in the same folder")
    return shards


def _open(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Download the whole checkpoint, in safetensors format.")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from None
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from None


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


class Safetensors(Tensors):
    def __init__(self, folder: Path) -> None:
        shards = indexed_shards(folder) if (folder / INDEX).exists() and not (folder / SINGLE).exists() else {}
        self._places: dict[str, tuple[Path, str]] = {}
        self._headers: dict[str, tuple[str, tuple[int, ...]]] = {}
        for shard in sorted(set(shards.values())) or [SINGLE]:
            with _open(folder / shard) as file:
                stored = set(file.keys())
                if absent := [key for key, home in shards.items() if home == shard and key not in stored]:
                    raise CheckpointError(f"{INDEX} puts {absent[0]} in {shard}, which lacks it. Download both again.")
                for key in sorted(key for key in stored if shards.get(key, shard) == shard):
                    if (name := WRAPPERS.sub("", key)) in self._places:
                        raise CheckpointError(f"the checkpoint holds {name} twice. Save it again with one copy.")
                    header = file.get_slice(key)
                    self._places[name] = (folder / shard, key)
                    self._headers[name] = (header.get_dtype(), tuple(header.get_shape()))

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def header(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A tensor's dtype, as safetensors spells it, and its shape."""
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
        """Each read has its own mapping of the file, so memory is given back as soon as the tensor is dropped."""
        path, key = self._places[name]
        with _open(path) as file:
            tensor: torch.Tensor = file.get_tensor(key)
        return tensor
