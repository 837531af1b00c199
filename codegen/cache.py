"""The kernel cache: compiled code stored under the hash of everything that went into it."""

import hashlib
import os
from pathlib import Path

from tscompile.outputs import replacing


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _path(key: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tscompile"
    return Path(os.environ.get("TSCOMPILE_CACHE") or default) / key[:2] / key


def fetch(key: str) -> bytes | None:
    """A damaged entry counts as absent."""
    path = _path(key)
    entry = path.read_bytes() if path.exists() else b""
    return entry[32:] if entry[:32] == hashlib.sha256(entry[32:]).digest() else None


def store(key: str, data: bytes) -> bytes:
    path = _path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(hashlib.sha256(data).digest() + data)
    return data
