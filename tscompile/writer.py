"""Writes the container that `tsrun.artifact` reads."""

import hashlib
import json
import struct
import zipfile
from collections.abc import Iterable
from types import TracebackType
from typing import IO

from tsrun.artifact import LOCAL_HEADER, MEMBER_ALIGNMENT
from tsrun.schema import MANIFEST, Manifest

ZIP64_FIELD = 20  # bytes that zipfile appends to each local header
PADDING_FIELD = 0xD935  # the id that Android's zipalign uses for the same purpose


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class ArtifactWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._archive = file, zipfile.ZipFile(file, "w")
        self.sha256: dict[str, str] = {}

    def add(self, name: str, data: bytes) -> None:
        self.add_pieces(name, [data])

    def add_pieces(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """A name that is already there is skipped: targets share members."""
        if name in self.sha256:
            return
        digest = hashlib.sha256()
        info = zipfile.ZipInfo(name)  # dated 1980, so that builds repeat
        padding = -(self._file.tell() + LOCAL_HEADER.size + len(name) + 4 + ZIP64_FIELD) % MEMBER_ALIGNMENT
        info.extra = struct.pack("<HH", PADDING_FIELD, padding) + bytes(padding)
        with self._archive.open(info, "w", force_zip64=True) as member:
            for piece in pieces:
                digest.update(piece)
                member.write(piece)
        self.sha256[name] = digest.hexdigest()
        info.extra = b""  # the central directory needs no padding

    def finish(self, manifest: Manifest) -> None:
        self.add(MANIFEST, to_json(manifest))

    def __enter__(self) -> "ArtifactWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._archive.close()
