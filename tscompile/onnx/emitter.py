"""Turns views and formulas into nodes of the IR."""

from dataclasses import replace
from functools import partial

import numpy as np

from tscompile.families.blocks import Network
from tscompile.ir import ops
from tscompile.ir.constants import Stored
from tscompile.ir.quantized import rearrange_rows
from tscompile.onnx import formulas, matrices
from tscompile.onnx.matrices import Matrix
from tscompile.onnx.values import Known, Probe, Projection, Term, Unraisable, Value, View, check

FURTHEST = 2**22  # of the positions at which masks and rotations are checked


def row(source: str | Projection, width: int, like: View) -> View:
    """All of the source's columns along the last axis, with the tokens where `like` has them."""
    return View(source, np.arange(width).reshape(*like.columns.shape[:-1], width), like.axis)


def _runs(view: View) -> tuple[int, int]:
    """The range of the source's columns that the view holds, in their own order."""
    columns = np.moveaxis(view.columns, view.axis, 0).ravel()
    start, stop = int(columns[0]), int(columns[0]) + len(columns)
    check(np.array_equal(columns, np.arange(start, stop)), "an operand's columns have been reordered")
    check(not view.cached and view.source != "tokens", "it reads the cache or the token ids")
    return start, stop


class Emitter:
    def __init__(self, net: Network) -> None:
        self.net = net
        last = min(net.max_context, FURTHEST) - 2
        far = sorted({min(past, last) for past in (64, 4096, last)})
        self.probes = [Probe(0, 3 if last else 1), *(Probe(past, 2) for past in far)]
        self.caches: set[str] = set()
        self.lookups: list[str] = []
        self.ropes: dict[object, ops.Rope] = {}
        self._tables: list[Matrix] = []
        self._weights: dict[tuple[Matrix, int, int], str] = {}
        self._linears: dict[tuple[Projection, int, int], str] = {}
        self._settled: dict[Term, View] = {}

    def weight(self, matrix: Matrix, start: int = 0, stop: int | None = None) -> str:
        """A head that equals the embedding shares it."""
        matrix = next((table for table in self._tables if table is matrix or table.equals(matrix)), matrix)
        rows, *columns = matrix.kind.shape
        if (key := (matrix, start, stop := stop or rows)) not in self._weights:
            name = matrix.name + f"[{start}:{stop}]" * (stop - start < rows)
            name += f" ({len(self._weights)})" * (name in self.net.derived)
            kind = replace(matrix.kind, shape=(stop - start, *columns))
            take = partial(rearrange_rows, lambda tensor: tensor[start:stop])
            self.net.derived.add(name, kind, lambda: take(matrix.read()))
            self._weights[key] = self.net.constant(Stored(name), kind)
        return self._weights[key]

    def vector(self, value: Known, like: View) -> Matrix:
        array, width = value.constant, like.columns.shape[-1]
        fits = array.shape[-1:] == (array.size,) == (width,) and array.ndim <= like.columns.ndim > like.axis + 1
        check(fits, "a constant operand is not a vector along the last axis")
        return matrices.plain(value.name, array.ravel())

    def lookup(self, table: Matrix, index: str) -> str:
        check(len(table.kind.shape) == 2, "its table is not a matrix")
        self._tables.append(table)
        self.lookups.append(self.net(ops.Gather(), self.weight(table), index))
        return self.lookups[-1]

    def name(self, view: View) -> str:
        """The value of the IR that has just the view's columns."""
        (start, stop), source = _runs(view), view.source
        if isinstance(source, str):
            check(stop - start == self.net.width(source), "it takes only part of an activation")
            return source
        if (source, start, stop) not in self._linears:
            weights = (self.weight(part, start, stop) for part in (source.matrix, source.bias) if part)
            self._linears[source, start, stop] = self.net(ops.Linear((stop - start,)), source.x, *weights)
        return self._linears[source, start, stop]

    def apply(self, op: ops.Op, x: View, *others: str) -> View:
        """An operation that keeps the shape of x."""
        return View(self.net(op, self.name(x), *others), x.columns - _runs(x)[0], x.axis)

    def combine(self, op: ops.Op, first: Value | None, second: Value | None) -> View:
        x, y = self.view(first), self.view(second)
        alike = x.axis == y.axis and np.array_equal(x.columns - _runs(x)[0], y.columns - _runs(y)[0])
        check(alike, "its operands are arranged differently")
        return self.apply(op, x, self.name(y))

    def norm(self, x: View, epsilon: float, centred: bool, *parts: Known | None) -> View:
        check(0 <= epsilon < np.inf, f"its epsilon is {epsilon}")
        weights = (self.weight(self.vector(part, x)) for part in parts if part)
        return self.apply(ops.Norm(x.columns.shape[-1], epsilon, centred), x, *weights)

    def project(self, value: Value | None, matrix: Matrix, bias: Known | None = None) -> View:
        x = self.view(value)
        fits = matrix.kind.shape[1:] == x.columns.shape[-1:] == (x.columns.size,) and x.axis + 1 < x.columns.ndim
        check(fits, "its weight does not multiply whole rows of the activation")
        result = row(Projection(self.name(x), matrix), matrix.kind.shape[0], x)
        return self.add_bias(result, bias) if bias else result

    def add_bias(self, x: View, bias: Known) -> View:
        source = x.source
        if not isinstance(source, Projection) or source.bias or _runs(x) != (0, source.matrix.kind.shape[0]):
            raise Unraisable("a vector can be added only as the bias of a matmul")
        check(x.columns.size == x.columns.shape[-1], "a bias must cover the whole row")
        return replace(x, source=replace(source, bias=self.vector(bias, x)))

    def view(self, value: Value | None) -> View:
        """A formula must by now have become something that the IR has."""
        if isinstance(value, View):
            return value
        if not isinstance(value, Term):
            raise Unraisable("an operand is not an activation")
        if value not in self._settled:
            self._settled[value] = self._settle(value)
        return self._settled[value]

    def _settle(self, term: Term) -> View:
        if op := formulas.pointwise(term):
            return term.root if op == ops.Scale(1) else self.apply(op, term.root)
        if norm := formulas.rms_norm(term):
            return self.norm(term.root, norm[1], False, norm[0])
        raise Unraisable(
            "the formula that it ends is not a scale, an activation or a norm that tscompile has", term.node
        )

    def logits(self, value: Value) -> str:
        """Rows whose logits are not wanted are dropped before the last norm, as in the families."""
        view = self.view(value)
        check(isinstance(view.source, Projection), "its logits do not come from a matmul")
        head = self.name(view)
        producers = {node.outputs[0]: node for node in self.net.nodes}
        x, *weights = producers[head].inputs
        if isinstance((norm := producers[x]).op, ops.Norm):
            x = self.net(norm.op, self.net(ops.Gather(), norm.inputs[0], "outputs"), *norm.inputs[1:])
        else:
            x = self.net(ops.Gather(), x, "outputs")
        return self.net(producers[head].op, x, *weights)
