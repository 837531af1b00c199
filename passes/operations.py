"""The schedules, scratch space and work of hyper-connections and of compressed attention's three kernels."""

import math

from tscompile.ir.compressed import Pool, Select, SparseAttention
from tscompile.ir.ops import expect
from tscompile.ir.schedule import Schedule
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import ITEM_BYTES, ceil_div, round_up
from tscompile.passes.problems import Operation, power_of_two
from tscompile.targets import SMALL_STEP, Gpu, Target

STATISTICS = 16  # words after a split's sums


def _cpu(problem: Operation) -> Schedule:
    match op := problem.op:
        case HyperConnection():
            return Schedule("hyper_connection", k=math.gcd(problem.width, 256))
        case Select():  # it scores `m` rows, and then chooses for them
            return Schedule("select", min(problem.rows, SMALL_STEP))
        case SparseAttention():
            return Schedule("sparse_attention", problem.width // op.head_dim, splits=10 * (problem.rows == 1))
    return Schedule("pool")


def _gpu(problem: Operation, target: Gpu) -> Schedule:
    rows, small = problem.rows, problem.rows <= SMALL_STEP
    roomy = problem.dtype != "f32" and target.shared_bytes >= 200 * 1024
    match op := problem.op:
        case HyperConnection():  # `m` and `k` are the tile of the projection, and `n` the columns of the sum
            m, n = min(rows, 16 if small else 64), min(power_of_two(problem.width), 1024 if small else 2048)
            k = math.gcd(problem.width, 64 if rows == 1 else max(32, rows // 8))
            return Schedule("hyper_connection", m, n, k, warps=4, stages=1)
        case Pool():
            columns = problem.width * op.rate // op.span
            return Schedule("pool", n=min(columns, max(16, 2048 // op.span)), warps=4)
        case Select():  # `resident` programs in all take tiles of `m` tokens in turn
            m, n = 1 if small else 2, 64 if problem.dtype == "f32" else 128
            splits, programs = {1: 128, 16: 16}.get(rows, 8) * small, rows if small else target.multiprocessors
            return Schedule("select", m, n, warps=8, stages=3, splits=splits, resident=programs)
    op = expect(op, SparseAttention)
    size, n = op.head_dim, 16 if problem.dtype == "f32" else 32
    heads, splits = problem.width // size, {1: 32, 16: 4}.get(rows, 2) * small
    if rows > 16 and heads > 32 and roomy:
        return Schedule("sparse_attention", 64, 64, size, warps=8, stages=2, splits=splits)
    return Schedule("sparse_attention", 16, n, min(size, 128), warps=4, stages=2, splits=splits)


def operation_schedule(problem: Operation, target: Target) -> Schedule:
    return _gpu(problem, target) if isinstance(target, Gpu) else _cpu(problem)


def moment_words(op: HyperConnection) -> int:
    """For one part of a row: its share of each logit, and then of the sum of squares."""
    return max(16, power_of_two(op.logits + 1))


def selection_block(op: Select) -> int:
    """The scores that a GPU's program holds at once."""
    return max(32, power_of_two(op.picks), min(4096, 8 * power_of_two(op.picks), power_of_two(op.most)))


def selection_row(op: Select) -> tuple[int, int]:
    """Words for a row's scores, and for as many of them as can survive a GPU's first cut."""
    blocks = ceil_div(op.most, selection_block(op))
    return round_up(op.most, 64), round_up(min(op.most, op.picks * (blocks + 1)), 64)


def operation_scratch(problem: Operation, schedule: Schedule) -> int:
    match op := problem.op:
        case HyperConnection():
            return 4 * problem.rows * (problem.width // schedule.k) * moment_words(op)
        case Select():  # a survivor has a score and a number
            scores, survivors = selection_row(op)
            return 4 * schedule.m * (schedule.resident or 1) * (scores + 2 * survivors)
        case SparseAttention():
            return 4 * problem.rows * (problem.width // op.head_dim) * schedule.splits * (op.head_dim + STATISTICS)
    return 0


def operation_seconds(problem: Operation, target: Target, context: int) -> float:
    """The roofline, for `context` earlier tokens."""
    rates, rows, width, item = target.rates, problem.rows, problem.width, ITEM_BYTES[problem.dtype]
    unit, launches, products = "f32" if problem.dtype == "f32" else "bf16", 2, 0.0
    match op := problem.op:
        case HyperConnection():
            moved = width * (4 * op.logits * op.streams + rows * item * (2 + 3 * op.streams))
            unit, products = "f32", rows * width * op.streams * (op.logits + op.streams + 2)
        case Pool():
            launches, moved = 1, 4 * rows * width * item
        case Select():
            entries = context // op.rate * (context // op.rate > op.picks)
            moved, products = (entries * op.head_dim + rows * width) * item, rows * entries * width
        case _:
            op = expect(op, SparseAttention)
            keys = op.span + (min(context // op.rate, op.picks or context) if op.rate else 0)
            moved, products = (keys * op.head_dim + 2 * rows * width) * item, 2 * rows * keys * width
    return launches * rates.launch + max(moved / rates.bandwidth, 4 * products / rates.operations[unit])
