"""The CPU back end: kernels built with TVM, linked into one shared library."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from tscompile.codegen import cache
from tscompile.codegen.backend import Backend, Frame, Progress
from tscompile.codegen.spec import Spec
from tscompile.errors import BuildError
from tscompile.ir import types
from tscompile.passes import memory, schedule
from tscompile.targets import Cpu
from tsrun import step
from tsrun.devices.cpu import POOL_KERNEL
from tsrun.schema import KernelEntry, Launch

LARGEST_PAGE = 65536  # Arm servers' kernels often have pages of this size, and Loongson's have 16 KiB
LINK = ["ld.lld", "-shared", "-z", "noexecstack", "-z", f"max-page-size={LARGEST_PAGE}"]


def _generator_digest() -> str:
    """Covers the code that writes kernels, so that a cache hit needs no import of TVM."""
    here = Path(__file__).parent
    sources = [
        *sorted(here.glob("*.py")),
        *sorted(here.parent.glob("*.py")),
        *(Path(str(module.__file__)) for module in (types, memory, schedule, step)),
    ]
    return cache.digest(version("apache-tvm"), *(path.read_bytes() for path in sources))


def run_tool(command: list[str], inputs: dict[str, bytes]) -> bytes:
    """The file that one of ziglang's LLVM tools makes from some named files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in inputs.items():
            (Path(folder) / name).write_bytes(data)
        arguments = [sys.executable, "-m", "ziglang", *command, "-o", "output", *inputs]
        result = subprocess.run(arguments, cwd=folder, capture_output=True)
        if result.returncode:
            said = result.stderr.decode(errors="replace")
            raise BuildError(f"{command[0]} failed: {said} Reinstall the ziglang package.")
        return (Path(folder) / "output").read_bytes()


class CpuBackend(Backend):
    target: Cpu

    def __init__(self, target: Cpu) -> None:
        self.target = target
        self.symbols: dict[Spec, str] = {}

    def launches(self, frame: Frame) -> list[Launch]:
        launches: list[Launch] = []
        for index, node in enumerate(frame.graph.nodes):
            spec = Spec.of(frame.graph, node)
            if spec not in self.symbols:
                self.symbols[spec] = f"{spec.kernel.title}_{cache.digest(spec.describe())[:12]}"
            arguments = list(frame.arguments(node, spec).values())
            launches.append({"kernel": self.symbols[spec], "grid": [], "arguments": arguments, "node": index})
        return launches

    def compile(self, progress: Progress) -> tuple[dict[str, KernelEntry], dict[str, bytes]]:
        specs: dict[str, Spec | None] = {POOL_KERNEL: None} | {symbol: spec for spec, symbol in self.symbols.items()}
        context = (_generator_digest(), replace(self.target, summary="", checked="compiled only"))
        objects = {}
        for done, (symbol, spec) in enumerate(specs.items(), 1):
            key = cache.digest(context, symbol, spec and spec.describe())
            if (code := cache.fetch(key)) is None:
                from tscompile.codegen.cpu.compiler import compile_object

                code = cache.store(key, compile_object(symbol, spec, self.target))
            objects[f"{symbol}.o"] = code
            progress(done, len(specs))
        member = f"code/{self.target.name}.so"
        kernels: dict[str, KernelEntry] = {
            symbol: {
                "name": spec.kernel.title if spec else symbol,
                "schedule": str(spec.schedule) if spec else "",
                "code": member,
            }
            for symbol, spec in specs.items()
        }
        return kernels, {member: run_tool(LINK, objects)}
