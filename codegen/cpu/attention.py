"""Paged attention on a CPU, one page at a time with a running softmax.

A row is one query head of one token. The rows of a tile share a KV head, so each page is read once for all of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial, reduce

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.rows import Context, page_offset
from tscompile.codegen.cpu.runs import runs
from tscompile.codegen.cpu.sparse import Chooser
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let, splat
from tscompile.codegen.cpu.vectors import Ahead, Place
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import PagedAttention, expect
from tscompile.ir.sparse import BudgetedAttention
from tscompile.ir.types import Cache, Tensor, ceil_div, round_up
from tscompile.passes.memory import partial_width
from tscompile.passes.schedule import register_rows

HEADROOM = 8.0  # powers of two by which a score may pass the peak that its row is scaled to
LOWEST = -1e30  # finite, so that a row with nothing visible yet gives zeros and not NaN


class PageWalk(ABC):
    """Deals tiles out to threads, takes each through its pages, and merges the splits of a context."""

    window: int | None = None
    chooser: Chooser | None = None
    _sequence_tokens: Expr
    steps: Sequence[Memory] = ()
    sums: Memory  # [row, depth]
    peaks: Memory

    def __init__(self, context: Context, cache: Cache) -> None:
        self.context, self.spec, self.target, self.cache = context, context.spec, context.target, cache
        self.q_type, self.out = (
            self.spec.type(self.spec.anchor.inputs[0], Tensor),
            context.memory[self.spec.anchor.outputs[0]],
        )
        self.group = self.q_type.width // (cache.heads * cache.head_dim)
        self.tile_tokens = self.spec.schedule.m // self.group
        self.piece = math.gcd(cache.head_dim, 2 * self.target.lanes)

    @abstractmethod
    def begin(self, first_row: Expr, head: Expr, rows: Expr) -> None: ...

    @abstractmethod
    def attend(self, rows: Expr, lead: Expr, here: Expr, following: Expr) -> None:
        """One page. `lead` is the position of the tile's first token, counted from the start of the page."""

    @abstractmethod
    def total(self, row: Expr) -> Expr: ...

    def _place(self, first_row: Expr, head: Expr, row: Expr) -> Expr:
        """Of a tile's row in q, and in the output."""
        query_head = head * self.group + row % self.group
        return (first_row + row // self.group) * self.q_type.stride + query_head * self.cache.head_dim

    def _in_steps(self, x: Expr, which: int, head: Expr, column: Expr) -> Expr:
        """An 8-bit cache counts in each channel's step. The keys' steps go into q, and the values' into the result."""
        return x * self.steps[which].load(head * self.cache.head_dim + column, self.piece) if self.steps else x

    def walk(
        self, first_row: Expr, position: Expr, tokens: Expr, pages: Expr, head: Expr, split: Expr, splits: Expr
    ) -> None:
        """Attends to one split's share of the keys."""
        cache, rows = self.cache, let(tokens * self.group)
        first = tir.maximum(position - self.window + 1, 0) // cache.page if self.window else index(0)
        last = let((position + tokens - 1) // cache.page)
        page = Variable(first + tir.remainder(split + head, splits))
        if chooser := self.chooser:  # the chosen pages are walked as a short sequence, whose last page is the token's
            skipped = Variable(index(0))  # not a select, which TVM would take minutes to simplify in each address
            with tir.when(self._sequence_tokens == 1), tir.when(last >= chooser.op.pages):
                chooser.choose(first_row, head, pages, last, let(page.value), splits)
                skipped.set(last - (chooser.op.pages - 1))
            position, last = Variable(position - skipped.value * cache.page).value, Variable(last - skipped.value).value

        def start_of(number: Expr) -> Expr:
            number = tir.minimum(number, last)
            if chooser:
                cell = Variable(number)
                with tir.when(skipped.value > 0):
                    cell.set(chooser.chosen.load(cell.value))
                number = cell.value
            stored = self.context.memory["pages"].integer(pages + number)
            return let(page_offset(self.spec, cache, stored) + head * cache.head_size)

        with tir.repeat_while(page.value <= last):
            self.attend(rows, position - page.value * cache.page, start_of(page.value), start_of(page.value + splits))
            page.set(page.value + splits)

    def _tile(
        self, first_row: Expr, position: Expr, tokens: Expr, pages: Expr, head: Expr, split: Expr, splits: Expr
    ) -> None:
        cache, rows = self.cache, let(tokens * self.group)
        self.begin(first_row, head, rows)
        self.walk(first_row, position, tokens, pages, head, split, splits)
        with tir.loop(rows) as row:
            total = let(self.total(row))
            if self.spec.schedule.splits:
                scratch, place = self.context.memory["scratch"], self._partial(head * self.group + row, split)
                scratch.store(place, self.sums.load(row * cache.depth, cache.depth))
                scratch.store(place + cache.depth, tir.shuffle([self.peaks.load(row), total], range(2)))
            else:
                self._store(self._place(first_row, head, row), row * cache.depth, total, head)

    def _partial(self, query_head: Expr, split: Expr) -> Expr:
        return (query_head * self.spec.schedule.splits + split) * partial_width(self.cache)

    def _store(self, place: Expr, sums: Expr, total: Expr, head: Expr) -> None:
        scale = let(1.0 / total)
        with tir.loop(self.cache.head_dim // self.piece) as part:
            result = self._in_steps(
                self.sums.load(sums + part * self.piece, self.piece) * scale, 1, head, part * self.piece
            )
            self.out.store(place + part * self.piece, vectors.narrow(result, self.out.dtype, self.target))

    def _combine(self, splits: Expr) -> None:
        """Merges the splits of the step's one token."""
        scratch, depth = self.context.memory["scratch"], self.cache.depth
        with self.context.team.each(self.cache.heads * self.group) as head:
            peak, total, sums = Variable(splat(LOWEST, 1)), Variable(splat(0.0, 1)), Variable(splat(0.0, depth))
            with tir.loop(splits) as split:
                peak.set(tir.maximum(peak.value, scratch.load(self._partial(head, split) + depth)))
            with tir.loop(splits) as split:
                place = self._partial(head, split)
                share = vectors.exp2(scratch.load(place + depth) - peak.value)
                total.set(total.value + scratch.load(place + depth + 1) * share)
                sums.set(sums.value + scratch.load(place, depth) * share)
            self.sums.store(0, sums.value)
            self._store(head * self.cache.head_dim, 0, total.value, head // self.group)

    def _tile_size(self, head: Expr) -> Expr:
        """A run's tiles are alike. For a lone one, the heads that do not come round to every thread get more tiles."""
        if self.tile_tokens == 1:
            return index(1)
        heads, parts, tokens = self.cache.heads, self.context.team.parts, let(tir.maximum(self._sequence_tokens, 1))
        spare, alone = let(tir.remainder(heads, parts)), self.context.memory["count"].integer(0) == 1
        tiles = Variable((tokens + self.tile_tokens - 1) // self.tile_tokens)
        with tir.when(alone), tir.when(head >= heads - spare):
            tiles.set(tir.maximum(tiles.value, tir.divide(parts, spare)))
        return let(tir.divide(tokens + tiles.value - 1, tiles.value))

    def _tiles(self, splits: Expr) -> None:
        """They are dealt out in turn, since later tiles of a prompt cost more."""
        team, dealt = self.context.team, Variable(index(0))
        with runs(self.context) as run:
            self._sequence_tokens = let(run.end - run.start)
            with tir.loop(self.cache.heads) as head:
                size = self._tile_size(head)
                tiles = let(tir.divide(self._sequence_tokens + size - 1, size))
                with tir.loop(tiles) as tile, tir.loop(splits) as split, team.in_turn(dealt):
                    position = let(run.start + tile * size)
                    tokens = let(tir.minimum(run.end - position, size))
                    self._tile(run.row(position), position, tokens, run.pages, head, split, splits)

    def emit(self) -> None:
        team, most = self.context.team, max(1, self.spec.schedule.splits)
        even = tir.remainder(self.cache.heads, team.parts) == 0
        splits = let(tir.select(even, index(1), tir.minimum(team.parts, most)))
        with team.phase():
            if self.chooser:
                self.chooser.sketch_filled_pages()
            self._tiles(splits)
        if self.spec.schedule.splits:
            self._combine(splits)


class _Attention(PageWalk):
    def __init__(self, context: Context) -> None:
        spec, node = context.spec, context.spec.anchor
        super().__init__(context, cache := spec.type(node.inputs[1], Cache))
        self.op, lanes = expect(node.op, PagedAttention), self.target.lanes
        self.q, self.keys, self.values, *self.steps = map(context.memory.__getitem__, node.inputs)
        self.window, self.chooser = self.op.window, Chooser(context) if isinstance(self.op, BudgetedAttention) else None
        self.block = ceil_div(spec.schedule.m, ceil_div(spec.schedule.m, register_rows(self.target)))
        rows, operand = round_up(spec.schedule.m, self.block), cache.arithmetic
        self.queries = Memory.on_stack(rows * cache.depth, operand)
        self.sums = Memory.on_stack(rows * cache.depth, "f32")
        self.peaks = Memory.on_stack(rows, "f32")
        self.totals = Memory.on_stack(rows * lanes, "f32")  # a vector each, added up only at the end
        self.scores = Memory.on_stack(self.block * cache.page, "f32")
        self.shares = Memory.on_stack(self.block * cache.page, operand)
        self.decays = Memory.on_stack(self.block, "f32")

    def begin(self, first_row: Expr, head: Expr, rows: Expr) -> None:
        depth, lanes = self.cache.depth, self.target.lanes
        with tir.loop(rows) as row:
            self.peaks.store(row, splat(LOWEST, 1))
            self.totals.store(row * lanes, splat(0.0, lanes))
            with tir.loop(depth // lanes) as part:
                self.sums.store(row * depth + part * lanes, splat(0.0, lanes))
            with tir.loop(self.cache.head_dim // self.piece) as part:
                q = vectors.read(self.q, self._place(first_row, head, row) + part * self.piece, self.piece)
                q = self._in_steps(q, 0, head, part * self.piece)
                self.queries.store(row * depth + part * self.piece, vectors.narrow(q, self.queries.dtype, self.target))

    def _parts(self, values: Expr) -> list[Expr]:
        lanes = self.target.lanes
        return [tir.shuffle([values], range(start, start + lanes)) for start in range(0, self.cache.page, lanes)]

    def _share(self, local: Expr, row: Expr, exponents: Expr, decay: Expr) -> None:
        lanes, dtype = self.target.lanes, self.shares.dtype
        shares = vectors.bounded_exp2(exponents, coarse=dtype == "bf16")
        self.totals.store(row * lanes, sum(self._parts(shares), self.totals.load(row * lanes, lanes) * decay))
        self.decays.store(local, decay)
        self.shares.store(local * self.cache.page, vectors.narrow(shares, dtype, self.target))

    def _softmax(self, first: Expr, live: Expr, lead: Expr) -> None:
        """Most pages are wholly visible and have no score far above a row's peak, which can then stay as it is."""
        page, lanes, scale = self.cache.page, self.target.lanes, self.op.scale * LOG2_E
        masked = lead + first // self.group < page - 1
        if self.window:
            masked = tir.either(masked, lead + (first + live - 1) // self.group >= self.window)
        excess = Variable(splat(tir.select(masked, splat(math.inf, 1), splat(0.0, 1)), lanes))
        with tir.loop(live) as local:
            best = reduce(tir.maximum, self._parts(let(self.scores.load(local * page, page))))
            excess.set(tir.maximum(excess.value, best * scale - self.peaks.load(first + local)))

        def keep_peaks() -> None:
            with tir.loop(live) as local:
                scores, peak = self.scores.load(local * page, page), splat(-self.peaks.load(first + local), page)
                self._share(local, first + local, vectors.fma(scores, splat(scale, page), peak), splat(1.0, 1))

        rises = partial(self._raise_peaks, first, live, lead)
        tir.first_case([(vectors.greatest(excess.value) < HEADROOM, keep_peaks), (None, rises)])

    def _raise_peaks(self, first: Expr, live: Expr, lead: Expr) -> None:
        page = self.cache.page
        with tir.loop(live) as local:
            row = let(first + local)
            age = splat((lead + row // self.group).astype("int32"), page) - tir.ramp(page)
            visible = tir.reinterpret(f"uint32x{page}", age) < splat(self.op.window or 2**31 - 1, page, "uint32")
            scaled = self.scores.load(local * page, page) * (self.op.scale * LOG2_E)
            scores = let(tir.select(visible, scaled, splat(-math.inf, page)))
            old = let(self.peaks.load(row))
            peak = let(tir.maximum(old, vectors.greatest(scores)))
            self.peaks.store(row, peak)
            self._share(local, row, scores - peak, vectors.exp2(old - peak))

    def attend(self, rows: Expr, lead: Expr, here: Expr, following: Expr) -> None:
        """A few rows are bound by memory, so they prefetch the values, and then the next keys."""
        cache, layout, height = self.cache, self.cache.layout, self.cache.layout.height
        with tir.loop((rows + self.block - 1) // self.block) as block:
            first = let(block * self.block)
            live = let(tir.minimum(rows - first, self.block))

            def product(count: int, left: Place, right: Place, depth: int, ahead: Ahead) -> list[Expr]:
                return vectors.panel_product(self.target, count, left, right, layout, depth, ahead)

            def score(count: int) -> None:
                with tir.loop(cache.page // height) as panel:
                    offset = here + panel * (height * cache.depth)
                    left = Place(self.queries, first * cache.depth, cache.depth)
                    scores = product(count, left, Place(self.keys, offset), cache.head_dim, Ahead(self.values, offset))
                    for row, value in enumerate(scores):
                        self.scores.store(row * cache.page + panel * height, value)

            def accumulate(count: int) -> None:
                with tir.loop(cache.depth // height) as panel:
                    offset = panel * (height * cache.page)
                    left, right = Place(self.shares, 0, cache.page), Place(self.values, here + offset)
                    sums = product(count, left, right, cache.page, Ahead(self.keys, following + offset))
                    for row, value in enumerate(sums):
                        place, decay = (
                            (first + row) * cache.depth + panel * height,
                            splat(self.decays.load(row), height),
                        )
                        self.sums.store(place, vectors.fma(self.sums.load(place, height), decay, value))

            vectors.by_row_count(live, self.block, score)
            self._softmax(first, live, lead)
            vectors.by_row_count(live, self.block, accumulate)

    def total(self, row: Expr) -> Expr:
        return vectors.total(self.totals.load(row * self.target.lanes, self.target.lanes))


def emit(context: Context) -> None:
    _Attention(context).emit()
