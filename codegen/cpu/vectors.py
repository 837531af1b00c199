"""Vector arithmetic on a CPU: conversions, elementary functions, and the register tile behind every matmul."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from tscompile.codegen.cpu import isa, tir
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, lanes_of, let, splat, vector
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.types import ITEM_BYTES, DType, Panels
from tscompile.targets import Cpu

CACHE_LINE = 64
NATIVE_NARROWING = (16, 32, 64)
PACE_BITS = 12
COARSE_EXP2 = [0.99992807, 0.69326099, 0.24261112, 0.05517162]  # the best cubic from -0.5 to 0.5

_BF16_NARROW = """
define <N x i16> @ts_bf16_N(<N x float> %x) alwaysinline {
  %h = fptrunc <N x float> %x to <N x bfloat>
  %r = bitcast <N x bfloat> %h to <N x i16>
  ret <N x i16> %r
}"""


def prelude(target: Cpu) -> str:
    narrowing = "".join(_BF16_NARROW.replace("N", str(lanes)) for lanes in NATIVE_NARROWING)
    machine = isa.of(target.triple)
    return machine.prelude + (machine.bf16_prelude + narrowing) * target.bf16_dot


def widen(stored: Expr, dtype: str) -> Expr:
    lanes, machine = lanes_of(stored), isa.current()
    if dtype == "bf16":
        bits = machine.extend(stored, "uint32") << splat(16, lanes, "uint32")
        return tir.reinterpret(vector("float32", lanes), bits)
    if dtype == "fp8":
        return machine.shrunk_fp8(stored) * isa.FP8_SHRINK
    if dtype == "i8":
        stored = machine.extend(stored, "int32")
    return machine.widen_f16(stored) if dtype == "f16" else stored.astype(vector("float32", lanes))


def narrow(value: Expr, dtype: str, target: Cpu) -> Expr:
    """Rounds to nearest, ties to even."""
    lanes = lanes_of(value)
    if dtype == "f16":
        return isa.current().narrow_f16(value)
    if dtype != "bf16":
        return value.astype(vector(tir.STORAGE[dtype], lanes))
    if target.bf16_dot and lanes in NATIVE_NARROWING:
        return tir.extern(vector("uint16", lanes), f"ts_bf16_{lanes}", value)
    bits = let(tir.reinterpret(vector("uint32", lanes), value))
    one, half, shift = (splat(number, lanes, "uint32") for number in (1, 0x7FFF, 16))
    return isa.current().truncate((bits + half + ((bits >> shift) & one)) >> shift, "uint16")


def read(memory: Memory, offset: Expr, lanes: int) -> Expr:
    return let(widen(memory.load(offset, lanes), memory.dtype))


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return tir.intrinsic("fmuladd", a, b, c)


def total(value: Expr) -> Expr:
    return _reduce(value, lambda a, b: a + b)


def greatest(value: Expr) -> Expr:
    return _reduce(value, tir.maximum)


def _reduce(value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while (lanes := lanes_of(value)) > 1:
        value = let(value)
        value = combine(tir.shuffle([value], range(lanes // 2)), tir.shuffle([value], range(lanes // 2, lanes)))
    return let(value)


def _polynomial(x: Expr, coefficients: list[float]) -> Expr:
    result = splat(coefficients[-1], lanes_of(x))
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, splat(coefficient, lanes_of(x)))
    return result


def exp2(x: Expr) -> Expr:
    """Within 3e-6, and exactly zero from -127 down. LLVM's own would call the C library for each lane."""
    x, high = let(x), splat(127.0, lanes_of(x))
    return bounded_exp2(tir.select(x > high, high, x))


def bounded_exp2(x: Expr, coarse: bool = False) -> Expr:
    """For x up to 127. A `coarse` one is within 1e-4, which is enough for a bf16."""
    lanes, x = lanes_of(x), let(x)
    low = splat(-127.0, lanes)
    x = let(tir.select(x < low, low, x))
    shift = splat(1.5 * 2**23 + 127, lanes)  # adding it leaves the biased exponent in the low bits
    rounded = let(x + shift)
    exponent = tir.reinterpret(vector("int32", lanes), rounded) << splat(23, lanes, "int32")
    series = COARSE_EXP2 if coarse else [math.log(2) ** power / math.factorial(power) for power in range(6)]
    return let(_polynomial(let(x - (rounded - shift)), series) * tir.reinterpret(vector("float32", lanes), exponent))


def sigmoid(x: Expr) -> Expr:
    return let(1.0 / (exp2(x * -LOG2_E) + 1.0))


def log1p(x: Expr) -> Expr:
    """For x from 0 to 1."""
    ratio = let(x / (x + 2.0))
    return let(_polynomial(let(ratio * ratio), [2 / odd for odd in range(1, 15, 2)]) * ratio)


