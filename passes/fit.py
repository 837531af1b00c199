"""Makes the schedule that a rule chose fit a GPU: first by its description, then by what the compiler reports."""

from collections.abc import Iterator
from dataclasses import replace

from tscompile.ir.schedule import Schedule
from tscompile.passes.problems import Attend, AttendLatent, AttendStep, BankedMatmul, Matmul, Problem
from tscompile.targets import Gpu

SMALLEST_SIDE = 16  # of a tile that a matrix unit takes
BLOCK_SCALED_SIDE = 128


def _smaller_tiles(schedule: Schedule, problem: Problem) -> Iterator[Schedule]:
    """Halves of the tile: a matmul's longer side first, and otherwise its columns. Other kernels' rows mean more."""
    least = {"n": SMALLEST_SIDE if schedule.stages else 2}
    if isinstance(problem, Matmul | AttendLatent | AttendStep):
        least["m"] = SMALLEST_SIDE
    elif isinstance(problem, Attend):
        least["m"] = max(SMALLEST_SIDE, problem.group)
    for side in reversed(least) if isinstance(problem, Matmul) and schedule.m > schedule.n else least:
        if (half := getattr(schedule, side) // 2) >= least[side]:
            yield replace(schedule, **{side: half})


def _suits_block_scaling(schedule: Schedule, problem: Problem) -> bool:
    """Every tile cuts its input into fp8 terms, which pays while it has fewer rows of that than of the weight."""
    if not (isinstance(problem, Matmul) and problem.decodes and (format := problem.weight.quantization)):
        return False
    whole_tiles = not isinstance(problem, BankedMatmul) or problem.height % BLOCK_SCALED_SIDE == 0
    return format.mx and problem.activation == "bf16" and whole_tiles and schedule.m < BLOCK_SCALED_SIDE


def adapt(schedule: Schedule, problem: Problem, target: Gpu) -> Schedule:
    if not (tiling := target.tiling):
        return schedule
    width = target.lanes // 32
    if not (schedule.stages or schedule.k):  # its threads each have their own columns
        return replace(schedule, warps=max(schedule.warps, width))
    stages = tiling.stages if schedule.k else min(schedule.stages, tiling.stages)
    warps = min(schedule.warps * width, tiling.warps, 16 if schedule.k or schedule.m >= 128 else 8)
    schedule = replace(schedule, warps=warps, stages=stages)
    schedule = replace(schedule, k=min(schedule.k, tiling.depth))
    if "fp4" in target.features and _suits_block_scaling(schedule, problem):
        schedule = replace(schedule, n=BLOCK_SCALED_SIDE, k=BLOCK_SCALED_SIDE, block_scaled=1)
    if isinstance(problem, Attend) and "tensor_maps" not in target.features:  # addresses then take registers
        schedule = replace(schedule, n=min(schedule.n, 64))
    outputs = tiling.outputs if "matrix" in target.features or schedule.k else 0  # the others' operands are deep
    while schedule.m * schedule.n > outputs and (half := next(_smaller_tiles(schedule, problem), None)):
        schedule = half
    if isinstance(problem, Matmul):
        buffers = stages if "tensor_maps" in target.features else max(1, stages - 1)
        while schedule.k > 32 and buffers * (schedule.m + schedule.n) * schedule.k * problem.item > target.shared_bytes:
            schedule = replace(schedule, k=schedule.k // 2)
    return schedule


def lighter(schedule: Schedule, problem: Problem, target: Gpu, shared: bool) -> Schedule | None:
    """The next schedule to try for a kernel that needs too much `shared` memory, or else too many registers."""
    if schedule.algorithm == "rows":
        return None
    shallower = [replace(schedule, k=schedule.k // 2)] * (schedule.k > 32)
    tiles = list(_smaller_tiles(schedule, problem))
    fewer_stages = [replace(schedule, stages=schedule.stages - 1)] * (schedule.stages > 1)
    if shared:
        options = fewer_stages * (schedule.stages > 2) + shallower + tiles + fewer_stages
    else:
        # Up to 256 threads each have all the registers that one can address; with more, each has fewer.
        threads = [replace(schedule, warps=2 * schedule.warps)] * (schedule.warps < 8)
        in_registers = "tensor_maps" not in target.features or getattr(problem, "decodes", True)  # the operands
        first = shallower * (schedule.k > 64 and in_registers) + threads * (schedule.m >= 128)
        options = first + tiles + shallower + [replace(schedule, warps=8)] * (schedule.warps != 8)
    return next(iter(options), None)
