"""Compiles Triton source to a cubin. It runs in worker processes, and needs no GPU."""

import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any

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


def compile_kernel(
    name: str, source: str, signature: dict[str, str], warps: int, stages: int, capability: int
) -> bytes:
    """One line of JSON with what a launch must know, then the cubin."""
    with tempfile.TemporaryDirectory() as folder:
        # Line information would put this folder's path into the code.
        os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1")
        import triton
        from triton.backends.compiler import GPUTarget

        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, (parameter, kind) in enumerate(signature.items())
            if kind.startswith("*") and parameter not in UNALIGNED
        }
        kernel = triton.compile(
            triton.compiler.ASTSource(load_function(source, name, Path(folder)), signature, attrs=aligned),
            target=GPUTarget("cuda", capability, 32),
            options={"num_warps": warps, "num_stages": stages},
        )
        about = kernel.metadata
        assert about.global_scratch_size == about.profile_scratch_size == 0, "tsrun passes no scratch memory"
        dtypes = [
            kind[len("tensordesc<") :].split("[")[0].replace("fp8e4nv", "i8").replace("fp", "f")
            for kind in signature.values()
            if "<" in kind
        ]
        maps = [
            {"dtype": dtype, "box": list(entry["block_size"]), "swizzle": entry["swizzle"]}
            for dtype, entry in zip(dtypes, about.tensordesc_meta or [], strict=True)
        ]
        header = {"threads": 32 * about.num_warps, "shared": about.shared, "tensor_maps": maps}
        return json.dumps(header).encode() + b"\n" + bytes(kernel.asm["cubin"])
