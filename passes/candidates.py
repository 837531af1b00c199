"""The schedules that are worth measuring for a problem on a GPU."""

from dataclasses import replace

from tscompile.ir.schedule import Schedule
from tscompile.ir.types import ceil_div
from tscompile.passes.fit import adapt
from tscompile.passes.problems import Attend, AttendStep, BankedMatmul, Matmul, Problem, thread_columns
from tscompile.passes.schedule import schedule_for
from tscompile.targets import SMALL_STEP, Gpu

# m, n, bytes of k, warps, stages, resident
LARGE_TILES = (
    *((128, 256, 128, 8, 4, 0), (128, 256, 128, 8, 3, 1), (128, 256, 128, 8, 4, 1), (256, 128, 128, 8, 4, 0)),
    *((128, 128, 128, 8, 3, 0), (128, 128, 128, 4, 3, 0), (128, 128, 128, 8, 5, 1), (128, 128, 128, 4, 4, 1)),
    *((64, 256, 128, 4, 2, 0), (64, 128, 128, 4, 4, 0), (64, 64, 256, 4, 3, 0), (64, 32, 256, 4, 4, 0)),
)


def _gemv(problem: Matmul, held: Schedule) -> list[Schedule]:
    options = []
    for warps in (1, 2, 4, 8, 16):
        chunk = warps * 32 * thread_columns(problem.weight)
        for n in (2, 4, 8, 16, 32):
            if (
                chunk < 2 * problem.depth and 16 <= 4 * n * ceil_div(problem.depth, chunk) <= 144
            ):  # registers of weights
                options.append(replace(held, n=n, warps=warps))
    return options


def _gemm(problem: Matmul, target: Gpu) -> list[Schedule]:
    item = problem.item
    if problem.decodes:
        held = schedule_for(problem, target)
        return [replace(held, n=n, splits=splits) for n in (64, 128) for splits in (0, 2, 4, 8)]
    if problem.rows <= SMALL_STEP:
        shapes = ((16, 512, 5), (32, 256, 8), (32, 512, 4), (64, 128, 6), (64, 256, 3), (64, 256, 6), (128, 128, 4))
        held = schedule_for(problem, target)
        others = [replace(held, n=n, k=k // item, warps=4, stages=stages) for n, k, stages in shapes]
        others += [replace(held, n=64, k=256 // item, stages=3, splits=splits) for splits in (0, 2, 4, 8)]
        return others + [replace(held, prefetch=size) for size in (0, 32, 64, 128, 256)]
    split = [Schedule("gemm", 128, 128, 128 // item, 8, 3, splits) for splits in (2, 4) if problem.rows <= 256]
    return split + [
        Schedule("gemm", m, n, k // item, warps, stages, resident=resident)
        for m, n, k, warps, stages, resident in LARGE_TILES
        if problem.tiles(m, n) >= target.multiprocessors // 3 and (m * n >= 8192 or problem.rows <= 1024)
    ]


def _skinny(problem: Matmul, held: Schedule) -> list[Schedule]:
    shapes = (
        (16, 2, 8),
        (16, 4, 4),
        (16, 4, 8),
        (16, 8, 4),
        (16, 8, 8),
        (16, 16, 4),
        (32, 4, 2),
        (32, 4, 4),
        (32, 8, 4),
    )
    return [
        replace(held, n=n, warps=warps, stages=stages)
        for n, warps, stages in shapes
        if getattr(problem, "height", n) % n == 0 and 4 * warps * thread_columns(problem.weight) <= problem.depth
    ]


def _banked(problem: BankedMatmul, held: Schedule) -> list[Schedule]:
    small = ((32, 512, 4, 4), (64, 256, 4, 6), (64, 512, 4, 3), (128, 128, 4, 4), (128, 256, 4, 3))
    large = ((128, 128, 8, 4), (128, 128, 4, 3), (256, 128, 8, 3), (256, 128, 8, 4), (64, 128, 4, 4))
    return [
        Schedule("gemm", m, n, k // problem.item, warps, stages)
        for m in ({held.m} if held.m < 64 else (64, 128))
        for n, k, warps, stages in (small if held.m < 64 else large)
        if problem.height % n == 0 and m * n <= 4096 * warps
    ]


def _attention(problem: Attend, held: Schedule) -> list[Schedule]:
    if held.splits:
        shapes = ((32, 64, 2), (32, 64, 4), (64, 32, 2), (64, 32, 4), (64, 32, 8), (128, 16, 4), (128, 16, 8))
        options = [replace(held, n=n, splits=splits, warps=warps) for n, splits, warps in shapes]
        return options if problem.rows == 1 else []
    tiles = ((64, 64, 4, 3), (64, 128, 4, 2), (128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 4), (128, 128, 8, 2))
    return [
        replace(held, m=m, n=n, warps=warps, stages=stages)
        for m, n, warps, stages in (*tiles, (128, 128, 8, 3), (64, 128, 4, 3), (64, 64, 4, 2))
        if m >= problem.group
    ]


def candidates(problem: Problem, target: Gpu) -> list[Schedule]:
    held = schedule_for(problem, target)
    match problem:
        case Matmul(rows=1):
            options = _gemv(problem, held)
        case Matmul() if held.algorithm == "skinny":
            options = _skinny(problem, held)
        case BankedMatmul():
            options = _banked(problem, held)
        case AttendStep():
            tiles = ((128, 128, 8, 2), (128, 64, 8, 4), (64, 64, 4, 2), (128, 64, 4, 2))
            options = [replace(held, m=m, n=n, warps=warps, stages=stages) for m, n, warps, stages in tiles]
        case Matmul():
            options = _gemm(problem, target)
        case Attend():
            options = _attention(problem, held)
        case _:
            options = []
    if isinstance(problem, Matmul) and problem.decodes and held.algorithm == "gemm":
        # Under Triton 3.6, decoding on eight warps gave an H100 different results from run to run.
        options = [option for option in options if option.warps <= 4]
    return [option for option in dict.fromkeys(adapt(option, problem, target) for option in options) if option != held]
