"""The runtime of a package, as a tar file: Python, tsrun and the libraries that tsrun imports."""

import logging
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import tsrun
from tscompile.codegen import cache
from tscompile.errors import BuildError
from tscompile.packaging import conda, tar
from tscompile.packaging.pins import PINS

log = logging.getLogger("tscompile")

VERSION = "3.14"
PYTHON, LIBRARY = f"bin/python{VERSION}", f"lib/python{VERSION}"
ARGUMENTS = ("-I", "-X", "utf8", "-m", "tsrun.packaged")  # -I: nothing of the host's Python can get in
GLIBC = 28  # the newest 2.x that a wheel may need
TSRUN = Path(tsrun.__file__).parent
CONTENT = {
    "python": (PYTHON, LIBRARY),
    "libffi": ("lib/libffi.so.?",),
    "libzlib": ("lib/libz.so.1",),
    "libmpdec": ("lib/libmpdec.so.?",),
    "openssl": ("lib/libssl.so.?", "lib/libcrypto.so.?"),
    "readline": ("lib/libreadline.so.?",),
    "ncurses": ("lib/libtinfo*.so.?",),
    "libgcc": ("lib/libgcc_s.so.1",),
    "libstdcxx": ("lib/libstdc++.so.6",),
}
UNUSED = (
    *("config-*", "curses", "ensurepip", "idlelib", "pydoc_data", "sqlite3", "test", "tkinter", "turtle*", "venv"),
    *(
        f"lib-dynload/{name}*"
        for name in ("_bz2", "_curses", "_lzma", "_sqlite", "_test", "_tk", "_uuid", "_zstd", "*xx")
    ),
    *(f"site-packages/{name}" for name in ("bin", "numpy/f2py", "numpy/_core/include", "*/RECORD", "**/tests")),
    *("**/__pycache__", "**/*.pyi", "**/*.a"),
)


def identity(machine: str) -> str:
    """Changes with anything that goes into a package, apart from its model."""
    sources = [*TSRUN.rglob("*.py"), *(path for path in Path(__file__).parent.iterdir() if path.is_file())]
    return cache.digest(machine, sorted(path.read_bytes() for path in sources))


def pip(machine: str) -> list[str]:
    """The start of a command that installs wheels for a package's Python."""
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC + 1))]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", f"--python-version={VERSION}"]
    return command + [f"--platform={platform}_{machine}" for platform in platforms]


def _install_wheels(machine: str, folder: Path, scratch: Path) -> None:
    (pinned := scratch / "requirements.txt").write_text("\n".join(PINS[machine]["wheels"]))
    command = [*pip(machine), "--no-deps", "--no-compile", f"--target={folder}", f"--requirement={pinned}"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        cause = " ".join(result.stderr[max(0, result.stderr.find("ERROR")) :].split())[:400]
        raise BuildError(f"pip did not supply the wheels for {machine}: {cause} Check the connection and pip's index.")


def _strip(path: Path) -> None:
    """Cuts an ELF file of any 64-bit processor after its last segment. Debugging data is 80% of Python's."""
    with path.open("r+b") as file:
        if (header := file.read(64)).startswith(b"\x7fELF\x02\x01"):
            table, size, count = struct.unpack("<32xQ14xHH6x", header)
            file.seek(table)
            file.truncate(max(map(sum, struct.iter_unpack("<8xQ16xQ16x", file.read(size * count)))))
            file.seek(0)
            file.write(header[:40] + bytes(8) + header[48:60] + bytes(4))  # no sections


def _compile(library: Path, scratch: Path) -> None:
    """Replaces sources with bytecode, which the same release of Python makes alike on every processor."""
    for name, patterns in CONTENT.items():
        conda.install(os.uname().machine, name, scratch, *patterns)
    options = ["-q", "-b", "--invalidation-mode=unchecked-hash", "-s", str(library)]
    environment = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
    subprocess.run([scratch / PYTHON, "-Ps", "-m", "compileall", *options, library], env=environment, check=True)
    for source in library.rglob("*.py"):
        source.unlink()


def _assemble(machine: str) -> bytes:
    log.info(f"Assembling the runtime for {machine}")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        for name, patterns in CONTENT.items():
            conda.install(machine, name, root, *patterns)
        library = root / LIBRARY
        _install_wheels(machine, library / "site-packages", Path(scratch))
        shutil.copytree(TSRUN, library / "site-packages/tsrun")
        for pattern in UNUSED:
            for path in list(library.glob(pattern)):
                if path.exists():
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)
        for path in (root / PYTHON, *root.glob("lib/*.so*"), *library.glob("lib-dynload/*.so")):
            _strip(path)
        _compile(library, Path(scratch, "host"))
        return tar.of_folder(root, "tsrun")


def archive(machine: str) -> bytes:
    """Its one top folder is `tsrun`."""
    return cache.fetch(key := identity(machine)) or cache.store(key, _assemble(machine))
