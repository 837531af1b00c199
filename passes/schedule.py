"""Chooses each kernel's schedule: a measured one if the target has it, and otherwise by rule from the shapes."""

import math
from dataclasses import replace

from tscompile.ir.graph import Graph, Kernel
from tscompile.ir.ops import expect
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import ITEM_BYTES, ceil_div
from tscompile.passes.fit import SMALLEST_SIDE, adapt
from tscompile.passes.gpu_matmuls import matmul_schedule
from tscompile.passes.operations import operation_schedule
from tscompile.passes.problems import (
    Attend,
    AttendLatent,
    AttendStep,
    Matmul,
    Operation,
    Problem,
    Recur,
    Reduce,
    Routing,
    power_of_two,
    problem_of,
)
from tscompile.targets import SMALL_STEP, Cpu, Gpu, Provider, Target


def register_rows(target: Cpu) -> int:
    """Two accumulators a row fill three quarters of the registers."""
    return target.registers * 3 // 8


def _cpu(problem: Problem, target: Cpu) -> Schedule:
    tile_rows = register_rows(target)
    match problem:
        case Matmul(rows=1):  # measured: 2 KiB is best on Zen 3, and 4 on Zen 5
            return Schedule("gemv", prefetch=target.lanes // 4)
        case Matmul(arithmetic="int8"):  # each sum is kept as an integer and as a float
            return Schedule("gemm", tile_rows // 2, prefetch=4)
        case Matmul():
            return Schedule("gemm", tile_rows, prefetch=4)
        case Attend(rows=1):
            return Schedule("split_attention", problem.group, splits=16)
        case Attend():
            return Schedule("flash_attention", tile_rows * max(4, ceil_div(problem.group, tile_rows)))
        case Recur():
            return Schedule("delta_rule")
        case AttendLatent(rows=1):
            return Schedule("latent_attention", problem.heads, splits=16)
        case AttendLatent():
            return Schedule("latent_attention", max(problem.heads, 64))
        case Routing():
            return Schedule("route")
        case Operation():
            return operation_schedule(problem, target)
        case Reduce():
            return Schedule("all_reduce")
    return Schedule("rows")


def _gpu_latent(problem: AttendLatent, target: Gpu) -> Schedule:
    """With few heads and tokens it is bound by memory, and otherwise by the tensor cores."""
    splits = 0 if problem.earlier else {1: 64, 16: 32, 64: 8, 256: 8}.get(problem.rows, 0)
    if problem.operand == "f32" or problem.rows == 1:
        return Schedule(
            "latent_attention", 16, 16 if problem.operand == "f32" else 32, warps=4, stages=3, splits=splits
        )
    if problem.heads <= 16 and problem.rows <= SMALL_STEP:
        return Schedule("latent_attention", 16, 64, warps=8, stages=3, splits=splits)
    if "warp_groups" in target.features and (problem.latent, problem.rotary, problem.operand) == (512, 64, "bf16"):
        return Schedule("pipelined_attention", 64, 64, warps=4, stages=3, splits=splits)
    return Schedule("latent_attention", 64, 64, warps=8, stages=2, splits=splits)


def _gpu_split_attention(problem: Attend, row_bytes: int, target: Gpu) -> Schedule:
    """Fewer KV heads need more splits to fill the chip, and more tokens fewer."""
    narrow = row_bytes <= 256
    if problem.rows == 1:
        m, n = 16, 64 if row_bytes <= 512 else 32
    elif problem.rows <= 16:
        m, n = 2 * problem.rows if narrow else 16, max(32, min(128, 32768 // row_bytes))
    else:
        m, n = (64, 64) if narrow else (16, 32)
    share, most = (1.5, 128) if problem.rows == 1 else (0.75, 32) if problem.rows <= 16 else (0.375, 16)
    splits = max(2, min(most, power_of_two(math.ceil(share * target.multiprocessors / problem.kv_heads))))
    return Schedule("split_attention", max(power_of_two(problem.group), m), n, warps=4, stages=2, splits=splits)


def _gpu_attention(problem: Attend, target: Gpu) -> Schedule:
    group = power_of_two(problem.group)
    row_bytes = power_of_two(problem.depth) * ITEM_BYTES[problem.operand]
    if problem.rows <= (SMALL_STEP if problem.budgeted else 256):
        return _gpu_split_attention(problem, row_bytes, target)
    if row_bytes > 256:
        return Schedule("flash_attention", max(group, 64), 32, warps=4, stages=2)
    if problem.rows >= 1024 and row_bytes == 256 and problem.operand != "f32":
        return Schedule("flash_attention", max(group, 128), 128, warps=8, stages=2)
    return Schedule("flash_attention", max(group, 64), 64, warps=4, stages=3)


def _gpu_delta(problem: Recur, target: Gpu) -> Schedule:
    """`n` is the tokens of a chunk. A batch has narrower programs, so that two share a multiprocessor."""
    roomy = target.shared_bytes >= 200 * 1024 and problem.activation != "f32"
    chunk = 0 if problem.rows == 1 else min(problem.rows, 64 if roomy else 16)
    warps = 8 if problem.rows == 1 and problem.state.key_dim * problem.state.value_dim > 8192 else 4
    return Schedule("delta_rule", n=chunk, warps=warps, stages=2 if roomy else 1)


def _gpu(problem: Problem, target: Gpu) -> Schedule:
    if 1 < problem.rows < SMALLEST_SIDE and not isinstance(problem, Matmul | Attend):
        problem = replace(problem, rows=SMALLEST_SIDE)
    match problem:
        case Matmul():
            return matmul_schedule(problem, target)
        case AttendLatent():
            return _gpu_latent(problem, target)
        case AttendStep():
            small = problem.operand == "f32" or problem.depth > 320
            return (
                Schedule("step_attention", 64, 32, warps=4, stages=2)
                if small
                else Schedule("step_attention", 128, 64, warps=8, stages=3)
            )
        case Routing():
            return Schedule("route", warps=1)
        case Reduce():
            return Schedule("all_reduce")
        case Attend():
            return _gpu_attention(problem, target)
        case Recur():
            return _gpu_delta(problem, target)
        case Operation():
            return operation_schedule(problem, target)
    n = power_of_two(problem.span)
    m = max(1, min(problem.rows // 16, 2048 // n))
    return Schedule("rows", m, n, warps=max(1, min(8 if n <= 8192 else 16, m * n // 512)))


def schedule_for(problem: Problem, target: Target) -> Schedule:
    if isinstance(target, Provider):
        return Schedule("provider")
    if measured := target.schedules.get(str(problem)):
        return measured
    if isinstance(problem, Matmul) and problem.arithmetic == "expand":
        return schedule_for(problem.unquantized(), target)
    if isinstance(target, Gpu):
        return adapt(_gpu(problem, target), problem, target)
    return _cpu(problem, expect(target, Cpu))


def choose_schedules(graph: Graph, target: Target, tokens: int) -> Graph:
    nodes = []
    for node in graph.nodes:
        schedule = schedule_for(problem_of(graph, node, tokens), target)
        nodes.append(replace(node, op=replace(expect(node.op, Kernel), schedule=schedule)))
    return replace(graph, nodes=tuple(nodes), notes=())
