"""Reads a `.tsa` file: an uncompressed ZIP whose members are page-aligned, so they can be used in place."""

import hashlib
import json
import mmap
import os
import struct
import zipfile
from pathlib import Path
from typing import cast

from tsrun.errors import ArtifactError
from tsrun.schema import FORMAT_VERSION, MANIFEST, Manifest, Plan, TargetEntry

MEMBER_ALIGNMENT = 4096
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field


class Artifact:
    """An open artifact. The mapping keeps its contents alive even if a new build replaces the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            self._file = self.path.open("rb")
        except OSError as error:
            raise ArtifactError(f"cannot open {path}: {error.strerror}. `tscompile build` makes artifacts.") from None
        try:
            self._open()
        except BaseException:
            self._file.close()
            raise

    def _open(self) -> None:
        try:
            with zipfile.ZipFile(self._file) as archive:
                self._members = {info.filename: info for info in archive.infolist()}
                self.manifest = cast(Manifest, json.loads(archive.read(MANIFEST)))
            version = int(self.manifest["format"])
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, OSError, EOFError, RuntimeError) as error:
            raise self._damaged(f"it is truncated or is not an artifact ({error})") from None
        if version != FORMAT_VERSION:
            raise ArtifactError(
                f"{self.path} has format version {version}, and this tsrun reads version {FORMAT_VERSION}. "
                "Upgrade tsrun, or build the model again with this release."
            )
        self.mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def _damaged(self, cause: str) -> ArtifactError:
        return ArtifactError(f"cannot use {self.path}: {cause}. Copy it again, or rebuild it with `tscompile build`.")

    def __contains__(self, member: str) -> bool:
        return member in self.manifest["sha256"]

    def span(self, member: str) -> tuple[int, int]:
        """The offset and size of a member's bytes in the file."""
        try:
            info = self._members[member]
            offset = info.header_offset + LOCAL_HEADER.size
            offset += sum(LOCAL_HEADER.unpack_from(self.mapping, info.header_offset))
        except (KeyError, struct.error):
            raise self._damaged(f"its member {member} is missing") from None
        if info.compress_type != zipfile.ZIP_STORED or offset % MEMBER_ALIGNMENT or offset + info.file_size > self.size:
            raise self._damaged(f"its member {member} was moved, compressed or cut short")
        return offset, info.file_size

    @property
    def size(self) -> int:
        return len(self.mapping)

    def read(self, member: str) -> bytes:
        """A member's bytes, checked against the manifest's hash."""
        offset, size = self.span(member)
        data = self.mapping[offset : offset + size]
        if hashlib.sha256(data).hexdigest() != self.manifest["sha256"].get(member):
            raise self._damaged(f"its member {member} does not match its hash")
        return data

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills `buffer` from the file, which is faster than copying from a fresh mapping."""
        if os.preadv(self._file.fileno(), [buffer], offset) != len(buffer):
            raise self._damaged("it was cut short while loading")

    def plan(self, target: TargetEntry) -> Plan:
        return cast(Plan, json.loads(self.read(target["plan"])))

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "Artifact":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
