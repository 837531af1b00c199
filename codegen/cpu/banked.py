"""Banked matmul on a CPU. Picks, a slot of a row each, are sorted by matrix, so that each matrix is read once."""

from tscompile.codegen.cpu import linear, tir
from tscompile.codegen.cpu.quantized import Matrix
from tscompile.codegen.cpu.rows import Context, VectorTiles
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let
from tscompile.codegen.cpu.vectors import Place
from tscompile.ir.ops import BANK_ALIGNMENT, Banked, expect
from tscompile.ir.types import ITEM_BYTES, Tensor, Weight
from tscompile.passes.memory import staged_row_bytes


def _sort(context: Context, op: Banked) -> tuple[Memory, Memory]:
    """The picks in order of their matrices, and where each matrix's begin. Every part works it out for itself."""
    spec, most = context.spec, max(context.target.buckets) * op.slots
    picks = let(context.memory["count"].integer(0) * op.slots)
    order, starts = Memory.on_stack(most, "i64"), Memory.on_stack(op.banks + 1, "i64")

    def bank_of(pick: Expr) -> Expr:
        for name in spec.anchor.inputs[2:]:
            return context.memory[name].integer(pick // op.slots * spec.type(name, Tensor).stride + pick % op.slots)
        return let(pick % op.slots)

    with tir.loop(op.banks + 1) as bank:
        starts.store(bank, index(0))
    with tir.loop(picks) as pick, tir.when((bank := bank_of(pick)) >= 0):  # a negative one is another rank's
        starts.store(bank, starts.load(bank) + 1)
    with tir.loop(op.banks) as bank:
        starts.store(bank + 1, starts.load(bank + 1) + starts.load(bank))
    with tir.loop(picks) as pick, tir.when((bank := bank_of(pick)) >= 0):
        starts.store(bank, starts.load(bank) - 1)
        order.store(starts.load(bank), pick)
    return order, starts


def _stage(context: Context, op: Banked, order: Memory, picks: Expr, stride: int) -> None:
    """Each pick's input in that order, rounded to 8 bits if the product takes it so."""
    spec, scratch = context.spec, context.memory["scratch"]
    x_name, name = spec.anchor.inputs[:2]
    kind, weight = spec.type(x_name, Tensor), spec.type(name, Weight)
    source = linear.normalised(context, spec.prologue) if spec.prologue else context.memory[x_name]
    start, stop = context.team.share(picks)
    with tir.loop(stop, start) as place:
        pick, depth = let(order.load(place)), weight.shape[1]
        first = let(pick // op.slots * kind.stride + pick % op.slots * depth * int(kind.width > depth))
        if op.arithmetic == "int8":
            Matrix.named(name, weight, context.memory).round_row(Place(source, first), Place(scratch, place * stride))
        else:
            with tir.loop(depth // BANK_ALIGNMENT) as part:
                column = part * BANK_ALIGNMENT
                scratch.store(place * stride + column, source.load(first + column, BANK_ALIGNMENT))


def _multiply(context: Context, op: Banked, order: Memory, starts: Memory, x: Place) -> None:
    spec, m = context.spec, context.spec.schedule.m
    weight, (chain,) = spec.type(spec.anchor.inputs[1], Weight), spec.chains
    height, panels = weight.layout.height, weight.shape[0] // op.banks // weight.layout.height

    def blocks_of(bank: Expr) -> Expr:
        return let((starts.load(bank + 1) - starts.load(bank) + m - 1) // m)

    units, passed, tile = Variable(index(0)), Variable(index(0)), Memory.on_stack(m * height, "f32")
    with tir.loop(op.banks) as bank:
        units.set(units.value + blocks_of(bank) * panels)
    start, stop = context.team.share(units.value)
    with tir.loop(op.banks) as bank:
        blocks = blocks_of(bank)
        with tir.loop(tir.minimum(stop - passed.value, blocks * panels), tir.maximum(start - passed.value, 0)) as unit:
            panel, block = let(tir.divide(unit, blocks)), let(tir.remainder(unit, blocks))
            first = let(starts.load(bank) + block * m)
            live = let(tir.minimum(starts.load(bank + 1) - first, m))
            left = Place(x.memory, first * x.stride, x.stride)
            linear.multiply(context, left, live, bank * panels + panel, block, blocks, tile)
            with tir.loop(live) as row:
                pick = let(order.load(first + row))
                column = let((pick % op.slots * panels + panel) * height)
                VectorTiles(context, chain, let(pick // op.slots), column, height).run(tile.load(row * height, height))
        passed.set(passed.value + blocks * panels)


def emit(context: Context) -> None:
    spec, op = context.spec, expect(context.spec.anchor.op, Banked)
    kind, weight = spec.type(spec.anchor.inputs[0], Tensor), spec.type(spec.anchor.inputs[1], Weight)
    stride = staged_row_bytes(op, kind, weight) // (4 if op.arithmetic == "int8" else ITEM_BYTES[kind.dtype])
    with context.team.phase(2) as number:
        order, starts = _sort(context, op)
        with tir.when(number == 0):
            _stage(context, op, order, let(starts.load(op.banks)), stride)
        with tir.when(number == 1):
            _multiply(context, op, order, starts, Place(context.memory["scratch"], 0, stride))
