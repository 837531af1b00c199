"""Tensors saved by `torch.save`, in its zip or legacy format. Only torch's restricted unpickler reads them."""

import logging
import pickle
import re
import warnings
import zipfile
from pathlib import Path

import torch

from tscompile.checkpoint.files import brief, damaged, whole
from tscompile.checkpoint.legacy import load_legacy
from tscompile.checkpoint.tensors import Header, TensorFiles
from tscompile.errors import CheckpointError

log = logging.getLogger("tscompile")

CONTAINERS = ("state_dict", "model_state_dict", "model", "module")  # where training scripts put the weights
SPELLINGS = {
    **{torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float8_e4m3fn: "F8_E4M3"},
    **{torch.uint8: "U8", torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"},
}
SAVE_AGAIN = "Where you trust the file, load it and save only the model's state_dict()."


def _unpickle(path: Path) -> object:
    zipped = zipfile.is_zipfile(whole(path))
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True) if zipped else load_legacy(path)
    except Exception as error:  # damage surfaces as nearly any exception
        refused = isinstance(error, pickle.UnpicklingError)
        if refused and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(
                f"{path} holds more than tensors: loading it would run {code[1]}, and a checkpoint's code is never "
                f"run. {SAVE_AGAIN}"
            ) from None
        if refused or "weights_only" in str(error):  # torch's own message advises an unsafe retry
            raise CheckpointError(
                f"{path} is damaged, or is not plain tensors from torch.save. Download it again. {SAVE_AGAIN}"
            ) from None
        raise damaged(path, brief(error).partition(". ")[0]) from None


def _state_dict(path: Path) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The tensors, and the names of what was saved beside them."""
    content, skipped = _unpickle(path), []
    while isinstance(content, dict) and (inner := [key for key in CONTAINERS if isinstance(content.get(key), dict)]):
        if len(inner) > 1:
            raise CheckpointError(f"{path} has weights under both {inner[0]} and {inner[1]}. Save it with just one.")
        skipped += [str(key) for key in content if key != inner[0]]
        content = content[inner[0]]
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not named tensors. {SAVE_AGAIN}")
    for key, value in content.items():
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
        if not (isinstance(key, str) and is_dense):
            raise CheckpointError(f"in {path}, {key!r} is not a dense tensor. {SAVE_AGAIN}")
    return content, skipped


class Pickled(TensorFiles):
    """One shard is open at a time, since the legacy format cannot be mapped and must be read whole."""

    def __init__(self, path: Path) -> None:
        self._path: Path | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        super().__init__(path)

    def _open(self, path: Path) -> list[str]:
        self._path, self._tensors = None, {}
        self._tensors, skipped = _state_dict(path)
        self._path = path
        return skipped

    def _list(self, path: Path) -> dict[str, Header]:
        if skipped := self._open(path):
            log.warning(f"Skipped what {path.name} holds beside the weights: {', '.join(skipped)}.")
        return {key: (SPELLINGS.get(t.dtype, str(t.dtype)), tuple(t.shape)) for key, t in self._tensors.items()}

    def _read(self, path: Path, key: str) -> torch.Tensor:
        if path != self._path:
            self._open(path)
        return self._tensors[key].detach()
