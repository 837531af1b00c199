"""A sum over the ranks on a CPU, by MPI. One thread calls it, and yields its core while other ranks are late."""

from tscompile.codegen.cpu import tir
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.tir import Memory
from tscompile.ir.types import Tensor
from tsrun.devices.cpu import WORLD_WORDS

# A handle is an int in MPICH and a pointer in Open MPI. Either is passed in one register.
_LOADS = "".join(
    f"  %{name}.at = getelementptr i64, ptr %world, i32 {place}\n  %{name} = load ptr, ptr %{name}.at\n"
    for place, name in enumerate(WORLD_WORDS)
)
PRELUDE = f"""
define i32 @ts_start_sum(ptr %world, ptr %terms, ptr %sums, i32 %count, ptr %request) alwaysinline {{
{_LOADS}
  %status = call i32 %MPI_Iallreduce(
    ptr %terms, ptr %sums, i32 signext %count, ptr %FLOAT, ptr %SUM, ptr %COMM_WORLD, ptr %request)
  ret i32 %status
}}
define i32 @ts_summed(ptr %world, ptr %request, ptr %flag, ptr %outcome) alwaysinline {{
{_LOADS}
  %status = call i32 %MPI_Test(ptr %request, ptr %flag, ptr %outcome)
  %done = load i32, ptr %flag
  ret i32 %done
}}
"""


def emit(context: Context) -> None:
    """The rows' padding is summed too, so that they are one block."""
    node, memory = context.spec.anchor, context.memory
    terms, sums, world = (memory[name].address(0) for name in (*node.inputs, *node.outputs, "world"))
    with context.team.phase(), tir.when(context.team.part == 0):
        request, flag, outcome = (Memory.on_stack(8, "i64").address(0) for _ in range(3))
        count = memory["count"].load(0) * context.spec.type(node.inputs[0], Tensor).stride
        tir.execute("ts_start_sum", world, terms, sums, count, request)
        with tir.repeat_while(tir.extern("int32", "ts_summed", world, request, flag, outcome) == 0):
            tir.execute("sched_yield")
