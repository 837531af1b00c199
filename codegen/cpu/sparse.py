"""Sketching and choosing pages on a CPU. A vector is over a page's keys, and so a word's codes lie key by key."""

import math

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.rows import Context, page_offset
from tscompile.codegen.cpu.runs import runs
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let, splat, vector
from tscompile.ir.ops import expect
from tscompile.ir.sparse import CODES_PER_WORD, MIDDLE_CODE, BudgetedAttention, Sketch
from tscompile.ir.types import Cache, Tensor

MOST_QUERIES = 4  # whose scores are summed at once


class Chooser:
    def __init__(self, context: Context) -> None:
        spec, node = context.spec, context.spec.anchor
        self.context, self.op, self.cache = (
            context,
            expect(node.op, BudgetedAttention),
            spec.type(node.inputs[1], Cache),
        )
        self.q, self.keys, self.sketches = (context.memory[name] for name in (*node.inputs[:2], node.outputs[1]))
        self.q_type, self.layout = spec.type(node.inputs[0], Tensor), Sketch(self.cache)
        self.group = self.q_type.width // (self.cache.heads * self.cache.head_dim)
        self.depth = self.layout.key_words * CODES_PER_WORD
        self.chosen = Memory.on_stack(self.op.pages, "i64")
        self._queries = Memory.on_stack(self.group * self.depth, "f32")
        self._keys = Memory.on_stack(self.cache.depth * self.cache.page, "f32")

    def _start(self, stored: Expr, head: Expr) -> Expr:
        return let(page_offset(self.context.spec, self.layout.cache, stored) + head * self.layout.words)

    def _sketch(self, stored: Expr, head: Expr) -> None:
        cache, size, keys, start = self.cache, self.cache.page, self._keys, self._start(stored, head)
        source, reach = let(page_offset(self.context.spec, cache, stored)), Variable(splat(0.0, size))
        self.sketches.store(start + self.layout.mean + self.depth - CODES_PER_WORD, splat(0.0, CODES_PER_WORD))
        height, run = cache.layout.height, cache.layout.run
        with tir.loop(size // height) as panel, tir.loop(cache.depth // run) as turn:
            values = vectors.read(self.keys, source + cache.offset(head, panel * height, turn * run), height * run)
            for part in range(run):
                keys.store(
                    (turn * run + part) * size + panel * height, tir.shuffle([values], range(part, height * run, run))
                )
        with tir.loop(cache.head_dim) as column:
            mean = let(vectors.total(keys.load(column * size, size)) / float(size))
            self.sketches.store(start + self.layout.mean + column, mean)
            keys.store(column * size, centred := let(keys.load(column * size, size) - mean))
            reach.set(tir.maximum(reach.value, tir.intrinsic("fabs", centred)))
        steps = let(reach.value * 0.5 + 1e-30)
        self.sketches.store(start + self.layout.steps, steps)
        with tir.loop(self.layout.key_words) as word:
            codes = Variable(splat(0, size, "int32"))
            with tir.loop(tir.minimum(cache.head_dim - word * CODES_PER_WORD, CODES_PER_WORD)) as place:
                level = keys.load((word * CODES_PER_WORD + place) * size, size) / steps + 2.0
                code = tir.minimum(level, splat(3.0, size)).astype(vector("int32", size))
                codes.set(codes.value | code << splat((2 * place).astype("int32"), size))
            self.sketches.store(start + word * size, tir.reinterpret(vector("float32", size), codes.value))

    def sketch_filled_pages(self) -> None:
        memory, team, size, item = self.context.memory, self.context.team, self.cache.page, Variable(index(0))
        with runs(self.context) as run, tir.loop(run.end // size, run.start // size) as page:
            stored = memory["pages"].integer(run.pages + page)
            with tir.loop(self.cache.heads) as head, team.in_turn(item):
                self._sketch(stored, head)

    def _score(self, start: Expr, following: Expr) -> Expr:
        size, lanes, peak = self.cache.page, 2 * self.context.target.lanes, Variable(splat(-math.inf, 1))
        with tir.loop(self.layout.words // 16) as line:
            self.sketches.prefetch(following + 16 * line)
        for first in range(0, self.group, MOST_QUERIES):
            rows = [row * self.depth for row in range(first, min(first + MOST_QUERIES, self.group))]
            best = [Variable(splat(-math.inf, lanes)) for _ in rows]
            with tir.loop(size // lanes) as part:
                sums = [Variable(splat(0.0, lanes)) for _ in rows]
                with tir.loop(self.layout.key_words) as word:
                    stored = self.sketches.load(start + word * size + part * lanes, lanes)
                    words = let(tir.reinterpret(vector("int32", lanes), stored))
                    for place in range(CODES_PER_WORD):
                        code = words >> splat(2 * place, lanes, "int32") & splat(3, lanes, "int32")
                        level = let(code.astype(vector("float32", lanes)) - MIDDLE_CODE)
                        for row, cell in zip(rows, sums, strict=True):
                            q = splat(self._queries.load(row + word * CODES_PER_WORD + place), lanes)
                            cell.set(vectors.fma(level, q, cell.value))
                steps = let(self.sketches.load(start + self.layout.steps + part * lanes, lanes))
                for cell, total in zip(best, sums, strict=True):
                    cell.set(tir.maximum(cell.value, total.value * steps))
            for row, cell in zip(rows, best, strict=True):
                products = (
                    self._queries.load(row + at, CODES_PER_WORD)
                    * self.sketches.load(start + self.layout.mean + at, CODES_PER_WORD)
                    for at in range(0, self.depth, CODES_PER_WORD)
                )
                middle = vectors.total(sum(products, splat(0.0, CODES_PER_WORD)))
                peak.set(tir.maximum(peak.value, vectors.greatest(cell.value) + middle))
        return let(peak.value)

    def choose(self, row: Expr, head: Expr, pages: Expr, last: Expr, first: Expr, stride: Expr) -> None:
        """Fills every `stride`th place of `chosen` from `first`, for a token in page `last` of its sequence."""
        op, size, table = self.op, self.cache.head_dim, self.context.memory["pages"]
        with tir.loop(self.group) as member:
            self._queries.store((member + 1) * self.depth - CODES_PER_WORD, splat(0.0, CODES_PER_WORD))
            with tir.loop(size // (piece := math.gcd(size, CODES_PER_WORD))) as part:
                place = row * self.q_type.stride + (head * self.group + member) * size + part * piece
                self._queries.store(member * self.depth + part * piece, vectors.read(self.q, place, piece))
        with tir.loop(op.pages) as item:
            self.chosen.store(item, tir.select(item <= op.groups, item, last - (op.pages - 1 - item)))
        group = Variable(tir.select(first == 0, stride, first))
        with tir.repeat_while(group.value <= op.groups):
            page, peak = Variable(group.value), Variable(splat(-math.inf, 1))
            with tir.repeat_while(page.value <= last - op.recent):
                ahead = tir.select(
                    page.value + op.groups <= last - op.recent, page.value + op.groups, group.value + stride
                )
                numbers = (page, Variable(tir.minimum(ahead, last)))
                here, following = (self._start(table.integer(pages + number.value), head) for number in numbers)
                score = self._score(here, following)
                with tir.when(score > peak.value):
                    peak.set(score)
                    self.chosen.store(group.value, page.value)
                page.set(page.value + op.groups)
            group.set(group.value + stride)
