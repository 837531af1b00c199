"""The sequences of a step, as a CPU's kernels read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tscompile.codegen.cpu import tir
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.tir import Expr, let
from tsrun.step import SEQUENCE_FIELDS


@dataclass(frozen=True)
class Run:
    """A sequence's part of the step."""

    first_row: Expr
    start: Expr
    end: Expr
    pages: Expr

    def row(self, position: Expr) -> Expr:
        return let(self.first_row + position - self.start)


def run_of(context: Context, sequence: Expr) -> Run:
    fields = range(len(SEQUENCE_FIELDS))
    first_row, count, end, pages = (context.memory["sequences"].integer(sequence * len(fields) + at) for at in fields)
    return Run(first_row, let(end - count), end, pages)


def run_at(context: Context, row: Expr) -> Run:
    sequence = tir.Variable(tir.index(0))
    with tir.loop(context.memory["count"].integer(0), 1) as other, tir.when(run_of(context, other).first_row <= row):
        sequence.set(other)
    return run_of(context, sequence.value)


@contextmanager
def runs(context: Context) -> Iterator[Run]:
    with tir.loop(context.memory["count"].integer(0)) as sequence:
        yield run_of(context, sequence)
