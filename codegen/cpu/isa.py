"""The few primitives that differ between instruction sets. Every kernel is written once over them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import ClassVar

import numpy as np
import tvm

from tscompile.codegen.cpu import tir
from tscompile.codegen.cpu.tir import Expr, lanes_of, let, splat, vector
from tscompile.errors import BuildError
from tscompile.targets import Cpu

FP8_SHRINK = 256.0  # shifted into an f16, the same exponent bits mean this many times less
LASX_SIZES = {8: "b", 16: "h", 32: "w"}
Term = tuple[Sequence[Expr], Callable[[int], Expr]]  # vectors of codes, and what gives each row's `x` for them
Sums = list[list[Expr]]  # by row, and by vector of codes


def as_bytes(words: Expr) -> Expr:
    return tir.reinterpret(vector("int8", 4 * lanes_of(words)), words)


def nibbles(words: Expr) -> list[Expr]:
    mask, shift = (splat(number, lanes_of(words), "int32") for number in (0x0F0F0F0F, 4))
    return [let(words & mask), let((words >> shift) & mask)]


def _table(values: list[int], size: int, dtype: str = "int8") -> Expr:
    return tir.shuffle([splat(value, 1, dtype) for value in values] * (size // len(values)), range(size))


def _part(value: Expr, number: int, parts: int) -> Expr:
    size = lanes_of(value) // parts
    return tir.shuffle([value], range(number * size, (number + 1) * size))


def by_parts(parts: int, operation: Callable[..., Expr], *operands: Expr) -> Expr:
    """An operation on vectors that are `parts` times as wide as it takes."""
    whole = [let(operand) for operand in operands]
    results = [operation(*(_part(operand, number, parts) for operand in whole)) for number in range(parts)]
    return tir.shuffle(results, range(parts * lanes_of(results[0])))


def _added(sums: Sums, terms: Iterable[Term], add: Callable[[Expr, Expr, Expr], Expr]) -> Sums:
    sums = list(sums)
    for codes, x_of in terms:
        for row, totals in enumerate(sums):
            x = x_of(row)
            sums[row] = [let(add(total, part, x)) for total, part in zip(totals, codes, strict=True)]
    return sums


class Isa(ABC):
    settings: ClassVar[dict[str, object]] = {}  # for TVM's target
    pause: str  # the instruction in a spinning thread's loop
    futex = 98  # the system call's number in Linux's generic table
    prelude = ""
    bf16_prelude = ""  # defines `ts_bf16_dot` on one register

    @abstractmethod
    def int8_dot(self, target: Cpu, sums: Expr, codes: Expr, x: Expr, wide: bool) -> Expr:
        """Adds to each lane its four `codes` times the four signed bytes of `x`, which is the same in every lane.

        Codes are under 32 unless they are `wide`.
        """

    def signed_codes(self, target: Cpu) -> bool:
        """Whether `int8_dot` takes a code of 8 bits to be 128 less than its byte."""
        return True

    def int8_sums(self, target: Cpu, sums: Sums, terms: Iterator[Term], largest: int) -> Sums:
        """Adds every term's dot products. No code is above `largest`."""
        return _added(sums, terms, lambda total, codes, x: self.int8_dot(target, total, codes, x, largest > 31))

    @abstractmethod
    def look_up(self, values: list[int], indices: Expr) -> Expr:
        """One of 16 `values` for each byte."""

    def bf16_dot(self, sums: Expr, a: Expr, b: Expr) -> Expr:
        """Adds to each lane the products of the pairs in that lane's words."""
        return tir.extern(tir.dtype_of(sums), "ts_bf16_dot", sums, a, b)

    def extend(self, integers: Expr, dtype: str) -> Expr:
        """To a wider type of the same signedness."""
        return integers.astype(vector(dtype, lanes_of(integers)))

    def truncate(self, words: Expr, dtype: str) -> Expr:
        return words.astype(vector(dtype, lanes_of(words)))

    def widen_f16(self, halves: Expr) -> Expr:
        return halves.astype(vector("float32", lanes_of(halves)))

    def narrow_f16(self, values: Expr) -> Expr:
        return values.astype(vector("float16", lanes_of(values)))

    def shrunk_fp8(self, codes: Expr) -> Expr:
        lanes = lanes_of(codes)
        bits = (self.extend(codes, "int16") << splat(7, lanes, "int16")) & splat(~0x4000, lanes, "int16")
        return self.widen_f16(tir.reinterpret(vector("float16", lanes), bits))

    def shrunk_fp8_as_bf16(self, codes: Expr) -> Expr:
        size = 2 * lanes_of(codes)
        return tir.shuffle([tir.reinterpret(vector("int16", size), self.shrunk_fp8(codes))], range(1, size, 2))


