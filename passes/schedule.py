"""Chooses each kernel's schedule: a measured one if the target has it, and otherwise by rule from the shapes."""

import math
from dataclasses import replace

from tscompile.ir.graph import Graph, Kernel
from tscompile.ir.ops import expect
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import ITEM_BYTES, Weight, ceil_div
from tscompile.passes.fit import adapt
from tscompile.passes.operations import operation_schedule
from tscompile.passes.problems import (
    Attend,
    AttendLatent,
    AttendStep,
    BankedMatmul,
    Matmul,
    Operation,
    Problem,
    Recur,
    Reduce,
    Routing,
    power_of_two,
    problem_of,
    thread_columns,
)
from tscompile.targets import MAX_SEQUENCES, Cpu, Gpu, Provider, Target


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


def _gpu_gemv(problem: Matmul, target: Gpu) -> Schedule:
    """A program holds all of its weights in registers before its input is ready: about 16 loads a thread.

    Rounding the input costs each program the same, so quantized products take more rows and spread the columns instead.
    """
    per_warp = 32 * thread_columns(problem.weight)
    most_warps = 16 if problem.weight.quantization else 4 if problem.depth <= 8192 else 8
    warps = min(most_warps, power_of_two(ceil_div(problem.depth, per_warp)))
    n = max(2, power_of_two(ceil_div(16, ceil_div(problem.depth, warps * per_warp))))
    while n > 2 and problem.tiles(1, n) < 2 * target.multiprocessors:
        n //= 2
    return Schedule("gemv", n=n, warps=warps)


def _gpu_gemm(problem: Matmul, target: Gpu) -> Schedule:
    """The largest tile that still gives most multiprocessors work."""
    item = problem.item
    if problem.decodes:
        m = max(16, min(problem.rows, 128))
        n = next((n for n in (64, 32) if problem.tiles(m, n) >= 0.8 * target.multiprocessors), 16)
        k = max(32, min((512 if min(m, n) <= 32 else 256) // item, power_of_two(problem.depth)))
        few = 8 if problem.outputs and problem.can_be_skinny(target) else 0  # a prompt has just one
        return Schedule(
            "gemm",
            m,
            n,
            k,
            warps=8 if n == 32 and m == 64 and not problem.needs_one_warp_group else 4,
            stages=3,
            few=few,
        )
    if problem.rows <= MAX_SEQUENCES:
        shapes = [(max(64 if item == 1 else 16, problem.rows), n) for n in (64, 32, 16)]
    else:
        shapes = [(128, 256), (128, 128), (64, 128), (64, 64), (64, 32)][2 * (item == 4) :]
    enough = (shape for shape in shapes if problem.tiles(*shape) >= 0.8 * target.multiprocessors)
    m, n = next(enough, shapes[-1])
    k = (128 if m + n > 128 else 256 if m + n > 64 else 512) // item
    k = max(32, min(k, power_of_two(problem.depth)))
    stages = min(4, (target.shared_bytes if n == 256 else target.shared_bytes // 2) // ((m + n) * k * item))
    prefetch = 32 if problem.rows <= MAX_SEQUENCES and "tensor_maps" in target.features else 0
    return Schedule("gemm", m, n, k, warps=8 if m == 128 else 4, stages=stages, prefetch=prefetch)


def _gpu_banked(problem: BankedMatmul) -> Schedule:
    """A tile has room for somewhat more than the rows that a matrix gets on average."""
    m = max(16, min(power_of_two(math.ceil(1.2 * problem.passes[1])), 64 if problem.item == 4 else 128))
    n = (
        64
        if m < 64 or problem.needs_one_warp_group
        else 256
        if m == 128 and (problem.depth > 512 or problem.decodes)
        else 128
    )
    n, k = (
        math.gcd(problem.height, n),
        max(32, min((256 if m < 64 else 128) // problem.item, power_of_two(problem.depth))),
    )
    return Schedule(
        "gemm", m, n, k, warps=8 if m * n >= 128 * 128 else 4, stages=3 if problem.decodes or m == n == 128 else 4
    )


def _gpu_latent(problem: AttendLatent, target: Gpu) -> Schedule:
    """With few heads and tokens it is bound by memory, and otherwise by the tensor cores."""
    splits = {1: 64, 16: 32, 64: 8}.get(problem.rows, 0)
    if problem.operand == "f32" or problem.rows == 1:
        return Schedule(
            "latent_attention", 16, 16 if problem.operand == "f32" else 32, warps=4, stages=3, splits=splits
        )
    if problem.heads <= 16 and splits:
        return Schedule("latent_attention", 16, 64, warps=8, stages=3, splits=splits)
    if "warp_groups" in target.features and (problem.latent, problem.rotary, problem.operand) == (512, 64, "bf16"):
        return Schedule("pipelined_attention", 64, 64, warps=4, stages=3, splits=splits)
    return Schedule("latent_attention", 64, 64, warps=8, stages=2, splits=splits)


def skinny_schedule(weight: Weight) -> Schedule:
    """A thread requests `stages` parts of the depth at once. Decoding leaves registers for only eight rows."""
    parts = ceil_div(weight.shape[1], 4 * thread_columns(weight))
    warps = min(8 if parts >= 64 and weight.shape[0] < 65536 else 4, power_of_two(ceil_div(parts, 4)))
    if weight.quantization:
        return Schedule("skinny", 8, 16, warps=warps, stages=4 if warps == 8 else 8)
    return Schedule("skinny", 16, 16, warps=warps, stages=8)


def _gpu_attention(problem: Attend, target: Gpu) -> Schedule:
    group = power_of_two(problem.group)
    row_bytes = power_of_two(problem.depth) * ITEM_BYTES[problem.operand]
    if problem.rows <= MAX_SEQUENCES:
        splits = power_of_two(ceil_div(target.multiprocessors * (2 if problem.rows == 1 else 1), problem.kv_heads))
        splits = max(2, min(splits, {1: 32, 16: 16}.get(problem.rows, 8)))
        m = max(group, 64 if problem.rows > 16 and row_bytes <= 256 else 16)
        return Schedule("split_attention", m, 64 if row_bytes <= 256 else 32, warps=4, stages=2, splits=splits)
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
    match problem:
        case Matmul() if problem.is_skinny(target):
            return skinny_schedule(problem.weight)
        case BankedMatmul() if problem.rows > 1:
            return _gpu_banked(problem)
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
        case Matmul():
            return _gpu_gemv(problem, target) if problem.rows == 1 else _gpu_gemm(problem, target)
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
