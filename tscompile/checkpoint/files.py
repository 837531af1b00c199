"""Checks on a checkpoint's files, so that a bad download is named as one."""

from pathlib import Path

from tscompile.errors import CheckpointError


def whole(path: Path) -> Path:
    """The path of a file that is there, and is not a stand-in for one."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Download the whole checkpoint.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return path


def brief(error: BaseException) -> str:
    """A library's message, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is truncated or damaged ({cause}). Download it again.")
