"""Chains of operations on a CPU, where a tile is one vector of one row."""

import math
from dataclasses import dataclass
from typing import Any

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.pool import Team
from tscompile.codegen.cpu.quantized import Matrix
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, lanes_of, let, splat
from tscompile.codegen.spec import Chain, Spec
from tscompile.codegen.tiles import Function, Tiles
from tscompile.ir.ops import CacheWrite, Clamp, Norm, Rotate, expect
from tscompile.ir.types import ITEM_BYTES, Cache, Tensor, Weight
from tscompile.targets import Cpu


@dataclass(frozen=True)
class Context:
    """What the code of one kernel is written against."""

    spec: Spec
    target: Cpu
    memory: dict[str, Memory]
    team: Team

    def read(self, name: str, row: Expr, column: Expr, lanes: int) -> Expr:
        """Of an activation."""
        return vectors.read(self.memory[name], row * self.spec.type(name, Tensor).stride + column, lanes)

    def write(self, name: str, row: Expr, column: Expr, values: Expr) -> None:
        kind = self.spec.type(name, Tensor)
        self.memory[name].store(row * kind.stride + column, vectors.narrow(values, kind.dtype, self.target))


def page_offset(spec: Spec, cache: Cache, page: Expr) -> Expr:
    return page * (spec.page_bytes // ITEM_BYTES[cache.dtype])


def tile_width(spec: Spec, chain: Chain, widest: int) -> int:
    """The widest vector that divides `widest` and never straddles two heads or two norm groups."""
    for node in chain.nodes:
        match node.op:
            case Norm(span):
                widest = math.gcd(widest, span)
            case Rotate():
                widest = math.gcd(widest, spec.type(node.inputs[1], Tensor).width)
            case CacheWrite(cache):
                widest = math.gcd(widest, cache.head_dim)
    return widest


class VectorTiles(Tiles):
    def __init__(
        self, context: Context, chain: Chain, row: Expr, column: Expr, lanes: int, moments: Any = None
    ) -> None:
        super().__init__(context.spec, chain)
        self.memory, self.target = context.memory, context.target
        self.row, self.column, self.lanes, self.moments = row, column, lanes, moments

    def read(self, name: str, shrink: int = 1, period: int | None = None, offset: int = 0) -> Expr:
        kind, column = self.spec.types[name], self.column // shrink
        offset = offset + (self.row * kind.stride if isinstance(kind, Tensor) else 0)
        return vectors.read(self.memory[name], offset + (column % period if period else column), self.lanes // shrink)

    def scalar(self, name: str, column: int) -> Expr:
        place = self.row * self.spec.type(name, Tensor).stride + column
        return splat(vectors.read(self.memory[name], place, 1), self.lanes)

    def write(self, name: str, tile: Expr, shrink: int) -> None:
        kind = self.spec.type(name, Tensor)
        stored = vectors.narrow(tile, kind.dtype, self.target)
        self.memory[name].store(self.row * kind.stride + self.column // shrink, stored)

    def gather(self, table: str, index: str) -> Expr:
        kind, memory, row = self.spec.types[table], self.memory[table], self.memory[index].integer(self.row)
        if isinstance(kind, Tensor):
            return vectors.read(memory, row * kind.stride + self.column, self.lanes)
        if isinstance(kind, Weight) and kind.quantization:
            return Matrix.named(table, kind, self.memory).gather(row, self.column, self.lanes)
        weight, staged = expect(kind, Weight), Memory.on_stack(self.lanes, memory.dtype)
        with tir.loop(self.lanes) as lane:
            staged.store(lane, memory.load(weight.offset(row, self.column + lane)))
        return vectors.read(staged, 0, self.lanes)

    def take_columns(self, name: str, order: str) -> Expr:
        memory, start = self.memory[name], self.row * self.spec.type(name, Tensor).stride
        staged = Memory.on_stack(self.lanes, memory.dtype)
        with tir.loop(self.lanes) as lane:
            staged.store(lane, memory.load(start + tir.maximum(self.memory[order].integer(self.column + lane), 0)))
        return vectors.read(staged, 0, self.lanes)

    def look_up(self, table: str, places: str, turns: int, length: int) -> Expr:
        start = self.row * self.spec.type(places, Tensor).stride + self.column
        staged = Memory.on_stack(self.lanes, "f32")
        with tir.loop(self.lanes) as lane:
            place = self.row % turns * length + self.memory[places].integer(start + lane)
            staged.store(lane, self.memory[table].load(place))
        return vectors.read(staged, 0, self.lanes)

    def unless_negative(self, guard: Expr, tile: Expr) -> Expr:
        zero = splat(0.0, self.lanes)
        return tir.select(guard < zero, zero, tile)

    def position(self, index: str) -> Expr:
        return splat(self.memory[index].load(self.row).astype("float32"), self.lanes)

    def write_cache(self, cache: str, slots: str, tile: Expr, shrink: int) -> None:
        kind, slot, column = self.spec.type(cache, Cache), self.memory[slots].integer(self.row), self.column // shrink
        first = kind.offset(column // kind.head_dim, slot % kind.page, column % kind.head_dim)
        start = let(page_offset(self.spec, kind, slot // kind.page) + first)
        stored = let(vectors.narrow(tile, kind.dtype, self.target))
        run = 1 if kind.transposed else min(kind.layout.run, lanes_of(tile))
        with tir.when((slot + 1) % kind.every == 0):
            for lane in range(0, lanes_of(tile), run):
                piece = tir.shuffle([stored], range(lane, lane + run))
                self.memory[cache].store(start + kind.offset(0, 0, lane), piece)

    def read_cache(self, cache: str, slots: str) -> Expr:
        kind, slot = self.spec.type(cache, Cache), self.memory[slots].integer(self.row)
        start = page_offset(self.spec, kind, slot // kind.page) + kind.offset(0, slot % kind.page, self.column)
        return vectors.read(self.memory[cache], start, self.lanes)

    def standardise(self, x: Expr, norm: Norm) -> Expr:
        mean, scale = self.moments
        return (x - mean if norm.centred else x) * scale

    def unzip(self, tile: Expr) -> tuple[Expr, Expr]:
        tile, lanes = let(tile), lanes_of(tile)
        return let(tir.shuffle([tile], range(0, lanes, 2))), let(tir.shuffle([tile], range(1, lanes, 2)))

    def zip(self, even: Expr, odd: Expr) -> Expr:
        return tir.interleave([even, odd])

    def call(self, function: Function, tile: Expr) -> Expr:
        match function:
            case "exp2":
                return vectors.exp2(tile)
            case "sin" | "cos":
                return vectors.sine(tile, 0.5 * (function == "cos"))
            case "erf":
                return vectors.erf(tile)
            case "round_byte":
                limit = splat(127.0, lanes_of(tile))
                return tir.intrinsic("roundeven", tir.maximum(tir.minimum(tile, limit), limit * -1.0))
            case "relu":
                zero = splat(0.0, lanes_of(tile))
                return tir.select(tile < zero, zero, tile)
        return tir.intrinsic(function, tile)

    def clamp(self, tile: Expr, op: Clamp) -> Expr:
        low, high = (splat(side * op.limit, lanes_of(tile)) for side in (-1.0, 1.0))
        return tir.select(tile > high, high, tir.select(tile < low, low, tile) if op.symmetric else tile)

    def bind(self, tile: Expr) -> Expr:
        return let(tile)


def moments(context: Context, chain: Chain, row: Expr, start: Expr, lanes: int) -> tuple[Expr, Expr] | None:
    """The mean, and the inverse deviation, of the norm group that begins at column `start`."""
    if chain.norm is None:
        return None
    norm, name = expect(chain.norm.op, Norm), chain.norm.inputs[0]
    mean = splat(0.0, 1)

    def average(squared: bool) -> Expr:
        partial = Variable(splat(0.0, lanes))
        with tir.loop(norm.span // lanes) as part:
            x = let(VectorTiles(context, chain, row, start + part * lanes, lanes).read(name) - mean)
            partial.set(vectors.fma(x, x, partial.value) if squared else partial.value + x)
        return let(vectors.total(partial.value) / float(norm.span))

    if norm.centred:
        mean = average(squared=False)
    return mean, let(1.0 / tir.intrinsic("sqrt", average(squared=True) + norm.epsilon))


def emit(context: Context) -> None:
    """A kernel with no anchor."""
    with context.team.each(context.memory["count"].integer(0)) as row:
        for chain in context.spec.chains:
            lanes = tile_width(context.spec, chain, math.gcd(2 * context.target.lanes, chain.width))
            span = expect(chain.norm.op, Norm).span if chain.norm else chain.width
            with tir.loop(chain.width // span) as group:
                statistics = moments(context, chain, row, group * span, lanes)
                with tir.loop(span // lanes) as part:
                    VectorTiles(context, chain, row, group * span + part * lanes, lanes, statistics).run()
