"""Choosing each token's entries on a CPU: threads score a few rows together, and then each chooses for whole rows."""

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.compressed import entry_place
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.runs import run_at, run_of
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let, splat, vector
from tscompile.codegen.cpu.vectors import Place
from tscompile.ir.compressed import Select
from tscompile.ir.ops import expect
from tscompile.ir.types import Cache, Tensor, ceil_div, round_up
from tscompile.passes.operations import selection_row
from tscompile.passes.problems import power_of_two
from tscompile.passes.schedule import register_rows
from tscompile.targets import SMALL_STEP


def _ordered(scores: Expr) -> Expr:
    """Unsigned integers in the same order as the floats, so that even NaN gets a place."""
    lanes = tir.lanes_of(scores)
    bits = let(tir.reinterpret(vector("int32", lanes), scores))
    flips = (bits >> splat(31, lanes, "int32")) | splat(-(2**31), lanes, "int32")
    return tir.reinterpret(vector("uint32", lanes), bits ^ flips)


class _Selector:
    def __init__(self, context: Context) -> None:
        self.context, self.op = context, expect(context.spec.anchor.op, Select)
        self.scores, self.stride = context.memory["scratch"], selection_row(self.op)[0]

    def _seen(self, row: Expr) -> tuple[Expr, Expr]:
        """How many entries, and where their pages are listed."""
        run = run_at(self.context, row)
        return let((run.start + row - run.first_row + 1) // self.op.rate), run.pages

    def _score(self, row: Expr, place: Expr, split: Expr, splits: Expr) -> None:
        """Heads lie across a vector, and a block's entries are neighbours in one page."""
        context, op, target = self.context, self.op, self.context.target
        q, weights, name = context.spec.anchor.inputs
        kind, heads = context.spec.type(name, Cache), context.spec.type(weights, Tensor).width
        layout = target.matrix_layout(kind.arithmetic)
        height, block = layout.height, min(power_of_two(register_rows(target)) // 2, kind.page // kind.every)
        padded, (count, pages) = round_up(heads, height), self._seen(row)
        panels, gains = Memory.on_stack(padded * op.head_dim, kind.arithmetic), Memory.on_stack(padded, "f32")
        with tir.when(count > op.picks):
            with tir.loop(padded) as head:
                source = let(tir.minimum(head, heads - 1))
                gains.store(head, tir.select(head < heads, context.read(weights, row, source, 1), splat(0.0, 1)))
                with tir.loop(op.head_dim // layout.run) as part:
                    x = context.read(q, row, source * op.head_dim + part * layout.run, layout.run)
                    panels.store(
                        layout.offset(head, part * layout.run, op.head_dim), vectors.narrow(x, panels.dtype, target)
                    )
            first, stop = (let(tir.divide((count + block - 1) // block * (split + side), splits)) for side in (0, 1))
            with tir.loop(stop, first) as number:
                keys = Place(
                    context.memory[name], entry_place(context, name, op.rate, pages, number * block), kind.depth
                )
                sums = Memory.on_stack(block * height, "f32")
                for key in range(block):
                    sums.store(key * height, splat(0.0, height))
                with tir.loop(padded // height) as panel:
                    right = Place(panels, panel * (height * op.head_dim))
                    for key, x in enumerate(
                        vectors.panel_product(target, block, keys, right, layout, op.head_dim, None)
                    ):
                        positive, gain = tir.maximum(x, splat(0.0, height)), gains.load(panel * height, height)
                        sums.store(key * height, vectors.fma(positive, gain, sums.load(key * height, height)))
                for key in range(block):
                    self.scores.store(place + number * block + key, vectors.total(sums.load(key * height, height)))

    def _reaching(self, place: Expr, count: Expr, bound: Expr) -> Expr:
        """How many of the scores are at least `bound`, which may be one more than any."""
        lanes, whole = self.context.target.lanes, let(count // self.context.target.lanes)
        counts, least = Variable(splat(0, lanes, "int32")), let(splat((bound - 1).astype("uint32"), lanes))
        with tir.loop(whole) as part:
            counts.set(
                counts.value
                + (_ordered(self.scores.load(place + part * lanes, lanes)) > least).astype(vector("int32", lanes))
            )
        total = Variable(index(vectors.total(counts.value)))
        with tir.loop(count, whole * lanes) as entry:
            total.set(total.value + index(index(_ordered(self.scores.load(place + entry))) >= bound))
        return let(total.value)

    def _choose(self, row: Expr, place: Expr) -> None:
        """The last chosen score is found bit by bit."""
        op, (count, _), (out,) = self.op, self._seen(row), self.context.spec.anchor.outputs

        def all_of_them() -> None:
            with tir.loop(count) as entry:
                self.context.write(out, row, entry, entry.astype("float32"))

        def the_best() -> None:
            bound, filled = Variable(index(0)), Variable(index(0))
            with tir.loop(32) as bit:
                higher = let(bound.value + (index(2**31) >> bit))
                bound.set(tir.select(self._reaching(place, count, higher) >= op.picks, higher, bound.value))
            ties = Variable(op.picks - self._reaching(place, count, bound.value + 1))
            with tir.loop(count) as entry:
                score = let(index(_ordered(self.scores.load(place + entry))))
                with tir.when(score + index(ties.value > 0) > bound.value):
                    self.context.write(out, row, filled.value, entry.astype("float32"))
                    filled.set(filled.value + 1)
                    ties.set(ties.value - index(score == bound.value))

        tir.first_case([(count <= op.picks, all_of_them), (None, the_best)])

    def emit(self) -> None:
        """A wave of rows takes two phases."""
        team, wave = self.context.team, self.context.spec.schedule.m
        waves = 1 if wave < SMALL_STEP else ceil_div(max(self.context.target.buckets), wave)
        with team.phase(2 * waves) as number:
            last = run_of(self.context, self.context.memory["count"].integer(0) - 1)
            first = let(number // 2 * wave)
            live = let(tir.minimum(last.row(last.end) - first, wave))

            def score() -> None:
                splits = let(tir.divide(team.parts + live - 1, live))
                start, stop = team.share(live * splits)
                with tir.loop(stop, start) as unit:
                    local = let(tir.divide(unit, splits))
                    self._score(let(first + local), let(local * self.stride), let(tir.remainder(unit, splits)), splits)

            def choose() -> None:
                start, stop = team.share(live)
                with tir.loop(stop, start) as local:
                    self._choose(let(first + local), let(local * self.stride))

            with tir.when(live > 0):
                tir.first_case([(number % 2 == 0, score), (None, choose)])


def emit(context: Context) -> None:
    _Selector(context).emit()
