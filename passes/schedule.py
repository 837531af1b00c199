"""Chooses each kernel's schedule: a measured one if the target has it, and otherwise by rule from the shapes."""

from dataclasses import dataclass, replace

from tscompile.ir.graph import Graph, Kernel, Node
from tscompile.ir.ops import Linear, expect
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import ITEM_BYTES, Cache, DType, Rows, Tensor, Weight, ceil_div
from tscompile.targets import MAX_SEQUENCES, Cpu, Gpu, Target


def row_limit(rows: Rows, tokens: int) -> int:
    return tokens if rows == "tokens" else min(tokens, MAX_SEQUENCES)


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Matmul:
    title: str
    rows: int
    sections: tuple[int, ...]
    depth: int
    dtype: DType
    activation: DType

    def __str__(self) -> str:
        return f"{self.title} {self.rows}x{'+'.join(map(str, self.sections))}x{self.depth} {self.dtype}"

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(self.rows, m) * sum(ceil_div(width, n) for width in self.sections)


@dataclass(frozen=True)
class Attend:
    rows: int
    kv_heads: int
    group: int
    depth: int
    dtype: DType

    def __str__(self) -> str:
        return f"attention {self.rows} rows, {self.kv_heads}x{self.group} heads of {self.depth} {self.dtype}"


@dataclass(frozen=True)
class RowWalk:
    title: str
    rows: int
    span: int  # the most columns that must be in one tile

    def __str__(self) -> str:
        return f"{self.title} {self.rows}x{self.span}"


Problem = Matmul | Attend | RowWalk


def problem_of(graph: Graph, node: Node, tokens: int) -> Problem:
    """All that a kernel's schedule depends on."""
    kernel = expect(node.op, Kernel)
    anchor = kernel.anchor
    if anchor is None:
        tensors = [kind for inner in kernel.body for name in inner.inputs + inner.outputs
                   if isinstance(kind := graph.types[name], Tensor)]  # fmt: skip
        span = max(getattr(inner.op, "span", 0) for inner in kernel.body) or min(tensors[-1].width, 1024)
        return RowWalk(kernel.title, row_limit(tensors[-1].rows, tokens), span)
    x = graph.type(anchor.inputs[0], Tensor)
    if isinstance(anchor.op, Linear):
        dtype = graph.type(anchor.inputs[1], Weight).dtype
        return Matmul(kernel.title, row_limit(x.rows, tokens), anchor.op.sections, x.width, dtype, x.dtype)
    cache = graph.type(anchor.inputs[1], Cache)
    return Attend(tokens, cache.heads, x.width // (cache.heads * cache.head_dim), cache.depth, cache.dtype)


def register_rows(target: Cpu) -> int:
    """Two accumulators a row fill three quarters of the registers."""
    return target.registers * 3 // 8


def _cpu(problem: Problem, target: Cpu) -> Schedule:
    tile_rows = register_rows(target)
    match problem:
        case Matmul(rows=1):
            return Schedule("gemv", prefetch=4)
        case Matmul():
            return Schedule("gemm", tile_rows, prefetch=4)
        case Attend(rows=1):
            return Schedule("split_attention", problem.group, splits=16)
        case Attend():
            return Schedule("flash_attention", tile_rows * max(4, ceil_div(problem.group, tile_rows)))
    return Schedule("rows")


def _gpu_gemv(problem: Matmul, target: Gpu) -> Schedule:
    """A program holds all of its weights in registers before its input is ready: about 128 values a thread."""
    per_warp = 32 * 16 // ITEM_BYTES[problem.dtype]
    warps = min(4 if problem.depth <= 8192 else 8, power_of_two(ceil_div(problem.depth, per_warp)))
    n = max(2, min(16, power_of_two(ceil_div(16, ceil_div(problem.depth, warps * per_warp)))))
    while n > 2 and problem.tiles(1, n) < 2 * target.multiprocessors:
        n //= 2
    return Schedule("gemv", n=n, warps=warps)


def _gpu_gemm(problem: Matmul, target: Gpu) -> Schedule:
    """The largest tile that still gives most multiprocessors work."""
    item = ITEM_BYTES[problem.activation]
    if problem.rows <= MAX_SEQUENCES:
        shapes = [(max(16, problem.rows), n) for n in (64, 32, 16)]
    else:
        shapes = [(128, 256), (128, 128), (64, 128), (64, 64), (64, 32)][2 * (item == 4) :]
    enough = (shape for shape in shapes if problem.tiles(*shape) >= 0.8 * target.multiprocessors)
    m, n = next(enough, shapes[-1])
    k = (128 if m + n > 128 else 256 if m + n > 64 else 512) // item
    k = max(16, min(k, power_of_two(problem.depth)))
    stages = min(4, (target.shared_bytes if n == 256 else target.shared_bytes // 2) // ((m + n) * k * item))
    return Schedule("gemm", m, n, k, warps=8 if m == 128 else 4, stages=stages)


def _gpu_attention(problem: Attend, target: Gpu) -> Schedule:
    group = power_of_two(problem.group)
    row_bytes = power_of_two(problem.depth) * ITEM_BYTES[problem.dtype]
    if problem.rows <= MAX_SEQUENCES:
        splits = power_of_two(ceil_div(target.multiprocessors * (2 if problem.rows == 1 else 1), problem.kv_heads))
        splits = max(2, min(splits, {1: 32, 16: 16}.get(problem.rows, 8)))
        m = max(group, 64 if problem.rows > 16 and row_bytes <= 256 else 16)
        return Schedule("split_attention", m, 64 if row_bytes <= 256 else 32, warps=4, stages=2, splits=splits)
    if row_bytes > 256:
        return Schedule("flash_attention", max(group, 64), 32, warps=4, stages=2)
    if problem.rows >= 1024 and row_bytes == 256 and problem.dtype != "f32":
        return Schedule("flash_attention", max(group, 128), 128, warps=8, stages=2)
    return Schedule("flash_attention", max(group, 64), 64, warps=4, stages=3)


def _gpu(problem: Problem, target: Gpu) -> Schedule:
    match problem:
        case Matmul():
            return _gpu_gemv(problem, target) if problem.rows == 1 else _gpu_gemm(problem, target)
        case Attend():
            return _gpu_attention(problem, target)
    n = power_of_two(problem.span)
    m = max(1, min(problem.rows // 16, 2048 // n))
    return Schedule("rows", m, n, warps=max(1, min(8, m * n // 512)))


def schedule_for(problem: Problem, target: Target) -> Schedule:
    if measured := target.schedules.get(str(problem)):
        return measured
    return _cpu(problem, target) if isinstance(target, Cpu) else _gpu(problem, expect(target, Gpu))


def choose_schedules(graph: Graph, target: Target, tokens: int) -> Graph:
    nodes = []
    for node in graph.nodes:
        schedule = schedule_for(problem_of(graph, node, tokens), target)
        nodes.append(replace(node, op=replace(expect(node.op, Kernel), schedule=schedule)))
    return replace(graph, nodes=tuple(nodes), notes=())
