"""Matmul on a CPU. Each thread reads its panels of the weight as one stream."""

import math
from functools import partial
from typing import cast

from tscompile.codegen.cpu import rows, tir, vectors
from tscompile.codegen.cpu.quantized import LEADS, Matrix
from tscompile.codegen.cpu.rows import Context, VectorTiles
from tscompile.codegen.cpu.tir import Expr, Memory, index, let
from tscompile.codegen.cpu.vectors import CACHE_LINE, PACE_BITS, Ahead, Place
from tscompile.codegen.spec import Chain
from tscompile.ir.graph import Node
from tscompile.ir.ops import Linear, expect
from tscompile.ir.types import ITEM_BYTES, DType, Tensor, Weight, ceil_div
from tscompile.passes.memory import rounded_row_words


def normalised(context: Context, norm: Node) -> Memory:
    """Each part norms the one row for itself, which saves a phase."""
    kind = context.spec.type(norm.outputs[0], Tensor)
    chain, lanes = Chain((norm,), kind.width), math.gcd(2 * context.target.lanes, kind.width)
    staged = Memory.on_stack(kind.stride, kind.dtype)
    statistics = rows.moments(context, chain, index(0), index(0), lanes)
    with tir.loop(kind.width // lanes) as part:
        (tile,) = VectorTiles(context, chain, index(0), part * lanes, lanes, statistics).apply(norm, {})
        staged.store(part * lanes, vectors.narrow(tile, kind.dtype, context.target))
    return staged


def _epilogue(context: Context, tile: Memory, height: int, first_row: Expr, count: Expr, first_column: Expr) -> None:
    """The last section may run past its width, into the padding of its rows."""
    spec, chains = context.spec, context.spec.chains
    lanes = math.gcd(*(rows.tile_width(spec, chain, math.gcd(height, chain.offset)) for chain in chains))
    with tir.loop(height // lanes) as part:
        column = let(first_column + part * lanes)

        def finish(chain: Chain) -> None:
            with tir.loop(count) as row:
                tiles = VectorTiles(context, chain, first_row + row, column - chain.offset, lanes)
                tiles.run(tile.load(row * height + part * lanes, lanes))

        cases = [(column < chain.offset + chain.width, partial(finish, chain)) for chain in chains]
        with tir.when(cases[-1][0]):
            tir.first_case(cases)


def _ahead(context: Context, panel: Expr, block: Expr, blocks: Expr, end: Expr | None) -> Ahead:
    """One block of rows reads just behind its requests. Several share out the next panel, so memory never rests."""
    name, schedule = context.spec.anchor.inputs[1], context.spec.schedule
    codes = context.spec.type(name, Weight).parts[""]
    size, distance = codes.offset(codes.layout.height, 0), schedule.prefetch * 1024 // ITEM_BYTES[codes.dtype]
    if schedule.algorithm == "gemv":
        return Ahead(context.memory[name], panel * size + distance, limit=None if end is None else let(end * size))
    lead = tir.select(blocks == 1, index(distance), size + tir.divide(block * size, blocks))
    return Ahead(context.memory[name], let(panel * size + lead), let(tir.divide(index(1 << PACE_BITS), blocks)))


def multiply(
    context: Context,
    left: Place,
    live: Expr,
    panel: Expr,
    block: Expr,
    blocks: Expr,
    tile: Memory,
    end: Expr | None = None,
) -> None:
    """Fills the tile with the product of one panel of the weight and `live` rows, which are one of its `blocks`.

    A lone row's requests stop at the panel `end`, as what lies past its part would only take bandwidth.
    """
    name, schedule = context.spec.anchor.inputs[1], context.spec.schedule
    weight, ahead = context.spec.type(name, Weight), _ahead(context, panel, block, blocks, end)
    height = weight.layout.height

    def product(tile_rows: int) -> None:
        if weight.quantization:
            sums = Matrix.named(name, weight, context.memory).product(
                context.target, tile_rows, left, panel * height, ahead
            )
        else:
            right = Place(context.memory[name], panel * weight.offset(height, 0))
            sums = vectors.panel_product(context.target, tile_rows, left, right, weight.layout, weight.shape[1], ahead)
        for row, value in enumerate(sums):
            tile.store(row * height, value)

    vectors.by_row_count(live, schedule.m, product)


def _request_start(context: Context, row: Expr) -> None:
    """The start of each array that a part reads, which its own requests come too late for."""
    spec, name = context.spec, context.spec.anchor.inputs[1]

    def request(memory: Memory, start: Expr, size: int) -> None:
        with tir.loop(ceil_div(size, CACHE_LINE)) as line:
            memory.prefetch(start + line * (CACHE_LINE // ITEM_BYTES[cast(DType, memory.dtype)]))

    for vector in spec.prologue.inputs[1:] if spec.prologue else ():
        request(context.memory[vector], 0, spec.type(vector, Weight).bytes)
    for suffix, part in reversed(spec.type(name, Weight).parts.items()):
        size = LEADS[suffix] * ITEM_BYTES[part.dtype] if suffix else spec.schedule.prefetch * 1024
        request(context.memory[name + suffix], part.offset(row, 0), size)


def emit(context: Context) -> None:
    spec, team, schedule = context.spec, context.team, context.spec.schedule
    x_name, name = spec.anchor.inputs[:2]
    weight = spec.type(name, Weight)
    matrix, height = Matrix.named(name, weight, context.memory), weight.layout.height

    count = index(1) if schedule.algorithm == "gemv" else context.memory["count"].integer(0)
    blocks = let((count + schedule.m - 1) // schedule.m)
    start, stop = team.share(blocks * ceil_div(weight.shape[0], height))
    with team.ahead():
        _request_start(context, let(tir.divide(start, tir.maximum(blocks, 1)) * height))

    stride = spec.type(x_name, Tensor).stride
    rounds, words = expect(spec.anchor.op, Linear).arithmetic == "int8", rounded_row_words(weight)
    if rounds and schedule.algorithm == "gemm":
        with team.each(count) as row:
            matrix.round_row(Place(context.memory[x_name], row * stride), Place(context.memory["scratch"], row * words))
    with team.phase():
        source = normalised(context, spec.prologue) if spec.prologue else context.memory[x_name]
        if not rounds:
            x = Place(source, 0, stride)
        elif schedule.algorithm == "gemm":
            x = Place(context.memory["scratch"], 0, words)
        else:  # each part rounds the one row for itself
            x = Place(Memory.on_stack(words, "f32"), 0, words)
            matrix.round_row(Place(source, 0), x)
        tile = Memory.on_stack(schedule.m * height, "f32")
        end = stop if rounds else None  # a floating-point product would check it at every turn, and lose by that
        with tir.loop(stop, start) as unit:
            panel, block = let(tir.divide(unit, blocks)), let(tir.remainder(unit, blocks))
            first_row = let(block * schedule.m)
            live = let(tir.minimum(count - first_row, schedule.m))
            multiply(context, Place(x.memory, first_row * x.stride, x.stride), live, panel, block, blocks, tile, end)
            _epilogue(context, tile, height, first_row, live, panel * height)
