"""What earlier runs of a recipe made and measured, by the hash of everything that went into each."""

import json
from collections.abc import Callable
from functools import cache as once
from pathlib import Path
from typing import Any

import tscompile
import tsrun
from tscompile import codegen, passes, provenance, targets
from tscompile.codegen import cache
from tscompile.outputs import replacing
from tscompile.writer import to_json


@once
def _toolchain() -> str:
    """Version numbers alone would miss an install from a newer commit."""
    folders = [Path(module.__path__[0]) for module in (tscompile, codegen, passes, targets, tsrun)]
    files = (path for folder in folders for path in folder.rglob("*.*") if "__pycache__" not in path.parts)
    return cache.digest(provenance.tool_versions(), sorted({provenance.sha256(f) for f in files if f.is_file()}))


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def _entry(self, inputs: Any) -> Path:
        return self._folder / cache.digest(_toolchain(), json.dumps(inputs, sort_keys=True, default=provenance.sha256))

    def recall(self, inputs: Any) -> Any:
        """A file among the inputs counts by its content."""
        try:
            return json.loads(self._entry(inputs).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def record(self, inputs: Any, value: Any) -> Any:
        with replacing(self._entry(inputs)) as file:
            file.write(to_json(value))
        return value

    def make(self, inputs: Any, places: list[Path], write: Callable[[Path], object]) -> tuple[Path, str, bool]:
        """Writes the last of `places`, unless one already holds the result. Gives it, its hash and whether it's new."""
        if known := self.recall(inputs):
            for path in places:
                if path.is_file() and provenance.sha256(path) == known:
                    return path, known, False
        write(places[-1])
        return places[-1], self.record(inputs, provenance.sha256(places[-1])), True
