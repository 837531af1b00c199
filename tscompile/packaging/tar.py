"""Tar files that depend on nothing but their members' names and content."""

import io
import tarfile
from collections.abc import Sequence
from pathlib import Path

Pieces = Sequence[bytes | memoryview]  # a file in parts, so that weights are never copied in memory
END = bytes(2 * tarfile.BLOCKSIZE)


def member(name: str, content: Pieces) -> Pieces:
    info = tarfile.TarInfo(name)
    info.size = sum(map(len, content))
    return [info.tobuf(), *content, bytes(-info.size % tarfile.BLOCKSIZE)]


def _plain(info: tarfile.TarInfo) -> tarfile.TarInfo:
    info.mode = 0o755 if info.isdir() or info.mode & 0o100 else 0o644
    info.mtime = info.uid = info.gid = 0
    info.uname = info.gname = ""
    return info


def of_folder(folder: Path, name: str) -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(folder, name, filter=_plain)  # in sorted order
    return data.getvalue()
