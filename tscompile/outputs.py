"""Writing files so that a failure loses nothing and leaves nothing behind."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tscompile.errors import BuildError

PREFIX, OWNER = ".tscompile-", "owner"


def check_output(path: Path, *suffixes: str) -> Path:
    """For use before any long work. Only a file with one of the suffixes may be replaced."""
    if path.is_dir() or not path.parent.is_dir() or (path.exists() and path.suffix not in suffixes):
        raise BuildError(
            f"cannot write to {path}. Name a new file, or a {suffixes[0]} file to replace, in a folder that exists."
        )
    return path


def _claim(owner: IO[bytes]) -> None:
    fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def scratch(parent: Path | None) -> Iterator[Path]:
    """A temporary folder. Its process holds a lock in it, so one that a killed process left is known, and removed."""
    for path in parent.glob(f"{PREFIX}*/{OWNER}") if parent else ():
        with suppress(OSError), path.open("r+b") as owner:
            _claim(owner)
            shutil.rmtree(path.parent)
    with tempfile.TemporaryDirectory(dir=parent, prefix=PREFIX) as name, Path(name, "new").open("wb") as owner:
        with suppress(OSError):  # where files cannot be locked, the folder never counts as abandoned
            _claim(owner)
            Path(name, "new").rename(Path(name, OWNER))
        try:
            yield Path(name)
        finally:
            Path(name, OWNER).unlink(missing_ok=True)  # before its lock goes


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    with scratch(path.parent) as folder:
        with (folder / "draft").open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (folder / "draft").replace(path)
