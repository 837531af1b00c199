"""A thin layer over TVM's builder: functions with a C ABI, loops, variables and typed memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

Expr = Any  # a TVM expression; indices are int64
STORAGE = {
    "bf16": "uint16",
    "f16": "float16",
    "f32": "float32",
    "fp8": "int8",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
}

let = builder.Bind
minimum, maximum, select, reinterpret = tirx.min, tirx.max, tirx.Select, tirx.reinterpret
either = tirx.Or
divide, remainder = tirx.truncdiv, tirx.truncmod  # for a divisor that is not constant, where TVM mislowers // and %


def index(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def bits_of(value: Expr) -> int:
    return int(value.ty.dtype.bits)


def vector(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    value = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def ramp(lanes: int) -> Expr:
    return tirx.Ramp(0, 1, lanes)


def shuffle(vectors: list[Expr], order: list[int] | range) -> Expr:
    return tirx.Shuffle(vectors, list(order))


def interleave(vectors: list[Expr]) -> Expr:
    lanes = lanes_of(vectors[0])
    return shuffle(vectors, [number * lanes + lane for lane in range(lanes) for number in range(len(vectors))])


def intrinsic(name: str, *arguments: Expr, dtype: str | None = None) -> Expr:
    """Not for `log`, `sin` and their like, which call the C library lane by lane. `vectors` has such functions."""
    return tirx.call_llvm_pure_intrin(dtype or dtype_of(arguments[0]), f"llvm.{name}", *arguments)


def extern(dtype: str, name: str, *arguments: Expr) -> Expr:
    return builder.call_extern(dtype, name, *arguments)


def execute(name: str, *arguments: Expr) -> None:
    builder.evaluate(extern("int32", name, *arguments))


def loop(stop: Expr, start: Expr = 0) -> Any:
    return builder.serial(index(start), index(stop))


def repeat_while(condition: Expr) -> Any:
    return builder.While(condition)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with builder.If(condition), builder.Then():
        yield


def first_case(cases: Sequence[tuple[Expr, Callable[[], None]]]) -> None:
    """An if-else chain. The last case's condition is not tested."""
    (condition, body), *others = cases
    if not others:
        body()
        return
    with builder.If(condition):
        with builder.Then():
            body()
        with builder.Else():
            first_case(others)


class Variable:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, value: Expr) -> None:
        self._cell = builder.alloc_buffer((1,), dtype_of(value), scope="local", layout=None)
        self.set(value)

    def set(self, value: Expr) -> None:
        builder.buffer_store(self._cell, value, [0])

    @property
    def value(self) -> Expr:
        return self._cell[0]


class Memory:
    """Elements of one dtype, as they are stored."""

    def __init__(self, buffer: Any, dtype: str) -> None:
        self._buffer, self.dtype = buffer, dtype

    @staticmethod
    def on_stack(size: int, dtype: str) -> "Memory":
        return Memory(builder.alloc_buffer((size,), STORAGE[dtype], scope="local", layout=None), dtype)

    @staticmethod
    def _at(offset: Expr, lanes: int) -> Expr:
        return index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)

    def load(self, offset: Expr, lanes: int = 1) -> Expr:
        return self._buffer[self._at(offset, lanes)]

    def integer(self, offset: Expr) -> Expr:
        return let(index(self.load(offset)))

    def store(self, offset: Expr, value: Expr) -> None:
        builder.buffer_store(self._buffer, value, [self._at(offset, lanes_of(value))])

    def address(self, offset: Expr) -> Expr:
        return builder.address_of(self.load(offset))

    def prefetch(self, offset: Expr) -> None:
        builder.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", self.address(offset), 0, 3, 1))


def function(
    symbol: str, parameters: dict[str, str | None], prelude: str, body: Callable[[dict[str, Any]], None]
) -> Any:
    """A parameter with a dtype is a `Memory`, and one with None an int32.

    `prelude` is LLVM IR, for the few instructions that TVM cannot express.
    """
    with IRBuilder() as module, builder.prim_func(s_tir=True):
        builder.func_name(symbol)
        builder.func_ret(tvm.ir.PrimType("int32"))
        values = {
            name: builder.arg(name, builder.handle(STORAGE[dtype]) if dtype else builder.int32())
            for name, dtype in parameters.items()
        }
        for name, dtype in parameters.items():
            if dtype:
                buffer = builder.decl_buffer((index(2**60),), STORAGE[dtype], data=values[name], layout=None)
                values[name] = Memory(buffer, dtype)
        with builder.attr(0, "pragma_import_llvm", prelude):
            body(values)
        builder.Return(tirx.const(0, "int32"))
    return module.get().with_attr("global_symbol", symbol)
