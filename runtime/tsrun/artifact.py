"""Reads a `.tsa` file: an uncompressed ZIP whose members are page-aligned, so they can be used in place."""

import hashlib
import json
import mmap
import os
import struct
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, cast, get_args, get_origin, is_typeddict

from tsrun.errors import ArtifactError
from tsrun.schema import FORMAT_VERSION, LATEST_FORMAT_VERSION, MANIFEST, Manifest, Plan, TargetEntry

MEMBER_ALIGNMENT = 4096
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
# What zipfile and json raise on damage.
UNREADABLE = (
    zipfile.BadZipFile,
    struct.error,
    LookupError,
    ValueError,
    TypeError,
    ArithmeticError,
    OSError,
    EOFError,
    RuntimeError,
)


def _conforms(value: Any, kind: Any) -> bool:
    """Whether JSON data has the fields that a type of the schema requires, down to the lists and mappings in them."""
    if is_typeddict(kind):
        fields = ((name, kind.__annotations__[name]) for name in kind.__required_keys__)
        return isinstance(value, dict) and all(
            name in value and _conforms(value[name], inner) for name, inner in fields
        )
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_conforms(item, get_args(kind)[0]) for item in value)
    outer = get_origin(kind) or kind
    return outer not in (str, int, bool, dict) or isinstance(value, outer)


class Artifact:
    """An open artifact. The mapping keeps its contents alive even if a new build replaces the file."""

    def __init__(self, path: str | os.PathLike[str], rank: int | None = None) -> None:
        self.path, self.rank = Path(path), rank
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
                if self._members[MANIFEST].compress_type != zipfile.ZIP_STORED:
                    raise self._damaged("its manifest was compressed")
                self.manifest = cast(Manifest, json.loads(archive.read(MANIFEST)))
            version = int(self.manifest["format"])
        except UNREADABLE as error:
            raise self._damaged(f"it is truncated or is not an artifact ({error})") from None
        if version not in (FORMAT_VERSION, LATEST_FORMAT_VERSION):
            raise ArtifactError(
                f"{self.path} has format version {version}, and this tsrun reads up to {LATEST_FORMAT_VERSION}. "
                "Upgrade tsrun, or build the model again with this release."
            )
        if not _conforms(self.manifest, Manifest) or ("ranks" in self.manifest and version == FORMAT_VERSION):
            raise self._damaged("its manifest is incomplete")
        self.mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def _damaged(self, cause: str) -> ArtifactError:
        return ArtifactError(f"cannot use {self.path}: {cause}. Copy it again, or rebuild it with `tscompile build`.")

    def __contains__(self, member: str) -> bool:
        return member in self.manifest["sha256"]

    def span(self, member: str) -> tuple[int, int]:
        """The offset and size of a member's bytes in the file."""
        try:
            info = self._members[member]
            name_size, extra_size = LOCAL_HEADER.unpack_from(self.mapping, info.header_offset)
        except UNREADABLE:
            raise self._damaged(f"its member {member} is missing") from None
        start = info.header_offset + LOCAL_HEADER.size
        if info.header_offset < 0 or self.mapping[start : start + name_size] != member.encode():
            raise self._damaged(f"its member {member} is not where its directory says")
        offset = start + name_size + extra_size
        if info.compress_type != zipfile.ZIP_STORED or offset % MEMBER_ALIGNMENT or offset + info.file_size > self.size:
            raise self._damaged(f"its member {member} was moved, compressed or cut short")
        return offset, info.file_size

    @property
    def size(self) -> int:
        return len(self.mapping)

    def read(self, member: str) -> bytes:
        """A member's bytes, checked against the manifest's hash."""
        offset, size = self.span(member)
        data, lead = self.mapping[offset : offset + size], offset % mmap.PAGESIZE
        with suppress(OSError):  # only the copy need stay resident, but locked pages cannot be dropped
            self.mapping.madvise(mmap.MADV_DONTNEED, offset - lead, size + lead)
        self._check_hash(member, data)
        return data

    def _check_hash(self, member: str, data: bytes | memoryview) -> None:
        if hashlib.sha256(data).hexdigest() != self.manifest["sha256"].get(member):
            raise self._damaged(f"its member {member} does not match its hash")

    def check(self) -> None:
        """Checks every member against its hash, including the weights, which a load does not."""
        for member in self.manifest["sha256"]:
            offset, size = self.span(member)
            self._check_hash(member, memoryview(self.mapping)[offset : offset + size])

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills `buffer` from the file, which is faster than copying from a fresh mapping."""
        if os.preadv(self._file.fileno(), [buffer], offset) != len(buffer):
            raise self._damaged("it was cut short while loading")

    def plan(self, target: TargetEntry, rank: int | None = None) -> Plan:
        """With the weights of a rank: by default, the one that it was opened for."""
        plan = cast(Plan, json.loads(self.read(target["plan"])))
        for weight in plan["weights"].values():
            if "members" in weight:
                weight["member"] = weight["members"][rank or self.rank or 0]
        return plan

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> "Artifact":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
