"""The lock file beside a recipe, which holds each Hub model at the commit that was first built."""

import json
import logging
from pathlib import Path

from tscompile.checkpoint.config import read_json
from tscompile.checkpoint.source import COMMIT, locate
from tscompile.errors import BuildError
from tscompile.outputs import replacing

log = logging.getLogger("tscompile")


class Lock:
    def __init__(self, recipe: Path, locked: bool, update: bool) -> None:
        if locked and update:
            raise BuildError("--locked keeps the pins, and --update moves them. Give only one of them.")
        self._path, self._locked = recipe.with_suffix(".lock"), locked
        self._saved: dict[str, str] = read_json(self._path) if self._path.exists() and not update else {}
        if not all(isinstance(commit, str) and COMMIT.fullmatch(commit) for commit in self._saved.values()):
            raise BuildError(f"{self._path} has a pin that is not a commit. Restore it, or build with --update.")
        self._used: dict[str, str] = {}

    def pin(self, model: str | Path, revision: str | None) -> str | None:
        """The revision to build."""
        if isinstance(model, Path) or (revision and COMMIT.fullmatch(revision)):
            return revision
        if model.startswith("modelscope:"):
            if not revision:
                raise BuildError(
                    f"ModelScope's client names no commit to pin {model} at. Give its tag as the revision."
                )
            return revision
        key = f"{model}@{revision or 'main'}"
        if not (commit := self._used.get(key) or self._saved.get(key)):
            if self._locked:
                raise BuildError(f"{self._path} has no pin for {key}. Build once without --locked, and commit it.")
            if not ((hub := locate(model, revision, usual=()).hub) and (commit := hub.revision)):
                raise BuildError(f"{model} is here, but not beside the recipe. Give its path from the recipe's folder.")
            log.info(f"Pinned {key} at {commit}")
        self._used[key] = commit
        return commit

    def save(self) -> None:
        """Keeps only the pins that were asked for."""
        if self._used != self._saved and not self._locked:
            with replacing(self._path) as file:
                file.write(json.dumps(self._used, indent=2, sort_keys=True).encode() + b"\n")