class X86(Isa):
    pause, futex = "pause", 202
    prelude = "".join(
        f"""
define linkonce_odr <{lanes} x i32> @ts_pin_{lanes}(<{lanes} x i32> %x) alwaysinline {{
  %same = call <{lanes} x i32> asm sideeffect "", "=v,0"(<{lanes} x i32> %x)
  ret <{lanes} x i32> %same
}}"""
        for lanes in (8, 16)
    )
    bf16_prelude = """
define <16 x float> @ts_bf16_dot(<16 x float> %sum, <16 x i32> %a, <16 x i32> %b) alwaysinline {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %sum, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}"""

    def int8_dot(self, target: Cpu, sums: Expr, codes: Expr, x: Expr, wide: bool) -> Expr:
        if target.int8_dot:
            return tir.intrinsic(f"x86.avx512.vpdpbusd.{32 * target.lanes}", sums, as_bytes(codes), as_bytes(x))
        codes, x, zero = let(_signed(codes, wide)), let(as_bytes(x)), splat(0, 4 * target.lanes, "int8")
        # Unsigned bytes would saturate, so each code gives its sign to x.
        x = tir.intrinsic("x86.avx2.psign.b", x, codes) if target.lanes == 8 else tir.select(codes < zero, zero - x, x)
        return self._pinned(sums + self._quads(self._pairs(tir.select(codes < zero, zero - codes, codes), x)))

    def int8_sums(self, target: Cpu, sums: Sums, terms: Iterator[Term], largest: int) -> Sums:
        """Without VNNI, the sums of small codes stay in 16 bits for as long as they must fit."""
        if target.int8_dot or largest > 31:
            return super().int8_sums(target, sums, terms, largest)
        zeros = [[splat(0, 2 * target.lanes, "int16")] * len(totals) for totals in sums]
        for first in terms:
            run = chain([first], islice(terms, 2**15 // (2 * 127 * largest) - 1))
            shorts = _added(zeros, run, lambda total, codes, x: self._pinned(total + self._pairs(codes, x)))
            sums = [
                [let(a + self._quads(b)) for a, b in zip(*row, strict=True)] for row in zip(sums, shorts, strict=True)
            ]
        return sums

    def signed_codes(self, target: Cpu) -> bool:
        return not target.int8_dot

    def shrunk_fp8_as_bf16(self, codes: Expr) -> Expr:
        """The bits are moved into place. A table then adds the exponent's bias, or what normalises a subnormal."""
        wide, short = let(self.extend(codes, "int16")), partial(splat, lanes=32, dtype="int16")
        subnormals = (np.arange(8, dtype=np.float32) * 2**-9 / FP8_SHRINK).view(np.int16)[1::2] - np.arange(8) * 16
        bias = 127 - 7 - int(math.log2(FP8_SHRINK))
        table = _table([*subnormals.tolist(), *[bias << 7] * 24], 32, "int16")
        added = tir.intrinsic("x86.avx512.permvar.hi.512", table, tir.minimum(wide & short(127), short(8)))
        return ((wide << short(4)) & short(~0x780F)) + added

    @staticmethod
    def _pairs(unsigned: Expr, signed: Expr) -> Expr:
        size = lanes_of(unsigned) * tir.bits_of(unsigned) // 8
        name = {32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}[size]
        operands = (tir.reinterpret(vector("int8", size), operand) for operand in (unsigned, signed))
        return tir.intrinsic(name, *operands, dtype=vector("int16", size // 2))

    @staticmethod
    def _quads(pairs: Expr) -> Expr:
        size = lanes_of(pairs)
        name = {16: "x86.avx2.pmadd.wd", 32: "x86.avx512.pmaddw.d.512"}[size]
        return tir.intrinsic(name, pairs, splat(1, size, "int16"), dtype=vector("int32", size // 2))

    @staticmethod
    def _pinned(sums: Expr) -> Expr:
        """LLVM would turn a chain of additions into a tree, whose terms outnumber the registers."""
        words = vector("int32", lanes := lanes_of(sums) * tir.bits_of(sums) // 32)
        return tir.reinterpret(tir.dtype_of(sums), tir.extern(words, f"ts_pin_{lanes}", tir.reinterpret(words, sums)))

    def look_up(self, values: list[int], indices: Expr) -> Expr:
        size = lanes_of(indices)
        name = {32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}[size]
        return tir.intrinsic(name, _table(values, size), indices)


def _signed(codes: Expr, wide: bool) -> Expr:
    codes = as_bytes(codes)
    return codes ^ splat(-128, lanes_of(codes), "int8") if wide else codes


class Neon(Isa):
    """A vector is several registers of 16 bytes."""

    pause = "isb"  # `yield` does nothing on a core with one thread
    bf16_prelude = """
define <4 x float> @ts_bf16_dot(<4 x float> %sum, <4 x i32> %a, <4 x i32> %b) alwaysinline {
  %x = bitcast <4 x i32> %a to <8 x bfloat>
  %y = bitcast <4 x i32> %b to <8 x bfloat>
  %r = call <4 x float> @llvm.aarch64.neon.bfdot(<4 x float> %sum, <8 x bfloat> %x, <8 x bfloat> %y)
  ret <4 x float> %r
}"""

    def int8_dot(self, target: Cpu, sums: Expr, codes: Expr, x: Expr, wide: bool) -> Expr:
        def dot(sums: Expr, codes: Expr, x: Expr) -> Expr:
            if target.int8_dot:
                return tir.intrinsic("aarch64.neon.sdot", sums, codes, x)
            products = (
                tir.intrinsic("aarch64.neon.smull", _part(codes, side, 2), _part(x, side, 2), dtype="int16x8")
                for side in (0, 1)
            )
            pairs = tir.intrinsic("aarch64.neon.addp", *products)  # they fit, as x is never -128
            return sums + tir.intrinsic("aarch64.neon.saddlp", pairs, dtype="int32x4")

        return by_parts(target.lanes // 4, dot, sums, _signed(codes, wide), as_bytes(x))

    def look_up(self, values: list[int], indices: Expr) -> Expr:
        table = _table(values, 16)
        return by_parts(lanes_of(indices) // 16, lambda part: tir.intrinsic("aarch64.neon.tbl1", table, part), indices)

    def bf16_dot(self, sums: Expr, a: Expr, b: Expr) -> Expr:
        return by_parts(lanes_of(sums) // 4, super().bf16_dot, sums, a, b)


class _WithoutF16(Isa):
    """Converts with integer arithmetic, where LLVM would call a library for each lane."""

    def widen_f16(self, halves: Expr) -> Expr:
        lanes = lanes_of(halves)
        words, floats = vector("int32", lanes), vector("float32", lanes)
        signed = tir.reinterpret(vector("int16", lanes), halves).astype(words)
        bits = let((signed << splat(13, lanes, "int32")) & splat(~0x70000000, lanes, "int32"))
        top = splat(0x0F800000, lanes, "int32")
        special = tir.reinterpret(floats, bits | splat(0x70000000, lanes, "int32"))
        return tir.select((bits & top).equal(top), special, tir.reinterpret(floats, bits) * 2.0**112)

    def narrow_f16(self, values: Expr) -> Expr:
        lanes, values = lanes_of(values), let(values)

        def word(number: int) -> Expr:
            return splat(number, lanes, "int32")

        words, size = vector("int32", lanes), let(tir.intrinsic("fabs", values))
        bits = let(tir.reinterpret(words, size))
        normal = (bits + word(0xFFF - (112 << 23)) + ((bits >> word(13)) & word(1))) >> word(13)
        subnormal = tir.reinterpret(words, size + 0.5) - word(126 << 23)  # a step of f32 there is f16's smallest
        result = tir.select(bits < word(113 << 23), subnormal, tir.minimum(normal, word(0x7C00)))
        result = tir.select(bits > word(255 << 23), word(0x7E00), result)
        sign = (tir.reinterpret(words, values) >> word(16)) & word(0x8000)
        return tir.reinterpret(vector("float16", lanes), self.truncate(result | sign, "uint16"))


class Lasx(_WithoutF16):
    """LLVM changes the width of integers one lane at a time here, so those instructions are named too."""

    settings: ClassVar = {"mabi": "lp64d", "vector-width": 256}
    pause = "nop"

    def int8_dot(self, target: Cpu, sums: Expr, codes: Expr, x: Expr, wide: bool) -> Expr:
        codes, x = let(_signed(codes, wide)), let(as_bytes(x))
        even = tir.intrinsic("loongarch.lasx.xvmulwev.h.b", codes, x, dtype="int16x16")
        pairs = let(tir.intrinsic("loongarch.lasx.xvmaddwod.h.b", even, codes, x))
        return sums + tir.intrinsic("loongarch.lasx.xvhaddw.w.h", pairs, pairs, dtype="int32x8")

    def look_up(self, values: list[int], indices: Expr) -> Expr:
        table = _table(values, 32)
        return tir.intrinsic("loongarch.lasx.xvshuf.b", table, table, indices)

    def extend(self, integers: Expr, dtype: str) -> Expr:
        old, new = tir.bits_of(integers), int(dtype[-2:])
        sizes = (LASX_SIZES[bits] + "u" * dtype.startswith("u") for bits in (new, old))
        name = "loongarch.lasx.vext2xv." + ".".join(sizes)

        def convert(eight: Expr) -> Expr:
            filled = splat(tir.reinterpret("int64", eight), 4) if old == 8 else tir.shuffle([eight] * 2, range(16))
            filled = tir.reinterpret(vector(f"int{old}", 256 // old), filled)
            return tir.shuffle([tir.intrinsic(name, filled, dtype=vector(dtype, 256 // new))], range(8))

        lanes = lanes_of(integers)
        return super().extend(integers, dtype) if lanes % 8 else by_parts(lanes // 8, convert, integers)

    def truncate(self, words: Expr, dtype: str) -> Expr:
        def convert(eight: Expr) -> Expr:
            halves = let(tir.reinterpret("int16x16", eight))
            picked = let(tir.reinterpret("int64x4", tir.intrinsic("loongarch.lasx.xvpickev.h", halves, halves)))
            joined = tir.shuffle([picked], [0, 2])
            if dtype.endswith("16"):
                return tir.reinterpret(vector(dtype, 8), joined)
            joined = let(tir.reinterpret("int8x16", joined))
            return tir.shuffle([tir.intrinsic("loongarch.lsx.vpickev.b", joined, joined)], range(8))

        lanes = lanes_of(words)
        return super().truncate(words, dtype) if lanes % 8 else by_parts(lanes // 8, convert, words)

    def widen_f16(self, halves: Expr) -> Expr:
        def convert(bits: Expr) -> Expr:  # the instruction reads the first four of each eight
            spread = tir.shuffle([tir.reinterpret("int64x2", bits)] * 2, [0, 0, 1, 1])
            return tir.intrinsic("loongarch.lasx.xvfcvtl.s.h", tir.reinterpret("int16x16", spread), dtype="float32x8")

        lanes = lanes_of(halves)
        return super().widen_f16(halves) if lanes % 8 else by_parts(lanes // 8, convert, halves)


class Rvv(_WithoutF16):
    """RVV 1.0 alone, at any register width. It has no dot product, so bytes are widened, multiplied and added."""

    settings: ClassVar = {"mabi": "lp64d"}
    pause = ".word 0x0100000f"  # `pause`, which is a harmless fence where that hint is unknown
    prelude = """
define <32 x i8> @ts_look_up(<32 x i8> %values, <32 x i8> %indices) alwaysinline {
  %v = call <vscale x 16 x i8> @llvm.vector.insert(<vscale x 16 x i8> poison, <32 x i8> %values, i64 0)
  %i = call <vscale x 16 x i8> @llvm.vector.insert(<vscale x 16 x i8> poison, <32 x i8> %indices, i64 0)
  %r = call <vscale x 16 x i8> @llvm.riscv.vrgather.vv(
    <vscale x 16 x i8> poison, <vscale x 16 x i8> %v, <vscale x 16 x i8> %i, i64 32)
  %found = call <32 x i8> @llvm.vector.extract(<vscale x 16 x i8> %r, i64 0)
  ret <32 x i8> %found
}
define <8 x i32> @ts_multiply_add(<8 x i32> %sums, i16 %x, <8 x i16> %codes) alwaysinline {
  %s = call <vscale x 4 x i32> @llvm.vector.insert(<vscale x 4 x i32> poison, <8 x i32> %sums, i64 0)
  %c = call <vscale x 4 x i16> @llvm.vector.insert(<vscale x 4 x i16> poison, <8 x i16> %codes, i64 0)
  %r = call <vscale x 4 x i32> @llvm.riscv.vwmacc(<vscale x 4 x i32> %s, i16 %x, <vscale x 4 x i16> %c, i64 8, i64 1)
  %added = call <8 x i32> @llvm.vector.extract(<vscale x 4 x i32> %r, i64 0)
  ret <8 x i32> %added
}"""

    def signed_codes(self, target: Cpu) -> bool:
        return False

    def int8_dot(self, target: Cpu, sums: Expr, codes: Expr, x: Expr, wide: bool) -> Expr:
        word = let(tir.shuffle([x], [0]))
        for shift in range(0, 32, 8):
            code = (codes >> splat(shift, 8, "int32")).astype("int16x8") & splat(255, 8, "int16")
            sums = tir.extern("int32x8", "ts_multiply_add", sums, (word >> shift).astype("int8").astype("int16"), code)
        return sums

    def look_up(self, values: list[int], indices: Expr) -> Expr:
        return tir.extern("int8x32", "ts_look_up", _table(values, 32), indices)


ISAS: dict[str, Isa] = {"x86_64": X86(), "aarch64": Neon(), "loongarch64": Lasx(), "riscv64": Rvv()}


def of(triple: str) -> Isa:
    if isa := ISAS.get(triple.partition("-")[0]):
        return isa
    raise BuildError(f"there are no kernels for {triple}. A CPU target's triple begins with one of: {', '.join(ISAS)}.")


def current() -> Isa:
    """That of the code being written."""
    return of(tvm.target.Target.current().attrs["mtriple"])