def sine(x: Expr, lead: float = 0.0) -> Expr:
    """Of x plus `lead` half turns, within 2e-7. The angle is reduced in f64, as positions make it large."""
    lanes = lanes_of(x)
    shift = splat(1.5 * 2**52, lanes, "float64")  # adding it leaves the nearest whole number in the low bits
    turns = let(x.astype(vector("float64", lanes)) * splat(1 / math.pi, lanes, "float64"))
    turns = let(turns + splat(lead, lanes, "float64"))
    whole = let(turns + shift)
    sign = tir.reinterpret(vector("int64", lanes), whole).astype(vector("int32", lanes)) << splat(31, lanes, "int32")
    rest = let((turns - (whole - shift)).astype(vector("float32", lanes)))
    series = [(-1) ** term * math.pi ** (2 * term + 1) / math.factorial(2 * term + 1) for term in range(7)]
    bits = tir.reinterpret(vector("int32", lanes), _polynomial(let(rest * rest), series) * rest)
    return let(tir.reinterpret(vector("float32", lanes), bits ^ sign))


def erf(x: Expr) -> Expr:
    """Abramowitz and Stegun, formula 7.1.26."""
    x = let(x)
    t = let(1.0 / (tir.intrinsic("fabs", x) * 0.3275911 + 1.0))
    series = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    return tir.intrinsic("copysign", 1.0 - _polynomial(t, series) * exp2(x * x * -LOG2_E), x)


@dataclass(frozen=True)
class Place:
    memory: Memory
    offset: Expr
    stride: int = 0  # between rows


@dataclass(frozen=True)
class Ahead:
    """Memory to request while a product reads its panel: as much again, unless a `pace` gives a share of that."""

    memory: Memory
    offset: Expr
    pace: Expr | None = None  # in units of 2 ** -PACE_BITS
    limit: Expr | None = None  # where the offset stops

    def request(self, lead: int) -> None:
        self.memory.prefetch(self.offset + lead)

    def after(self, progress: Expr) -> "Ahead":
        covered = progress if self.pace is None else tir.index(progress) * self.pace >> PACE_BITS
        offset = self.offset + covered
        return replace(self, offset=offset if self.limit is None else let(tir.minimum(offset, self.limit)))


def by_row_count(rows: Expr, most: int, body: Callable[[int], None]) -> None:
    """Specialises `body` for a few row counts, and runs the smallest that covers `rows`."""
    counts = [count for count in (1, 2, 4, 8) if count < most] + [most]
    tir.first_case([(rows <= count, partial(body, count)) for count in counts])


def panel_product(
    target: Cpu, rows: int, left: Place, panel: Place, layout: Panels, depth: int, ahead: Ahead | None
) -> list[Expr]:
    """Rows of `left` times one panel: a vector of `layout.height` sums a row."""
    lanes, run, height = target.lanes, layout.run, layout.height
    halves, turn_size = height // lanes, height * run
    native = run == 2 and left.memory.dtype == "bf16"
    shrunk = panel.memory.dtype == "fp8"
    decode = isa.current().shrunk_fp8 if shrunk else partial(widen, dtype=panel.memory.dtype)
    ways = max(1, 4 // rows)  # independent sums, enough to hide the latency of an FMA
    sums = [[[Variable(splat(0.0, lanes)) for _ in range(halves)] for _ in range(rows)] for _ in range(ways)]
    line = CACHE_LINE // ITEM_BYTES[cast(DType, panel.memory.dtype)]

    def turn(number: Expr, way: int, count: int) -> None:
        if ahead:
            for offset in range(-way * turn_size % line, turn_size, line):
                ahead.after(number * turn_size).request(offset)
        start = panel.offset + number * turn_size
        stored = [let(panel.memory.load(start + half * lanes * run, lanes * run)) for half in range(halves)]
        for part in range(1 if native else count):
            if native:
                pairs = [isa.current().shrunk_fp8_as_bf16(w) for w in stored] if shrunk else stored
                weights = [let(tir.reinterpret(vector("int32", lanes), w)) for w in pairs]
            else:
                weights = [let(decode(tir.shuffle([w], range(part, lanes * run, run)))) for w in stored]
            for row in range(rows):
                offset = left.offset + row * left.stride + number * run + part
                if native:
                    word = tir.reinterpret("int32", left.memory.load(offset, 2))
                    x = let(splat(word if count == 2 else word & 0xFFFF, lanes))
                else:
                    x = let(splat(read(left.memory, offset, 1), lanes))
                for cell, weight in zip(sums[way][row], weights, strict=True):
                    if native:
                        cell.set(isa.current().bf16_dot(cell.value, weight, x))
                    else:
                        cell.set(fma(weight, x, cell.value))

    rounds = depth // (run * ways)
    with tir.loop(rounds) as number:
        for way in range(ways):
            turn(number * ways + way, way, run)
    for way, column in enumerate(range(rounds * ways * run, depth, run)):
        turn(column // run, way, min(run, depth - column))
    merged = [
        [sum((way[row][half].value for way in sums[1:]), sums[0][row][half].value) for half in range(halves)]
        for row in range(rows)
    ]
    results = [tir.shuffle(parts, range(height)) for parts in merged]
    return [value * isa.FP8_SHRINK for value in results] if shrunk else results
