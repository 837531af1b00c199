"""Finished weights wait on disk until the artifact is written, so that memory does not grow with the model."""

from contextlib import ExitStack
from pathlib import Path

import torch

from tscompile.ir.quantized import Data, Quantized
from tscompile.ir.types import Quantization
from tscompile.outputs import scratch


class Store:
    def __init__(self, folder: Path | None = None) -> None:
        self._cleanup = ExitStack()
        self._folder = self._cleanup.enter_context(scratch(folder))

    def _path(self, name: str) -> Path:
        return self._folder / name

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __setitem__(self, name: str, data: Data) -> None:
        with self._path(name).open("wb") as file:
            torch.save(data, file)

    def __getitem__(self, name: str) -> Data:
        with torch.serialization.safe_globals([Quantized, Quantization]):
            data: Data = torch.load(self._path(name), weights_only=True)
        return data

    def close(self) -> None:
        self._cleanup.close()
