"""Compiles Triton source to machine code. It runs in worker processes, and needs no GPU."""

import importlib.util
import json
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

UNALIGNED = ("count", "ticket")  # single words of the step; every other pointer is aligned to 16 bytes


def load_function(source: str, name: str, folder: Path) -> Any:
    """Triton reads a kernel's text from its file, so the source must be in one."""
    path = folder / "kernel.py"
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location("kernel", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


class Chip(NamedTuple):
    """What Triton needs of a target."""

    backend: str
    architecture: int | str
    lanes: int
    code: str


def _usage(kernel: Any, folder: Path) -> dict[str, int]:
    """The bytes of stack that a thread needs, and for a cubin the first driver of the CUDA release that made it."""
    if "cubin" not in kernel.asm:
        stack = re.search(r"private_segment_fixed_size (\d+)", kernel.asm.get("amdgcn", ""))
        return {"spilled": int(stack[1]) if stack else 0}
    from triton import knobs
    from triton.backends.nvidia.compiler import get_ptxas

    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    release = get_ptxas(kernel.metadata.target.arch).version
    return {"spilled": int(re.findall(r"STACK:(\d+)", usage)[0]), "driver": 1000 * int(release.partition(".")[0])}


def _source(function: Any, signature: dict[str, str], attributes: Any) -> Any:
    """Gluon wants each tensor map's layout in its type, which a kernel's file gives as SWIZZLED."""
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    if not function.is_gluon():
        return ASTSource(function, signature, attrs=attributes)
    ending = f"],{function.__globals__['SWIZZLED'].value!r}>"
    return GluonASTSource(
        function, {name: kind.replace("]>", ending) for name, kind in signature.items()}, attrs=attributes
    )


def compile_kernel(name: str, source: str, signature: dict[str, str], warps: int, stages: int, chip: Chip) -> bytes:
    """One line of JSON with what a launch must know, then the code."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # Line information would put this folder's path into the code.
        os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1")
        import triton
        from triton.backends.compiler import GPUTarget

        if chip.architecture == 90:  # Triton would assemble with CUDA 13, whose code drivers before 580 refuse
            stack.enter_context(triton.knobs.nvidia.scope())
            triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, (parameter, kind) in enumerate(signature.items())
            if kind.startswith("*") and parameter not in UNALIGNED
        }
        kernel = triton.compile(
            _source(load_function(source, name, Path(folder)), signature, aligned),
            target=GPUTarget(chip.backend, chip.architecture, chip.lanes),
            options={
                "num_warps": max(1, 32 * warps // chip.lanes),
                "num_stages": stages,
                "enable_fp_fusion": True,
                "supported_fp8_dtypes": ("fp8e4nv", "fp8e4b8"),  # as storage: the primitives know who can convert them
            },
        )
        about = kernel.metadata
        assert not (getattr(about, "global_scratch_size", 0) or about.profile_scratch_size), "tsrun passes no scratch"
        dtypes = [
            kind[len("tensordesc<") :].split("[")[0].replace("fp8e4nv", "i8").replace("fp", "f")
            for kind in signature.values()
            if "<" in kind
        ]
        maps = [
            {"dtype": dtype, "box": list(entry["block_size"]), "swizzle": entry["swizzle"]}
            for dtype, entry in zip(dtypes, about.tensordesc_meta if dtypes else [], strict=True)
        ]
        header = {"threads": chip.lanes * about.num_warps, "shared": about.shared, "tensor_maps": maps}
        code = kernel.asm[chip.code]
        ending = code.encode() if isinstance(code, str) else bytes(code)
        return json.dumps(header | _usage(kernel, Path(folder))).encode() + b"\n" + ending
