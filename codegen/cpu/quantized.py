"""Quantized weights on a CPU: rounding activations to 8 bits, and one panel's product."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tscompile.codegen.cpu import isa, tir, vectors
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, let, splat, vector
from tscompile.codegen.cpu.vectors import CACHE_LINE, Ahead, Place
from tscompile.ir.ops import expect
from tscompile.ir.quantized import FP4_VALUES
from tscompile.ir.types import Quantization, Weight, round_up
from tscompile.passes.memory import activation_block
from tscompile.targets import Cpu

FP4_OFFSET = 12  # twice an fp4 value is a whole number, and this much more is never negative
LARGEST_CODE = {"int4": 15, "fp4": 2 * FP4_OFFSET, "int8": 255}
LEADS = {"_scales": 1024, "_zeros": 1024, "_rows": 64}  # values by which the parts beside the codes are prefetched


@dataclass(frozen=True)
class Matrix:
    """A quantized weight, and the memory of its parts."""

    kind: Weight
    parts: dict[str, Memory]

    @staticmethod
    def named(name: str, kind: Weight, memory: dict[str, Memory]) -> "Matrix":
        return Matrix(kind, {suffix: memory[name + suffix] for suffix in kind.parts})

    @property
    def format(self) -> Quantization:
        return expect(self.kind.quantization, Quantization)

    def beside(self, suffix: str, row: Expr, column: Expr, lanes: int) -> Expr:
        """The scales or zeros of `lanes` rows from `row`, for the group that holds `column`."""
        group = 0 if suffix == "_rows" else column // self.format.group
        return vectors.read(self.parts[suffix], self.kind.parts[suffix].offset(row, group), lanes)

    def _request(self, suffix: str, row: Expr, group: Expr) -> None:
        self.parts[suffix].prefetch(self.kind.parts[suffix].offset(row, group) + LEADS[suffix])

    def gather(self, row: Expr, first: Expr, lanes: int) -> Expr:
        format, staged = self.format, Memory.on_stack(lanes, "f32")
        with tir.loop(lanes) as lane:
            column = let(first + lane)
            byte = column // 8 * 4 + column % 4 if format.bits == 4 else column
            code = self.parts[""].load(self.kind.parts[""].offset(row, byte))
            if format.element == "fp8":
                value = vectors.widen(code, "fp8")
            else:
                code = code.astype("int64") >> column % 8 // 4 * 4 & 15 if format.bits == 4 else code.astype("int64")
                value = (code - 2 ** (format.bits - 1)).astype("float32")
            if format.element == "fp4":
                magnitude = (tir.index(sum(int(2 * v) << 4 * i for i, v in enumerate(FP4_VALUES))) >> code % 8 * 4) & 15
                value = (magnitude * (1 - code // 8 * 2)).astype("float32") * 0.5
            value = value - self.beside("_zeros", row, column, 1) if format.zeros else value
            staged.store(lane, value * self.beside("_scales", row, column, 1) if format.group else value)
        return staged.load(0, lanes) * self.beside("_rows", row, 0, 1)

    def round_row(self, source: Place, rounded: Place) -> None:
        """Writes one row as `rounded_row_words` describes it."""
        depth, block = self.kind.shape[1], activation_block(self.kind)
        padded = round_up(depth, block)
        with tir.loop(padded // block) as number:
            x = vectors.read(source.memory, source.offset + number * block, block)
            if padded != depth:
                x = let(
                    tir.select(
                        tir.ramp(block) < splat((depth - number * block).astype("int32"), block), x, splat(0.0, block)
                    )
                )
            peak = vectors.greatest(tir.intrinsic("fabs", x))
            levels = let(tir.intrinsic("roundeven", x * (127.0 / (peak + 1e-30))))
            codes = isa.current().truncate(levels.astype(vector("int32", block)), "int8")
            rounded.memory.store(
                rounded.offset + number * (block // 4), tir.reinterpret(vector("float32", block // 4), codes)
            )
            total, place = vectors.total(levels), rounded.offset + padded // 4 + 2 * number
            offset = FP4_OFFSET if self.format.element == "fp4" else 2 ** (self.format.bits - 1)
            rounded.memory.store(place, peak * (1 / 127) + total * 0.0)  # the sum carries any NaN into the scale
            rounded.memory.store(place + 1, tir.reinterpret("float32", total.astype("int32") * -offset))

    def _unpack(self, words: Expr) -> list[Expr]:
        """Vectors of unsigned codes, each for four more columns."""
        if self.format.bits == 8:
            return [words]
        if self.format.element == "int4":
            return isa.nibbles(words)
        values = [FP4_OFFSET + int(2 * sign * value) for sign in (1, -1) for value in FP4_VALUES]
        looked_up = (isa.current().look_up(values, isa.as_bytes(part)) for part in isa.nibbles(words))
        return [let(tir.reinterpret(tir.dtype_of(words), part)) for part in looked_up]

    def _terms(self, lanes: int, start: Expr, left: Place) -> Iterator[isa.Term]:
        """One block of a panel from `start`, four columns at a time."""
        height, bits = self.kind.layout.height, self.format.bits

        def x(place: int, row: int) -> Expr:
            return let(
                splat(tir.reinterpret("int32", left.memory.load(left.offset + row * left.stride + place)), lanes)
            )

        for word in range(activation_block(self.kind) * bits // 32):
            stored = (
                self.parts[""].load(start + 4 * (word * height + half), 4 * lanes) for half in range(0, height, lanes)
            )
            halves = [self._unpack(let(tir.reinterpret(vector("int32", lanes), part))) for part in stored]
            for part, codes in enumerate(zip(*halves, strict=True)):
                yield codes, partial(x, word * (8 // bits) + part)

    def _integer_product(self, target: Cpu, rows: int, left: Place, first: Expr, ahead: Ahead) -> list[Expr]:
        format, lanes, height, block = self.format, target.lanes, self.kind.layout.height, activation_block(self.kind)
        padded, starts = round_up(self.kind.shape[1], block), range(0, height, lanes)
        totals = [[Variable(splat(0.0, lanes)) for _ in starts] for _ in range(rows)]
        block_bytes, panel = height * block * format.bits // 8, let(self.kind.parts[""].offset(first, 0))
        machine, wide = isa.current(), format.bits == 8
        with tir.loop(padded // block) as number:
            start, column = let(panel + number * block_bytes), number * block
            for line in range(0, block_bytes, CACHE_LINE):
                ahead.after(number * block_bytes).request(line)
            if format.group:
                self._request("_scales", first, column // format.group)
            about = [left.offset + row * left.stride + padded // 4 + 2 * number for row in range(rows)]
            offsets = [let(tir.reinterpret("int32", left.memory.load(place + 1))) for place in about]
            sums = [
                [splat(0 if wide and machine.signed_codes(target) else at, lanes, "int32")] * len(starts)
                for at in offsets
            ]
            terms = self._terms(lanes, start, Place(left.memory, left.offset + number * (block // 4), left.stride))
            sums = machine.int8_sums(target, sums, terms, LARGEST_CODE[format.element])
            for half, lane in enumerate(starts):
                scales = self.beside("_scales", first + lane, column, lanes) if format.group else None
                for row in range(rows):
                    product, scale = (
                        sums[row][half].astype(vector("float32", lanes)),
                        splat(left.memory.load(about[row]), lanes),
                    )
                    if format.zeros:
                        x_sum = offsets[row].astype("float32") * -(0.5 ** (format.bits - 1))
                        product = product - self.beside("_zeros", first + lane, column, lanes) * x_sum
                    scale = scale if scales is None else scale * scales
                    totals[row][half].set(vectors.fma(product, scale, totals[row][half].value))
        merged = [tir.shuffle([cell.value for cell in cells], range(height)) for cells in totals]
        return [value * 0.5 for value in merged] if format.element == "fp4" else merged

    def _float_product(self, target: Cpu, rows: int, left: Place, first: Expr, ahead: Ahead) -> list[Expr]:
        height, depth = self.kind.layout.height, self.kind.shape[1]
        size, totals = self.format.group or depth, [Variable(splat(0.0, height)) for _ in range(rows)]
        with tir.loop(depth // size) as group:
            start, x = (
                self.kind.parts[""].offset(first, group * size),
                Place(left.memory, left.offset + group * size, left.stride),
            )
            codes, further = Place(self.parts[""], start), ahead.after(group * (size * height))
            sums = vectors.panel_product(target, rows, x, codes, self.kind.layout, size, further)
            scales = self.beside("_scales", first, group * size, height) if self.format.group else splat(1.0, height)
            for cell, value in zip(totals, sums, strict=True):
                cell.set(vectors.fma(value, scales, cell.value))
        return [cell.value for cell in totals]

    def product(self, target: Cpu, rows: int, left: Place, first: Expr, ahead: Ahead) -> list[Expr]:
        """Like `panel_product`, for the panel from row `first`. `left` holds rounded rows, unless the weight is fp8."""
        multiply = self._float_product if self.format.element == "fp8" else self._integer_product
        for row in range(0, self.kind.layout.height, CACHE_LINE // 4):
            self._request("_rows", first + row, 0)
        sums = multiply(target, rows, left, first, ahead)
        scales = self.beside("_rows", first, 0, self.kind.layout.height)
        return [value * scales for value in sums]
