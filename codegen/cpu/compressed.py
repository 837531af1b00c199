"""Pooling and sparse attention on a CPU."""

import math
from collections.abc import Callable

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.attention import LOWEST
from tscompile.codegen.cpu.latent import LatentWalk
from tscompile.codegen.cpu.rings import Recall
from tscompile.codegen.cpu.rows import Context, page_offset
from tscompile.codegen.cpu.runs import Run, run_at, runs
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let, splat
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.compressed import Pool, SparseAttention
from tscompile.ir.ops import expect
from tscompile.ir.types import Cache, Panels, Tensor

Read = Callable[[int, Expr, int], Expr]


def entry_place(context: Context, name: str, rate: int, pages: Expr, entry: Expr) -> Expr:
    kind, position = context.spec.type(name, Cache), let(entry * rate + rate - 1)
    page = context.memory["pages"].integer(pages + position // kind.page)
    return let(page_offset(context.spec, kind, page) + position % kind.page // kind.every * kind.depth)


def _entry(context: Context, recall: Recall, run: Run, end: Expr, column: Expr, lanes: int) -> Expr:
    """Of the tokens before `end`, by a running softmax."""
    op, bias = expect(context.spec.anchor.op, Pool), context.memory[context.spec.anchor.inputs[2]]
    peak, total, sums = (Variable(splat(value, lanes)) for value in (LOWEST, 0.0, 0.0))
    place, first = recall.place(run), let(end - op.span)
    with tir.loop(end, tir.maximum(first, 0)) as position:
        own = let((position - first) // op.rate * (recall.width // 2) + column)

        def add(read: Read) -> None:
            gate = let((read(1, own, lanes) + bias.load(position % op.rate * recall.width + own, lanes)) * LOG2_E)
            higher = let(tir.maximum(peak.value, gate))
            decay, share = vectors.exp2(peak.value - higher), vectors.exp2(gate - higher)
            sums.set(sums.value * decay + read(0, own, lanes) * share)
            total.set(total.value * decay + share)
            peak.set(higher)

        recall.fetch(run, place, position, add)
    return sums.value / total.value


def emit_pool(context: Context) -> None:
    rate, out, lanes = (
        expect(context.spec.anchor.op, Pool).rate,
        context.spec.anchor.outputs[0],
        2 * context.target.lanes,
    )
    recall, parts = Recall(context), context.spec.type(out, Tensor).width // lanes
    with context.team.phase(), runs(context) as run:
        start, stop = context.team.share((run.end // rate - run.start // rate) * parts)
        with tir.loop(stop, start) as unit:
            end, column = let((run.start // rate + unit // parts + 1) * rate), let(unit % parts * lanes)
            context.write(out, run.row(end - 1), column, _entry(context, recall, run, end, column, lanes))
    recall.remember()


class _Sparse(LatentWalk):
    """A tile is one token's heads. Its keys are copied, a block at a time, into what the walk takes for a page."""

    def __init__(self, context: Context) -> None:
        self.op, self.names = expect(context.spec.anchor.op, SparseAttention), context.spec.anchor.inputs
        self.recall, size, target = self.op.ring and Recall(context), self.op.head_dim, context.target
        stored = (self.op.ring or context.spec.type(self.names[1], Cache)).dtype
        dtype = stored if target.matrix_layout(stored).run > 1 else "f32"
        kind = Cache(1, size, target.page_tokens, size, dtype, Panels(), False, dtype)
        self.staged = Memory.on_stack(kind.head_size, dtype)
        super().__init__(context, self.op.scale, [(self.names[0], self.staged, kind)])

    def _stage(self, run: Run, row: Expr, position: Expr, window: Expr, first: Expr, count: Expr) -> None:
        """Keys are numbered back from the token through its window, and then through its entries."""
        op, context, place = self.op, self.context, self.recall and self.recall.place(run)
        with tir.loop(count) as local:
            key = let(first + local)

            def copy(read: Read) -> None:
                with tir.loop(op.head_dim // self.piece) as part:
                    values = vectors.narrow(read(0, part * self.piece, self.piece), self.staged.dtype, self.target)
                    self.staged.store(local * op.head_dim + part * self.piece, values)

            def cached(name: str, rate: int, entry: Expr) -> None:
                start = entry_place(context, name, rate, run.pages, entry)
                copy(lambda _, column, lanes: vectors.read(context.memory[name], start + column, lanes))

            def recent() -> None:
                if self.recall:
                    self.recall.fetch(run, place, let(position - key), copy)
                else:
                    cached(self.names[1], 1, position - key)

            def pooled() -> None:
                entry = index(context.read(self.names[5], row, key - window, 1)) if op.picks else key - window
                cached(self.names[4], op.rate, entry)

            tir.first_case([(key < window, recent), (None, pooled)][: 1 + bool(op.rate)])

    def walk(
        self, first_row: Expr, position: Expr, tokens: Expr, pages: Expr, head: Expr, split: Expr, splits: Expr
    ) -> None:
        op, run, page = self.op, run_at(self.context, first_row), self.cache.page
        with tir.when(split == 0), tir.loop(self.group) as row:
            self.peaks.store(row, self.context.memory[self.names[2]].load(row) * LOG2_E)
            self.totals.store(row, splat(1.0, 1))
        window, entries = let(tir.minimum(position + 1, op.span)), (position + 1) // op.rate if op.rate else 0
        keys = let(window + (tir.minimum(entries, op.picks) if op.picks else entries))
        first, stop = (let(tir.divide(keys * (split + side), splits)) for side in (0, 1))
        with tir.loop((stop - first + page - 1) // page) as block:
            count = let(tir.minimum(stop - first - block * page, page))
            self._stage(run, first_row, position, window, first + block * page, count)
            self.attend(index(self.group), count - 1, index(0), index(0))

    def _store(self, place: Expr, sums: Expr, total: Expr, head: Expr) -> None:
        size, lanes = self.op.head_dim, math.gcd(self.op.rotary, self.piece)
        with tir.loop(size // lanes, (size - self.op.rotary) // lanes) as part:
            x, turn = (
                let(self.sums.load(sums + part * lanes, lanes)),
                self.context.read(self.names[3], place // self.q_type.stride, part * lanes, lanes),
            )
            cos, sin = (tir.shuffle([turn], [lane // 2 * 2 + side for lane in range(lanes)]) for side in (0, 1))
            partner = tir.shuffle(
                [x, x * -1.0], [lane + 1 if lane % 2 == 0 else lanes + lane - 1 for lane in range(lanes)]
            )
            self.sums.store(sums + part * lanes, x * cos + partner * sin)
        super()._store(place, sums, total, head)


def emit_attention(context: Context) -> None:
    (walk := _Sparse(context)).emit()
    if walk.recall:
        walk.recall.remember()
