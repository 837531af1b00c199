"""Compiles one kernel, or the thread pool, to an object file."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tscompile.codegen.backend import parameter_dtypes
from tscompile.codegen.cpu import (
    all_reduce,
    attention,
    banked,
    compressed,
    delta,
    isa,
    latent,
    linear,
    pool,
    route,
    rows,
    selection,
    streams,
    tir,
    vectors,
)
from tscompile.codegen.spec import Spec
from tscompile.ir.ops import Banked, require
from tscompile.targets import Cpu
from tsrun.devices.cpu import MOST_ARGUMENTS

EMITTERS = {
    "rows": rows.emit,
    "gemv": linear.emit,
    "gemm": linear.emit,
    "split_attention": attention.emit,
    "flash_attention": attention.emit,
    "delta_rule": delta.emit,
    "latent_attention": latent.emit,
    "route": route.emit,
    "hyper_connection": streams.emit,
    "pool": compressed.emit_pool,
    "select": selection.emit,
    "sparse_attention": compressed.emit_attention,
    "all_reduce": all_reduce.emit,
}


def _kernel(symbol: str, spec: Spec, target: Cpu) -> Any:
    def body(values: dict[str, Any]) -> None:
        is_banked, team = spec.kernel.anchor and isinstance(spec.anchor.op, Banked), pool.Team(values)
        (banked.emit if is_banked else EMITTERS[spec.schedule.algorithm])(rows.Context(spec, target, values, team))
        team.close()

    pointers = parameter_dtypes(spec)
    require(len(pointers) <= MOST_ARGUMENTS, f"{symbol} has more arguments than the pool passes")
    prelude = vectors.prelude(target) + all_reduce.PRELUDE * ("world" in pointers)
    return tir.function(symbol, pool.KERNEL_PARAMETERS | pointers, prelude, body)


def compile_object(symbol: str, spec: Spec | None, target: Cpu) -> bytes:
    return compile_functions(lambda: [_kernel(symbol, spec, target)] if spec else pool.functions(), target)


def compile_functions(write: Callable[[], list[Any]], target: Cpu) -> bytes:
    settings = {"kind": "llvm", "mtriple": target.triple, "mcpu": target.llvm_cpu, "mattr": [*target.llvm_features]}
    with tvm.target.Target(settings | isa.of(target.triple).settings) as machine:
        functions = write()
    module = tvm.IRModule({str(f.attrs["global_symbol"]): f.with_attr("target", machine) for f in functions})
    # Leaving out TVM's packed calling convention keeps the C ABI, so nothing of TVM is needed at run time.
    lowering = [tirx.transform.FlattenBuffer(), tirx.transform.LowerIntrin()]
    module = tvm.ir.transform.Sequential(lowering)(module)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.o"
        tvm.get_global_func("target.build.llvm")(module, machine).write_to_file(str(path))
        return path.read_bytes()
