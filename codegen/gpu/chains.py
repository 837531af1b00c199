"""Chains of operations as Triton source."""

from collections.abc import Iterator
from dataclasses import dataclass

from tscompile.codegen.spec import Chain, Spec
from tscompile.codegen.tiles import Function, Tiles
from tscompile.ir.ops import Clamp, Norm, expect
from tscompile.ir.quantized import FP8_LARGEST
from tscompile.ir.types import ITEM_BYTES, Cache, Quantization, Tensor, Weight

TRITON_DTYPES = {
    "bf16": "tl.bfloat16",
    "f16": "tl.float16",
    "f32": "tl.float32",
    "fp8": "tl.float8e4nv",
    "i8": "tl.int8",
}


def weight_tile(name: str, kind: Weight, rows: object, start: object, columns: int) -> str:
    """A call that decodes part of a quantized weight."""
    format = expect(kind.quantization, Quantization)
    parts = ", ".join(name + suffix if suffix in kind.parts else "None" for suffix in ("", "_scales", "_zeros"))
    return f"weight_tile({parts}, {rows}, {start}, {columns}, {kind.shape[1]}, {format.element!r}, {format.group})"


@dataclass(frozen=True)
class Code:
    """An expression. Arithmetic on it writes a longer one."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: object) -> "Code":
        return Code(f"({self} + {other})")

    def __sub__(self, other: object) -> "Code":
        return Code(f"({self} - {other})")

    def __mul__(self, other: object) -> "Code":
        return Code(f"({self} * {other})")

    def __truediv__(self, other: object) -> "Code":
        return Code(f"({self} / {other})")

    def __rtruediv__(self, other: object) -> "Code":
        return Code(f"({other} / {self})")

    def __floordiv__(self, other: object) -> "Code":
        return Code(f"({self} // {other})")

    def __mod__(self, other: object) -> "Code":
        return Code(f"({self} % {other})")


class SourceTiles(Tiles):
    """A tile of `columns` columns from `start`, over the rows in `row`, of which those in `live` exist.

    The lines come in three lists, so that a template can put the wait for the previous kernel, and the anchor's own
    work, between them: `early` needs no activation, `loads` reads activations, and `work` is the rest.
    """

    def __init__(self, spec: Spec, chain: Chain, columns: int, step: int, numbers: Iterator[int]) -> None:
        super().__init__(spec, chain)
        self.columns, self.step, self._numbers = columns, step, numbers
        self.early: list[str] = []
        self.loads: list[str] = []
        self.work: list[str] = []
        self._live = [] if spec.schedule.algorithm == "gemv" else ["live"]

    @property
    def lines(self) -> list[str]:
        return self.early + self.loads + self.work

    def _name(self, lines: list[str], value: object) -> Code:
        name = f"t{next(self._numbers)}"
        lines.append(f"{name} = {value}")
        return Code(name)

    def _column(self, shrink: int) -> Code:
        return Code(f"(start // {shrink} + tl.arange(0, {self.columns // shrink})[None, :])")

    def _inside(self, shrink: int) -> list[str]:
        if self.step < self.columns:
            return [f"(tl.arange(0, {self.columns // shrink})[None, :] < {self.step // shrink})"]
        return [f"({self._column(shrink)} < {self.chain.width // shrink})"] if self.chain.width % self.step else []

    def _load(self, lines: list[str], pointer: object, masks: list[str]) -> Code:
        mask = f", mask={' & '.join(masks)}, other=0" if masks else ""
        return self._name(lines, f"tl.load({pointer}{mask})")

    def _store(self, pointer: object, tile: Code, dtype: str, shrink: int, *masks: str) -> None:
        mask = " & ".join([*self._live, *self._inside(shrink), *masks]) or None
        self.work.append(f"tl.store({pointer}, narrow({tile}, {TRITON_DTYPES[dtype]}), mask={mask})")

    def _index(self, name: str) -> Code:
        value = self._load(self.early, f"{name} + row", self._live)
        if name == "tokens":  # a negative one names the seat whose last sampled token it stands for
            return self._name(self.early, f"tl.load(feed + ~{value}, mask={value} < 0, other={value})")
        return value

    def read(self, name: str, shrink: int = 1, period: int | None = None, offset: int = 0) -> Code:
        kind, column = self.spec.types[name], self._column(shrink)
        column = column % period if period else column + offset
        if isinstance(kind, Tensor):
            value = self._load(
                self.loads, f"{name} + row * {kind.stride} + {column}", self._live + self._inside(shrink)
            )
        else:
            value = self._load(self.early, f"{name} + {column}", self._inside(shrink))
        return Code(f"{value}.to(tl.float32)")

    def scalar(self, name: str, column: int) -> Code:
        place = f"{name} + row * {self.spec.type(name, Tensor).stride} + {column}"
        return Code(f"{self._load(self.loads, place, self._live)}.to(tl.float32)")

    def write(self, name: str, tile: Code, shrink: int) -> None:
        kind = self.spec.type(name, Tensor)
        if kind.dtype == "i8":
            self._write_blocks(name, kind, tile)
            return
        if kind.dtype == "fp8":  # the tile is whole rows
            step = self.bind(Code(f"tl.max(tl.abs({tile}), 1)[:, None] / {FP8_LARGEST} + 1e-30"))
            place = f"{name}.to(tl.pointer_type(tl.float32)) + row * {kind.stride // 4} + {kind.scale_column // 4}"
            self.work.append(f"tl.store({place}, {step} * FP8_PRODUCT, mask=live)")
            tile = tile * f"(1.0 / {step})"
        self._store(f"{name} + row * {kind.stride} + {self._column(shrink)}", tile, kind.dtype, shrink)

    def _write_blocks(self, name: str, kind: Tensor, tile: Code) -> None:
        rounded, row = self._name(self.work, f"round_blocks({tile})"), Code("row")
        # Told of the runs, Triton stores 16 bytes at once.
        places = f"tl.max_contiguous(tl.multiple_of({kind.code_place(row, self._column(1))}, (1, 16)), (1, 16))"
        self._store(f"{name} + {places}", Code(f"{rounded}[0]"), "i8", 1)
        column, mask = self._column(32), " & ".join(["live", *self._inside(32)])
        words = f"({name} + {kind.block_place(row, column * 32)}).to(tl.pointer_type(tl.int32)) + {column % 4}"
        self.work.append(f"tl.store({words}, {rounded}[1], mask={mask})")

    def gather(self, table: str, index: str) -> Code:
        kind, row = self.spec.types[table], Code(f"{self._index(index)}.to(tl.int64)")
        if isinstance(kind, Weight) and kind.quantization:
            values = self._name(self.early, weight_tile(table, kind, row, "start", self.columns))
            return values * self._load(self.early, f"{table}_rows + {row}", [])
        if isinstance(kind, Tensor):
            offset = row * kind.stride + self._column(1)
        else:
            offset = expect(kind, Weight).offset(row, self._column(1))
        return Code(f"{self._load(self.loads, f'{table} + {offset}', self._live + self._inside(1))}.to(tl.float32)")

    def take_columns(self, name: str, order: str) -> Code:
        column = f"tl.maximum({self.read(order)}.to(tl.int32), 0)"
        place = f"{name} + row * {self.spec.type(name, Tensor).stride} + {column}"
        return Code(f"{self._load(self.loads, place, self._live)}.to(tl.float32)")

    def look_up(self, table: str, places: str, turns: int, length: int) -> Code:
        return self._load(self.loads, f"{table} + row % {turns} * {length} + {self.read(places)}.to(tl.int32)", [])

    def unless_negative(self, guard: Code, tile: Code) -> Code:
        return Code(f"tl.where({guard} < 0, 0.0, {tile})")

    def position(self, index: str) -> Code:
        return Code(f"{self._index(index)}.to(tl.float32)")

    def _cache_places(self, cache: str, slots: str, shrink: int) -> str:
        kind, slot, column = self.spec.type(cache, Cache), self._index(slots), self._column(shrink)
        page = f"{slot // kind.page}.to(tl.int64) * {self.spec.page_bytes // ITEM_BYTES[kind.dtype]}"
        within = kind.offset(column // kind.head_dim, slot % kind.page, column % kind.head_dim)
        return f"{cache} + {page} + {within}"

    def write_cache(self, cache: str, slots: str, tile: Code, shrink: int) -> None:
        kind = self.spec.type(cache, Cache)
        kept = [f"({(self._index(slots) + 1) % kind.every} == 0)"] if kind.every > 1 else []
        self._store(self._cache_places(cache, slots, shrink), tile, kind.dtype, shrink, *kept)

    def read_cache(self, cache: str, slots: str) -> Code:
        value = self._load(self.loads, self._cache_places(cache, slots, 1), self._live + self._inside(1))
        return Code(f"{value}.to(tl.float32)")

    def standardise(self, x: Code, norm: Norm) -> Code:
        if norm.centred:
            centred = f"{x} - tl.sum({x}, 1)[:, None] / {norm.span}"
            x = self.bind(Code(f"tl.where({' & '.join(self._inside(1)) or True}, {centred}, 0.0)"))
        return x * f"tl.rsqrt(tl.sum({x * x}, 1)[:, None] / {norm.span} + {norm.epsilon!r})"

    def unzip(self, tile: Code) -> tuple[Code, Code]:
        pair = self._name(self.work, f"split_pairs({tile})")
        return Code(f"{pair}[0]"), Code(f"{pair}[1]")

    def zip(self, even: Code, odd: Code) -> Code:
        return Code(f"tl.interleave({even}, {odd})")

    def call(self, function: Function, tile: Code) -> Code:
        forms = {"relu": "tl.where({0} < 0, 0.0, {0})", "round_byte": "tl.clamp(tl.floor({0} + 0.5), -127.0, 127.0)"}
        return Code(forms.get(function, f"tl.{function}({{0}})").format(tile))

    def clamp(self, tile: Code, op: Clamp) -> Code:
        rest = f"tl.where({tile} < {-op.limit}, {-op.limit}, {tile})" if op.symmetric else tile
        return Code(f"tl.where({tile} > {op.limit}, {op.limit}, {rest})")

    def bind(self, tile: Code) -> Code:
        return self._name(self.work, tile)
