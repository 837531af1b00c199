"""Runs the artifacts that `tscompile build` makes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tsrun.errors import ArtifactError, Error, HardwareError, RequestError

if TYPE_CHECKING:
    from tsrun.model import Model

__all__ = ["ArtifactError", "Error", "HardwareError", "RequestError", "load"]


def load(path: str | os.PathLike[str], *, device: str | None = None, threads: int | None = None) -> Model:
    """Opens an artifact on the first of its targets that this machine can run.

    `device` is `cpu`, `cuda`, `cuda:N` or a target's name. `threads` is for CPU targets: one a core by default.
    """
    from tsrun.artifact import Artifact
    from tsrun.devices import open_device
    from tsrun.text.tokenizer import Tokenizer

    artifact = Artifact(path)
    try:
        tokenizer = Tokenizer(artifact)  # first, so that the imports below overlap its loading
        target, opened = open_device(artifact, device, threads)
    except BaseException:
        artifact.close()
        raise
    from tsrun.model import Model

    return Model(artifact, tokenizer, target["name"], opened)
