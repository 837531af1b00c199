"""The rules that schedule a GPU's matmuls."""

import math

from tscompile.ir.schedule import Schedule
from tscompile.ir.types import BYTE_BLOCK, Weight, ceil_div
from tscompile.passes.problems import BankedMatmul, Matmul, power_of_two, thread_columns
from tscompile.targets import SMALL_STEP, Gpu


def _gemv(problem: Matmul, target: Gpu) -> Schedule:
    """A program holds all of its weights in registers before its input is ready: about 16 loads a thread.

    Rounding the input costs each program the same, so quantized products take more rows and spread the columns instead.
    """
    per_warp = 32 * thread_columns(problem.weight)
    most_warps = 16 if problem.weight.quantization else 4 if problem.depth <= 8192 else 8
    warps = min(most_warps, power_of_two(ceil_div(problem.depth, per_warp)))
    n = max(2, power_of_two(ceil_div(16, ceil_div(problem.depth, warps * per_warp))))
    while n > 2 and problem.tiles(1, n) < (0.9 if warps == 16 else 2) * target.multiprocessors:
        n //= 2
    return Schedule("gemv", n=n, warps=warps)


def _splits(problem: Matmul, m: int, n: int, programs: int) -> int:
    """Parts of the depth that give about so many programs, each with enough to do."""
    most = min(8, programs // problem.tiles(m, n), problem.depth // 256)
    return 0 if most < 2 else power_of_two(most + 1) // 2


def _decoding_gemm(problem: Matmul, target: Gpu) -> Schedule:
    """Programs wait on their own decoding, so several share a multiprocessor."""
    m, (n, sharing) = max(16, min(problem.rows, 64)), (128, 9) if problem.bits == 4 else (64, 3)
    k = max(32, min(256 // problem.item, power_of_two(problem.depth)))
    few = 8 * (problem.outputs and problem.can_be_skinny(target))  # a prompt has just one
    splits = _splits(problem, m, n, sharing * target.multiprocessors)
    return Schedule("gemm", m, n, k, warps=4, stages=3, splits=splits, few=few)


def _gemm(problem: Matmul, target: Gpu) -> Schedule:
    """The largest tile that still gives most multiprocessors work, or a large one for each part of a long depth."""
    item, small = problem.item, problem.rows <= SMALL_STEP
    if small:
        shapes = [(max(64 if item == 1 else 16, problem.rows), n) for n in (64, 32, 16)]
    else:
        shapes = [(128, 256), (128, 128), (64, 128), (64, 64), (64, 32)][2 * (item == 4) :]
    enough = (shape for shape in shapes if problem.tiles(*shape) >= 0.8 * target.multiprocessors)
    m, n = next(enough, shapes[-1])
    large = shapes[0] if small or item == 4 else (128, 128)
    splits = _splits(problem, *large, 2 * target.multiprocessors)
    if splits >= 4 and problem.depth >= {1: 16384 if small else 8192, 2: 6144, 4: 2048}[item]:
        m, n = large
    else:
        splits = 0
    k = (128 if m + n > 128 else 256 if m + n > 64 else 512) // item
    k = max(32, min(k, power_of_two(problem.depth)))
    stages = min(4, (target.shared_bytes if n == 256 else target.shared_bytes // 2) // ((m + n) * k * item))
    prefetch = 32 if small and "tensor_maps" in target.features else 0
    return Schedule("gemm", m, n, k, warps=8 if m == 128 else 4, stages=stages, splits=splits, prefetch=prefetch)


def _banked(problem: BankedMatmul) -> Schedule:
    """A tile has room for somewhat more than the rows that a matrix gets on average."""
    most = min(problem.rows, 64 if problem.item == 4 or problem.bits == 4 else 128)
    m = max(16, min(power_of_two(math.ceil(1.2 * problem.passes[1])), most))
    if problem.decodes:
        n, k, warps = 128, 256 if m < 128 else 128, 4
    else:
        n, k = (64, 256) if m < 64 else (256 if m == 128 and problem.depth > 512 else 128, 128)
        warps = 8 if m * math.gcd(problem.height, n) >= 128 * 128 else 4
    n, k = math.gcd(problem.height, n), max(32, min(k // problem.item, power_of_two(problem.depth)))
    return Schedule("gemm", m, n, k, warps, stages=3 if problem.decodes or m == n == 128 else 4)


def skinny_schedule(weight: Weight, rows: int) -> Schedule:
    """A thread requests `stages` parts of the depth at once. A tile reads all of its input, so wide ones read less."""
    parts = ceil_div(weight.shape[1], 4 * thread_columns(weight))
    warps = min(8 if parts >= 64 and weight.shape[0] < 65536 else 4, power_of_two(ceil_div(parts, 4)))
    if not weight.quantization:
        return Schedule("skinny", 16, 16, warps=warps, stages=8)
    if rows > 8:
        wide = weight.shape[0] >= 4096 and not weight.quantization.group
        return Schedule("skinny", 16, 32 if wide else 16, warps=min(8, 2 * warps), stages=4)
    return Schedule("skinny", 8, 16, warps=warps, stages=4 if warps == 8 else 8)


def _skinny(problem: Matmul) -> Schedule:
    if isinstance(problem, BankedMatmul):
        shallow = problem.depth <= 64 * thread_columns(problem.weight)
        if problem.decodes and problem.height % 32 == 0 and (shallow or problem.bits == 4):
            return Schedule("skinny", 8, 32, warps=2 if shallow else 4, stages=4 if shallow else 2)
        return skinny_schedule(problem.weight, 8)
    if problem.rows <= 16:
        return skinny_schedule(problem.weight, problem.rows)
    return Schedule("skinny", 16, 32, warps=8, stages=2)


def _blocks(problem: Matmul) -> Schedule:
    """With few tiles, many warps hold most of the weights before the input is ready. More rows need a wider tile."""
    parts, bits = problem.depth // BYTE_BLOCK, problem.bits
    tall, deep = problem.weight.shape[0] >= 16384, parts > 64
    if problem.rows > 16:
        m, n, warps, words = 32, 32, 4 if tall else 8, 32 if tall else 16
    elif deep:
        m, n, warps, words = problem.rows, 32, 16, 64 if problem.rows == 8 else 16
    elif tall and problem.rows == 8:  # two stages at either width, as it has tiles enough to hide their loads
        m, n, warps, words = 8, 16, 4, 4 * bits
    else:
        wide = tall or bits == 8
        m, n, warps, words = problem.rows, 32 if wide else 16, 4 if tall else 8, 64 if wide else 32
    # A thread holds so many words of weights.
    return Schedule("skinny", m, n, warps=min(warps, power_of_two(parts)), stages=max(1, 8 * words // (n * bits)))


def matmul_schedule(problem: Matmul, target: Gpu) -> Schedule:
    if problem.rows == 1:
        return _gemv(problem, target)
    if problem.is_skinny(target):
        return _blocks(problem) if problem.arithmetic == "blocks" else _skinny(problem)
    if isinstance(problem, BankedMatmul):
        return _banked(problem)
    return _decoding_gemm(problem, target) if problem.decodes else _gemm(problem, target)
