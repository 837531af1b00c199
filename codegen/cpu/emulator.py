"""Runs a CPU target's machine code under qemu-user, in memory shared with tsrun's own device."""

import io
import mmap
import os
import shutil
import signal
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection
from numpy.typing import NDArray

from tscompile.codegen.cpu import LARGEST_PAGE, guest
from tscompile.errors import BuildError
from tscompile.ir.ops import expect
from tscompile.ir.types import round_up
from tscompile.targets import Cpu, every
from tsrun.artifact import Artifact
from tsrun.devices import cpu_shortfall
from tsrun.devices.cpu import Cores, CpuDevice, memory_file
from tsrun.devices.quota import default_threads
from tsrun.errors import HardwareError
from tsrun.schema import TargetEntry

STACK_BYTES = 8 << 20
NEEDS = "Install qemu-user, version 10 or later."


def _symbols(file: ELFFile) -> dict[str, int]:
    table = expect(file.get_section_by_name(".symtab"), SymbolTableSection)
    return {symbol.name: symbol["st_value"] for symbol in table.iter_symbols() if symbol["st_shndx"] != "SHN_UNDEF"}


class EmulatedCores(Cores):
    def __init__(self, qemu: str, target: Cpu, artifact: Artifact, code: str) -> None:
        library, program = ELFFile(io.BytesIO(artifact.read(code))), guest.program(target.requires["machine"])
        self._folder, self._memory = tempfile.TemporaryDirectory(), io.FileIO(memory_file("guest"), "r+")
        path, self._log = Path(self._folder.name, "guest"), Path(self._folder.name, "log")
        path.write_bytes(program)
        path.chmod(0o700)
        with self._log.open("wb") as log, artifact.path.open("rb") as file:
            self._process = subprocess.Popen(
                [qemu, "-cpu", target.qemu_cpu, path],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder.name,  # where qemu leaves a core file
                pass_fds=(self._memory.fileno(), file.fileno()),
            )
            self._functions = _symbols(ELFFile(io.BytesIO(program)))
            self._spans: list[tuple[NDArray[np.uint8], int]] = []  # memory, and its address in the guest
            self._share(np.frombuffer(artifact.mapping, np.uint8), mmap.PROT_READ, file.fileno(), 0)
        self._load(library)

    def _call(self, name: str, *arguments: int) -> int:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(struct.pack("<8q", self._functions[name], *(*arguments, *[0] * 7)[:7]))
        if not (reply := self._process.stdout.read(8)):
            status, said = self._process.wait(), self._log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise HardwareError(f"qemu stopped ({cause}): {said or 'it gave no reason'}. {NEEDS}")
        result = int.from_bytes(reply, "little", signed=True)
        if result < 0:
            raise HardwareError(f"the emulated program was refused memory or a thread: {os.strerror(-result)}.")
        return result

    def _share(self, memory: NDArray[np.uint8], protection: int, file: int, offset: int) -> NDArray[np.uint8]:
        self._spans.append((memory, self._call("ts_map", len(memory), protection, mmap.MAP_SHARED, file, offset)))
        return memory

    def reserve(self, size: int, protection: int = mmap.PROT_READ | mmap.PROT_WRITE) -> NDArray[np.uint8]:
        file, offset = self._memory.fileno(), round_up(self._memory.seek(0, os.SEEK_END), LARGEST_PAGE)
        self._memory.truncate(offset + size)
        return self._share(np.frombuffer(mmap.mmap(file, size, offset=offset), np.uint8), protection, file, offset)

    def address(self, memory: NDArray[np.uint8]) -> int:
        places = ((memory.ctypes.data - span.ctypes.data, len(span), base) for span, base in self._spans)
        return next(base + offset for offset, size, base in places if 0 <= offset < size)

    def _load(self, library: ELFFile) -> None:
        """Does the dynamic loader's work. Each relocation in a library of kernels is a function's address."""
        segments = list(library.iter_segments("PT_LOAD"))
        size = max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments)
        image = self.reserve(size, mmap.PROT_READ | mmap.PROT_EXEC)
        for segment in segments:
            image.data[segment["p_vaddr"] :][: segment["p_filesz"]] = segment.data()
        self._functions |= {name: self.address(image) + offset for name, offset in _symbols(library).items()}
        imports = expect(library.get_section_by_name(".dynsym"), SymbolTableSection)
        for section in library.iter_sections("SHT_RELA"):
            for relocation in expect(section, RelocationSection).iter_relocations():
                if (name := imports.get_symbol(relocation["r_info_sym"]).name) not in self._functions:
                    raise BuildError(f"the kernels call the C library's {name}, which is not emulated. Build again.")
                struct.pack_into("<q", image.data, relocation["r_offset"], self._functions[name])

    def function(self, name: str) -> int:
        return self._functions[name]

    def start(self, pool: int, threads: int) -> None:
        self._team = pool, threads
        for thread in range(1, threads):
            stack = self.address(self.reserve(STACK_BYTES)) + STACK_BYTES - 4096
            self._call("ts_spawn", stack, self._functions["pool_work"], pool, thread, threads)

    def run(self, table: int) -> None:
        self._call("pool_run", self._team[0], table, self._team[1])

    def stop(self) -> None:
        with self._folder, self._memory, self._process:
            self._process.kill()
        self._spans.clear()


def open_emulated(artifact: Artifact, entry: TargetEntry, threads: int | None = None) -> tuple[CpuDevice, str]:
    """A device for the target, and what that executes. It has several threads, so that the barriers are run too."""
    target, threads = every().get(entry["name"]), threads or max(2, default_threads())
    if not (isinstance(target, Cpu) and target.qemu_cpu):
        if shortfall := cpu_shortfall(entry["requires"]):
            raise BuildError(f"qemu has no model of {entry['name']}, which {shortfall}. Verify it on such a machine.")
        return CpuDevice(artifact, entry, threads), "its machine code, on this processor"
    name = f"qemu-{entry['requires']['machine']}"
    if not (qemu := shutil.which(name) or shutil.which(f"{name}-static")):
        raise BuildError(f"emulating {target.name} needs {name}, which is not on the PATH. {NEEDS}")
    executed = (
        f"its machine code, launch plan and weights, on {threads} threads under `{name} -cpu {target.qemu_cpu}`. "
        "tsrun's Python ran on this machine, and the chip's memory ordering and C library were not emulated"
    )
    return CpuDevice(artifact, entry, threads, partial(EmulatedCores, qemu, target)), executed
