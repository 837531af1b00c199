"""Makes the schedule that a rule chose fit a GPU: first by its description, then by what the compiler reports."""

from collections.abc import Iterator
from dataclasses import replace

from tscompile.ir.schedule import Schedule
from tscompile.passes.problems import Attend, BankedMatmul, Matmul, Problem
from tscompile.targets.description import Gpu, Tiling

SMALLEST_SIDE = 16  # of a tile that a matrix unit takes
BLOCK_SCALED_SIDE = 128
FIXED_TILES = ("skinny", "pipelined_attention")  # written for one matrix instruction
ROOMY_WARPS = 8  # up to here each thread has all the registers that it can address; with more, each has fewer
# With no matrix unit, threads hold many copies of a product's operands, so these kernels take less of one at a time.
PIECES = {"select": 16, "hyper_connection": 16, "delta_rule": 32}


def _attends(schedule: Schedule) -> bool:
    return schedule.algorithm.endswith("attention")


def _smaller_tiles(schedule: Schedule, problem: Problem, fewest_rows: int = SMALLEST_SIDE) -> Iterator[Schedule]:
    """Halves of the tile: a matmul's longer side first, and otherwise its columns. Some kernels' `m` is no tile's."""
    least = {"n": SMALLEST_SIDE if schedule.stages else 2}
    if schedule.algorithm == "gemm" or _attends(schedule):
        least["m"] = max(fewest_rows, problem.group if isinstance(problem, Attend) else 0)
    if schedule.algorithm == "select":  # its `m` counts tokens, each with all of its heads
        least["m"] = 1
    if schedule.algorithm == "hyper_connection":  # its `n` belongs to a second, light kernel
        least = {"m": fewest_rows}
    for side in reversed(least) if schedule.algorithm == "gemm" and schedule.m > schedule.n else least:
        if (half := getattr(schedule, side) // 2) >= least[side]:
            yield replace(schedule, **{side: half})


def _within(outputs: int, schedule: Schedule, problem: Problem) -> Schedule:
    while schedule.m * schedule.n > outputs and (half := next(_smaller_tiles(schedule, problem), None)):
        schedule = half
    return schedule


def _suits_block_scaling(schedule: Schedule, problem: Matmul) -> bool:
    """Every tile cuts its input into fp8 terms, which pays while it has fewer rows of that than of the weight."""
    mx = problem.decodes and problem.weight.quantization is not None and problem.weight.quantization.mx
    whole_tiles = not isinstance(problem, BankedMatmul) or problem.height % BLOCK_SCALED_SIDE == 0
    return mx and problem.activation == "bf16" and whole_tiles and schedule.m < BLOCK_SCALED_SIDE


def _adapt_gemm(schedule: Schedule, problem: Matmul, target: Gpu, tiling: Tiling) -> Schedule:
    schedule = replace(schedule, k=min(schedule.k, tiling.depth), stages=tiling.stages)
    if "fp4" in target.features and _suits_block_scaling(schedule, problem):
        schedule = replace(schedule, n=BLOCK_SCALED_SIDE, k=BLOCK_SCALED_SIDE, block_scaled=1)
    schedule = _within(tiling.outputs, schedule, problem)
    buffers = tiling.stages if "tensor_maps" in target.features else max(1, tiling.stages - 1)
    while schedule.k > 32 and buffers * (schedule.m + schedule.n) * schedule.k * problem.item > target.shared_bytes:
        schedule = replace(schedule, k=schedule.k // 2)
    return schedule


def adapt(schedule: Schedule, problem: Problem, target: Gpu) -> Schedule:
    if not (tiling := target.tiling) or schedule.algorithm in FIXED_TILES:
        return schedule
    width, is_gemm = target.lanes // 32, schedule.algorithm == "gemm"
    if not schedule.stages:  # it has no matrix products, and its threads each have their own columns
        return replace(schedule, warps=schedule.warps and max(schedule.warps, width))
    warps = min(schedule.warps * width, tiling.warps, 16 if is_gemm or schedule.m >= 128 else ROOMY_WARPS)
    schedule = replace(schedule, warps=warps, stages=min(schedule.stages, tiling.stages))
    if is_gemm and isinstance(problem, Matmul):
        return _adapt_gemm(schedule, problem, target, tiling)
    if _attends(schedule) and "tensor_maps" not in target.features:  # addresses then take registers
        schedule = replace(schedule, n=min(schedule.n, 64))
    if "matrix" in target.features:
        return schedule
    return _within(0, replace(schedule, piece=PIECES.get(schedule.algorithm, 0)), problem)


def _lighter_fixed(schedule: Schedule, in_blocks: bool) -> Schedule | None:
    """Products in blocks hold integer sums beside their float ones, so they may have to give up more."""
    if schedule.stages >= (2 if in_blocks else 4):
        return replace(schedule, stages=schedule.stages // 2)
    if in_blocks and schedule.warps > ROOMY_WARPS:
        return replace(schedule, warps=ROOMY_WARPS)
    return replace(schedule, n=SMALLEST_SIDE) if in_blocks and schedule.n > SMALLEST_SIDE else None


def lighter(schedule: Schedule, problem: Problem, target: Gpu, shared: bool) -> Schedule | None:
    """The next schedule to try for a kernel that needs too much `shared` memory, or else too many registers."""
    if schedule.algorithm == "rows":
        return None
    if schedule.algorithm in FIXED_TILES:
        return _lighter_fixed(schedule, isinstance(problem, Matmul) and problem.arithmetic == "blocks")
    shallower = [replace(schedule, k=schedule.k // 2)] * (schedule.algorithm == "gemm" and schedule.k > 32)
    tiles = list(_smaller_tiles(schedule, problem, SMALLEST_SIDE if "matrix" in target.features else 2))
    fewer_stages = [replace(schedule, stages=schedule.stages - 1)] * (schedule.stages > 1)
    if shared:
        options = fewer_stages * (schedule.stages > 2) + shallower + tiles + fewer_stages
    else:
        roomy = [replace(schedule, warps=ROOMY_WARPS)] * (schedule.warps != ROOMY_WARPS)
        in_registers = "tensor_maps" not in target.features or getattr(problem, "decodes", False)  # the operands
        first = shallower * (schedule.k > 64 and in_registers)
        first += roomy * (schedule.warps < ROOMY_WARPS and (schedule.m >= 128 or schedule.algorithm != "gemm"))
        options = first + tiles + shallower + roomy + fewer_stages
    return next(iter(options), None)
