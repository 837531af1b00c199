"""The latest tokens of a sequence on a CPU: those of this step are in activations, and earlier ones in a ring."""

from collections.abc import Callable

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.runs import Run, runs
from tscompile.codegen.cpu.tir import Expr, let
from tscompile.ir.compressed import Recalling
from tscompile.ir.ops import expect
from tscompile.ir.types import ITEM_BYTES, Ring


class Recall:
    """A ring's row holds the operation's recalled inputs side by side."""

    def __init__(self, context: Context) -> None:
        self.context, node = context, context.spec.anchor
        op = expect(node.op, Recalling)
        self.ring, self.names = expect(op.ring, Ring), [node.inputs[place] for place in op.recalled]
        self.whereabouts, self.memory = context.memory[node.inputs[-1]], context.memory[node.outputs[1]]
        self.width = self.ring.width // len(self.names)

    def _word(self, run: Run, index: Expr) -> Expr:
        """The description of a sequence's states runs backwards from its pages."""
        return self.context.memory["pages"].integer(run.pages - 1 - index)

    def place(self, run: Run, state: Expr = 0) -> Expr:
        page = self._word(run, 1 + (self.whereabouts.integer(0) + 1) * self._word(run, 0) + state)
        return let(page * (self.context.spec.page_bytes // ITEM_BYTES[self.ring.dtype]) + self.whereabouts.integer(1))

    def fetch(
        self, run: Run, place: Expr, position: Expr, use: Callable[[Callable[[int, Expr, int], Expr]], None]
    ) -> None:
        """Gives `use` a function from an input's number, a column and a count of lanes to values at the position."""
        ring = self.ring

        def fresh(which: int, column: Expr, lanes: int) -> Expr:
            return self.context.read(self.names[which], run.row(position), column, lanes)

        def kept(which: int, column: Expr, lanes: int) -> Expr:
            start = place + position % ring.rows * ring.width + which * self.width
            return vectors.read(self.memory, start + column, lanes)

        tir.first_case([(position >= run.start, lambda: use(fresh)), (None, lambda: use(kept))])

    def remember(self) -> None:
        """Writes each state after the first, after all parts have read. Only the last may be the first in place."""
        context, ring, lanes = self.context, self.ring, 2 * self.context.target.lanes
        low, high = context.team.share(ring.rows)
        with context.team.phase(), runs(context) as run, tir.loop(self._word(run, 0), 1) as state:
            source, target, last = self.place(run), self.place(run, state), let(self._word(run, 1 + state) - 1)
            with tir.loop(high, low) as slot:
                position = let(last - (last + ring.rows - slot) % ring.rows)

                def store(read: Callable[[int, Expr, int], Expr]) -> None:
                    for which in range(len(self.names)):
                        with tir.loop(self.width // lanes) as part:
                            values = vectors.narrow(read(which, part * lanes, lanes), ring.dtype, context.target)
                            self.memory.store(target + slot * ring.width + which * self.width + part * lanes, values)

                with tir.when(position >= tir.select(source == target, run.start, tir.index(0))):
                    self.fetch(run, source, position, store)
