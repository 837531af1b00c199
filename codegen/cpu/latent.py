"""Latent attention on a CPU. A latent is stored once, as a row, so here it is the queries that lie across a vector."""

from tscompile.codegen.cpu import isa, tir, vectors
from tscompile.codegen.cpu.attention import LOWEST, PageWalk
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, let, splat
from tscompile.codegen.cpu.vectors import CACHE_LINE, Place
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import LatentAttention, expect
from tscompile.ir.types import ITEM_BYTES, Cache, Tensor, round_up
from tscompile.passes.problems import power_of_two
from tscompile.passes.schedule import register_rows


class LatentWalk(PageWalk):
    def __init__(self, context: Context, scale: float, parts: list[tuple[str, Memory, Cache]]) -> None:
        """`parts` are the queries and the keys of each product in a score. The first one's keys are also the values."""
        super().__init__(context, parts[0][2])
        self.scale = scale * LOG2_E
        self.layout = self.target.matrix_layout(self.cache.arithmetic)
        self.height, self.block = self.layout.height, power_of_two(register_rows(self.target)) // 2
        rows = round_up(self.spec.schedule.m, self.height)
        self.parts = [  # each with the panels of its queries
            (query, Memory.on_stack(rows * kind.depth, kind.arithmetic), keys, kind) for query, keys, kind in parts
        ]
        self.sums = Memory.on_stack(rows * self.cache.depth, "f32")
        self.peaks, self.totals = Memory.on_stack(rows, "f32"), Memory.on_stack(rows, "f32")
        self.scores = Memory.on_stack(self.cache.page * self.height, "f32")  # [key, row]
        self.shares = Memory.on_stack(self.cache.page * self.height, self.cache.arithmetic)  # [key / run, row, run]
        self.decays = Memory.on_stack(self.height, "f32")

    def begin(self, first_row: Expr, head: Expr, rows: Expr) -> None:
        height, run = self.height, self.layout.run
        with tir.loop((rows + height - 1) // height * height) as row:
            self.peaks.store(row, splat(LOWEST, 1))
            self.totals.store(row, splat(0.0, 1))
            with tir.loop(self.cache.depth // height) as part:
                self.sums.store(row * self.cache.depth + part * height, splat(0.0, height))
            source = let(tir.minimum(row, rows - 1))
            for name, panels, _, kind in self.parts:
                stride = self.spec.type(name, Tensor).stride
                start = let((first_row + source // self.group) * stride + source % self.group * kind.head_dim)
                with tir.loop(kind.head_dim // run) as part:
                    q = vectors.read(self.context.memory[name], start + part * run, run)
                    place = self.layout.offset(row, part * run, kind.depth)
                    panels.store(place, vectors.narrow(q, panels.dtype, self.target))

    def total(self, row: Expr) -> Expr:
        return self.totals.load(row)

    def _score(self, first: Expr, keys: Expr, here: Expr) -> None:
        with tir.loop((keys + self.block - 1) // self.block) as number:
            key, products = let(number * self.block), []
            for _, panels, cache, kind in self.parts:
                left, right = Place(cache, here + key * kind.depth, kind.depth), Place(panels, first * kind.depth)
                products.append(
                    vectors.panel_product(self.target, self.block, left, right, self.layout, kind.head_dim, None)
                )
            for row, (latent, *rotated) in enumerate(zip(*products, strict=True)):
                self.scores.store((key + row) * self.height, sum(rotated, latent) * self.scale)

    def _softmax(self, first: Expr, keys: Expr, lead: Expr) -> None:
        height, run = self.height, self.layout.run
        rows = tir.ramp(height) + splat(first.astype("int32"), height)
        reach = splat((lead + 1).astype("int32"), height) * splat(self.group, height, "int32")
        old = let(self.peaks.load(first, height))
        peak, total = Variable(old), Variable(splat(0.0, height))
        with tir.loop((keys + run - 1) // run * run) as key:
            visible = splat(((key + 1) * self.group).astype("int32"), height) <= reach + rows
            scores = let(tir.select(visible, self.scores.load(key * height, height), splat(2 * LOWEST, height)))
            self.scores.store(key * height, scores)
            peak.set(tir.maximum(peak.value, scores))
        with tir.loop((keys + run - 1) // run) as turn:
            exponents = (self.scores.load((turn * run + part) * height, height) - peak.value for part in range(run))
            shares = [vectors.bounded_exp2(x, coarse=run > 1) for x in exponents]
            stored = [vectors.narrow(x, self.shares.dtype, self.target) for x in shares]
            self.shares.store(turn * run * height, tir.interleave(stored))
            total.set(sum(shares, total.value))
        decay = vectors.exp2(old - peak.value)
        self.decays.store(0, decay)
        self.totals.store(first, self.totals.load(first, height) * decay + total.value)
        self.peaks.store(first, peak.value)

    def _add(self, sums: Expr, values: Expr, shares: Expr) -> Expr:
        if self.layout.run == 1:
            return vectors.fma(vectors.widen(values, self.cache.dtype), splat(shares, self.height), sums)
        pairs, both = tir.reinterpret(f"int32x{self.height}", values), tir.reinterpret("int32", shares)
        return isa.by_parts(2, isa.current().bf16_dot, sums, pairs, splat(both, self.height))

    def _accumulate(self, first: Expr, live: Expr, keys: Expr, here: Expr, following: Expr) -> None:
        """It also requests the next page, since a few rows are bound by memory."""
        (_, _, latents, kind), height, count = self.parts[0], self.height, min(self.block, self.height)
        run = self.layout.run
        with tir.loop((live + count - 1) // count) as number, tir.loop(kind.head_dim // height) as part:
            places = [let((first + number * count + row) * kind.depth + part * height) for row in range(count)]
            decays = (self.decays.load(number * count + row) for row in range(count))
            sums = [
                Variable(self.sums.load(place, height) * decay) for place, decay in zip(places, decays, strict=True)
            ]
            with tir.loop((keys + run - 1) // run) as turn:
                for line in range(0, run * height, CACHE_LINE // ITEM_BYTES[kind.dtype]):
                    latents.prefetch(following + (part * kind.page + turn * run) * height + line)
                starts = (here + tir.minimum(turn * run + key, keys - 1) * kind.depth for key in range(run))
                values = let(tir.interleave([latents.load(start + part * height, height) for start in starts]))
                for row, cell in enumerate(sums):
                    shares = self.shares.load((turn * height + number * count + row) * run, run)
                    cell.set(self._add(cell.value, values, shares))
            for place, cell in zip(places, sums, strict=True):
                self.sums.store(place, cell.value)

    def attend(self, rows: Expr, lead: Expr, here: Expr, following: Expr) -> None:
        keys = let(tir.minimum(lead + rows // self.group, self.cache.page))
        with tir.loop((rows + self.height - 1) // self.height) as number:
            first = let(number * self.height)
            self._score(first, keys, here)
            self._softmax(first, keys, lead)
            self._accumulate(first, let(tir.minimum(rows - first, self.height)), keys, here, following)


def emit(context: Context) -> None:
    spec, names = context.spec, context.spec.anchor.inputs
    parts = [(q, context.memory[keys], spec.type(keys, Cache)) for q, keys in zip(names[:2], names[2:], strict=True)]
    LatentWalk(context, expect(spec.anchor.op, LatentAttention).scale, parts).emit()
