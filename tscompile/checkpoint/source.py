"""Finds the folder that holds a model, downloading from the Hugging Face Hub only what a build reads."""

import os
import re
from pathlib import Path

from tscompile.checkpoint.tensors import INDEX, SINGLE, indexed_shards
from tscompile.errors import CheckpointError

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.*"]


def _download(repository: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(repository, allow_patterns=patterns))
        except Exception as error:  # the client raises the errors of several libraries
            cause = " ".join(str(error).split())[:300]
            raise CheckpointError(
                f"{repository} is not a folder here, and the Hub did not supply it: {cause} "
                "Check the name and the connection; a private or gated model needs HF_TOKEN."
            ) from error

    folder = fetch([*SMALL_FILES, INDEX, *[SINGLE] * weights])
    if weights and not (folder / SINGLE).exists() and (folder / INDEX).exists():
        fetch(sorted(set(indexed_shards(folder).values())))
    return folder


def locate(model: str | os.PathLike[str], weights: bool = True) -> tuple[Path, str]:
    """The model's folder, and its name. `model` is a Hub id, a folder, or the config or weights file in one."""
    path = Path(model)
    if path.is_file():
        if path.name not in ("config.json", SINGLE, INDEX):
            raise CheckpointError(f"{path} is not a checkpoint. Give a folder with config.json and {SINGLE}.")
        path = path.parent
    if path.is_dir():
        return path, path.resolve().name
    if isinstance(model, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model, re.ASCII):
        return _download(model, weights), model
    raise CheckpointError(f"{path} does not exist. Give a checkpoint's folder, or a Hub id such as owner/name.")
