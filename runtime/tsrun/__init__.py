"""Runs the artifacts that `tscompile build` makes."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from tsrun.errors import ArtifactError, ContextError, Error, HardwareError, RequestError

if TYPE_CHECKING:
    from tsrun.model import Model

__all__ = ["ArtifactError", "ContextError", "Error", "HardwareError", "RequestError", "load"]


def load(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    threads: int | None = None,
    max_memory: int | None = None,
    host_cache: int | None = None,
    prefix_cache: bool = True,
    speculate: bool = True,
) -> Model:
    """Opens an artifact on the first of its targets that this machine can run.

    `device` is `cpu`, `cuda[:N]`, `hip[:N]` or a target. `threads` is for CPU targets: one a core by default.
    `max_memory` caps the device's weights, activations and KV cache, and `host_cache` the host memory that takes pages
    evicted from a GPU, both in bytes. `prefix_cache` and `speculate` are the defaults of those generation options.
    """
    from tsrun.artifact import Artifact
    from tsrun.devices import open_device

    for name, size in (("max_memory", max_memory), ("host_cache", host_cache)):
        if size is not None and not (isinstance(size, int) and size >= 0):
            raise RequestError(f"{name} is {size!r}; give a whole number of bytes.")
    with ExitStack() as undo:
        artifact = undo.enter_context(Artifact(path))
        target, opened = open_device(artifact, device, threads, host_cache)
        undo.callback(opened.close)
        if max_memory is not None:
            opened.limit_memory(max_memory)
        opened.prepare()
        undo.pop_all()
    from tsrun.model import Model
    from tsrun.text.tokenizer import Tokenizer

    return Model(artifact, Tokenizer(artifact), target["name"], opened, prefix_cache, speculate)
