"""The static memory plan: every activation has a fixed offset, and those that are never alive together overlap."""

from dataclasses import replace

from tscompile.ir.compressed import Compressed
from tscompile.ir.graph import Graph, Kernel, MemoryPlan, Node
from tscompile.ir.ops import Banked, LatentAttention, PagedAttention, Product, expect
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.schedule import Schedule
from tscompile.ir.sparse import BudgetedAttention
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import ITEM_BYTES, Cache, Ring, State, Tensor, Type, Weight, padded_codes, round_up
from tscompile.passes.operations import STATISTICS, operation_scratch
from tscompile.passes.problems import Operation, power_of_two
from tscompile.passes.states import chunk_row, fit_states

ALIGNMENT = 256
SAMPLER_SCRATCH = "sampler.scratch"
SAMPLER_CHUNK = 128  # logits that the GPU's sampler summarises together
SAMPLER_ARRAYS = 4  # each with one word a chunk


def scratch_name(node: Node) -> str:
    return f"{node.outputs[0]}.scratch"


def sampler_chunks(vocabulary: int) -> int:
    return 1 << (max(vocabulary, 16 * SAMPLER_CHUNK) // SAMPLER_CHUNK).bit_length()


def activation_block(weight: Weight) -> int:
    """The columns of a matmul's input that share a step when a CPU rounds them to 8 bits."""
    return 16 if weight.quantization and weight.quantization.group == 16 else 32


def rounded_row_words(weight: Weight) -> int:
    """A rounded row is its bytes, then a step and a weighted sum for each block."""
    padded = padded_codes(weight.shape[1])
    return round_up(padded // 4 + 2 * padded // activation_block(weight), 16)


def staged_row_bytes(op: Banked, x: Tensor, weight: Weight) -> int:
    """Of one input of a banked product on a CPU."""
    plain = replace(x, width=weight.shape[1])
    return 4 * rounded_row_words(weight) if op.arithmetic == "int8" else plain.stride * ITEM_BYTES[x.dtype]


def expansion_bytes(x: Tensor, weight: Weight) -> int:
    return weight.shape[0] * padded_codes(x.width) * ITEM_BYTES[x.dtype]


def _banked_scratch(op: Banked, routed: bool, x: Tensor, weight: Weight, schedule: Schedule, tokens: int) -> int:
    """A CPU, which has no warps, copies its inputs in order of their matrices. A GPU lists each matrix's picks."""
    if not schedule.warps:
        return (tokens * op.slots + schedule.m) * staged_row_bytes(op, x, weight)
    return 4 * (power_of_two(op.banks) + op.banks * tokens) if routed and schedule.algorithm != "gemv" else 0


def scratch_bytes(types: dict[str, Type], kernel: Kernel, tokens: int, outputs: int) -> int:
    """Space for one kernel alone: an expanded weight, rounded inputs, or the partial results of splits."""
    if not (kernel.anchor and kernel.schedule):
        return 0
    op, inputs = kernel.anchor.op, kernel.anchor.inputs
    x = expect(types[inputs[0]], Tensor)
    if isinstance(op, PagedAttention | LatentAttention):
        cache = next(kind for name in inputs if isinstance(kind := types[name], Cache))
        heads, splits = x.width // cache.head_dim, kernel.schedule.splits
        choices = (
            choice_words(op, cache, heads // cache.heads)[1] if splits and isinstance(op, BudgetedAttention) else 0
        )
        return 4 * tokens * (heads * splits * partial_width(cache) + cache.heads * choices)
    if isinstance(op, GatedDelta):
        return tokens * ITEM_BYTES[x.dtype] * chunk_row(op.state, kernel.schedule.n)["width"]
    if isinstance(op, Compressed | HyperConnection):
        return operation_scratch(Operation(op, tokens, x.width, x.dtype), kernel.schedule)
    if not isinstance(op, Product):
        return 0
    arithmetic, weight = op.arithmetic, expect(types[inputs[1]], Weight)
    if isinstance(op, Banked):
        return _banked_scratch(op, len(inputs) > 2, x, weight, kernel.schedule, tokens)
    rows, schedule = tokens if x.rows == "tokens" else outputs, kernel.schedule
    if arithmetic == "int8" and schedule.algorithm == "gemm":
        return 4 * round_up(rows, schedule.m) * rounded_row_words(weight)
    terms = schedule.splits and schedule.splits * rows * sum(round_up(width, schedule.n) for width in op.sections)
    return expansion_bytes(x, weight) * (arithmetic == "expand") + 4 * terms


def choice_words(op: BudgetedAttention, cache: Cache, group: int) -> tuple[int, int]:
    """For one token and KV head on a GPU: the words of its queries as bytes, and of those and its chosen pages."""
    staged = group * power_of_two(cache.depth) // 4
    return staged, round_up(staged + op.pages, 16)


def partial_width(cache: Cache) -> int:
    """A split's result for one head, then a few words of statistics."""
    return cache.depth + STATISTICS


def plan_memory(graph: Graph, tokens: int) -> Graph:
    end, outputs = len(graph.nodes), graph.row_limit("outputs", tokens)
    last_read = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs} | {graph.result: end}
    page, page_bytes = {}, 0
    buffers = []  # name, bytes, first kernel, last kernel
    for index, node in enumerate(graph.nodes):
        for name in node.outputs:
            if isinstance(kind := graph.types[name], Tensor):
                size = graph.row_limit(kind.rows, tokens) * kind.stride * ITEM_BYTES[kind.dtype]
                buffers.append((name, size, index, last_read[name]))
        if isinstance(node.op, Kernel) and (size := scratch_bytes(graph.types, node.op, tokens, outputs)):
            buffers.append((scratch_name(node), size, index, index))
    for name, kind in graph.types.items():  # in the same order for every bucket
        if isinstance(kind, Cache):
            page[name] = page_bytes
            page_bytes += kind.page_bytes
        elif isinstance(kind, State | Ring):
            page[name] = 0
    page_bytes, state_pages = fit_states(graph, page_bytes)
    chunks = sampler_chunks(graph.type(graph.result, Tensor).width)
    buffers.append((SAMPLER_SCRATCH, 4 * SAMPLER_ARRAYS * chunks * outputs, end, end))

    arena: dict[str, int] = {}
    alive: list[tuple[int, int, int]] = []  # start, stop, last kernel
    arena_bytes = 0
    for name, size, first, last in buffers:
        alive = sorted(block for block in alive if block[2] >= first)
        offset = 0
        for start, stop, _ in alive:
            if offset + size <= start:
                break
            offset = round_up(stop, ALIGNMENT)
        arena[name], arena_bytes = offset, max(arena_bytes, offset + size)
        alive.append((offset, offset + size, last))
    return replace(
        graph, memory=MemoryPlan(arena, arena_bytes, page, page_bytes, state_pages, tuple(buffers)), notes=()
    )
