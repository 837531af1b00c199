"""The Python, its libraries and the glibc of a package: conda-forge's builds."""

import hashlib
import os
import shutil
import tempfile
import urllib.request
from base64 import b64encode
from http.client import HTTPException, InvalidURL
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from tscompile.codegen import cache
from tscompile.errors import BuildError
from tscompile.packaging.pins import PINS


def _request(address: str) -> urllib.request.Request:
    """urllib would take a user's name and password for part of the host's name."""
    parts = urlsplit(address)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote_to_bytes(login)).decode()}")
    return request


def _download(file: str, sha256: str) -> bytes:
    from rattler import Channel

    remedy = "Check the connection, or set TSCOMPILE_CONDA_CHANNEL to the address of a mirror of conda-forge."
    channel = os.environ.get("TSCOMPILE_CONDA_CHANNEL") or Channel("conda-forge").base_url
    try:
        with urllib.request.urlopen(_request(f"{channel.rstrip('/')}/{file}"), timeout=60) as response:
            data: bytes = response.read()
    except (ValueError, InvalidURL):  # their messages repeat the address, which may hold a token
        raise BuildError("TSCOMPILE_CONDA_CHANNEL is not an address. Give one such as https://HOST/PATH.") from None
    except (OSError, HTTPException) as error:
        raise BuildError(f"cannot download {file}: {error}. {remedy}") from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise BuildError(f"the download of {file} does not match its pinned hash. {remedy}")
    return data


def install(machine: str, name: str, root: Path, *patterns: str, within: str = ".") -> None:
    """Copies what the patterns match, and the licences, from one package to `root`. Links become files."""
    from rattler.package_streaming import extract

    pin = PINS[machine]["conda"][name]
    with tempfile.TemporaryDirectory() as scratch:
        archive, content = Path(scratch, Path(pin["file"]).name), Path(scratch, "content")
        archive.write_bytes(cache.fetch(pin["sha256"]) or cache.store(pin["sha256"], _download(**pin)))
        extract(archive, content)
        top = content / within
        places = {path: root / path.relative_to(top) for pattern in patterns for path in top.glob(pattern)}
        places |= dict.fromkeys(content.glob("[is]*/licenses"), root / "licences" / name)
        for source, place in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, place, dirs_exist_ok=True, ignore_dangling_symlinks=True)
            else:
                shutil.copy(source, place)
