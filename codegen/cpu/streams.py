"""A hyper-connection on a CPU. Threads project parts of the new streams, and in a second phase they sum the streams."""

import math

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, let, splat
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import expect
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import Tensor
from tscompile.passes.operations import moment_words


class _Connection:
    def __init__(self, context: Context) -> None:
        self.context, node = context, context.spec.anchor
        self.op, self.outputs = expect(node.op, HyperConnection), node.outputs
        self.y, self.earlier = node.inputs[0], node.inputs[4:]
        self.projection, self.scales, self.biases = (context.memory[name] for name in node.inputs[1:4])
        self.width, self.part = context.spec.type(self.y, Tensor).width, context.spec.schedule.k
        self.parts, self.words, self.lanes = self.width // self.part, moment_words(self.op), context.target.lanes

    def _streams(self, row: Expr, column: Expr) -> list[Expr]:
        count, lanes, read = self.op.streams, self.lanes, self.context.read
        y = read(self.y, row, column, lanes)
        if not self.earlier:
            return [y] * count
        sources = [y, *(read(self.earlier[0], row, i * self.width + column, lanes) for i in range(count))]
        if not self.earlier[1:]:
            return [let(y + stream) for stream in sources[1:]]
        streams = [splat(0.0, lanes)] * count
        for i, source in enumerate(sources):
            gates = (splat(read(self.earlier[1], row, i * count + j, 1), lanes) for j in range(count))
            streams = [let(vectors.fma(gate, source, total)) for gate, total in zip(gates, streams, strict=True)]
        return streams

    def _project(self, row: Expr, part: Expr) -> None:
        count, lanes, scratch = self.op.streams, self.lanes, self.context.memory["scratch"]
        staged, squares = Memory.on_stack(count * self.part, "f32"), Variable(splat(0.0, lanes))
        first, moments = let(part * self.part), let((row * self.parts + part) * self.words)
        with tir.loop(self.part // lanes) as piece:
            for j, stream in enumerate(self._streams(row, first + piece * lanes)):
                staged.store(j * self.part + piece * lanes, stream)
                squares.set(vectors.fma(stream, stream, squares.value))
                for name in self.outputs[1:2]:
                    self.context.write(name, row, j * self.width + first + piece * lanes, stream)
        scratch.store(moments + self.op.logits, vectors.total(squares.value))
        block = math.gcd(self.op.logits, 8)
        with tir.loop(self.op.logits // block) as number:
            sums = [Variable(splat(0.0, lanes)) for _ in range(block)]
            with tir.loop(count) as j, tir.loop(self.part // lanes) as piece:
                x = let(staged.load(j * self.part + piece * lanes, lanes))
                for logit, total in enumerate(sums):
                    place = ((number * block + logit) * count + j) * self.width + first + piece * lanes
                    total.set(vectors.fma(self.projection.load(place, lanes), x, total.value))
            for logit, total in enumerate(sums):
                scratch.store(moments + number * block + logit, vectors.total(total.value))

    def _logits(self, row: Expr) -> Memory:
        op, logits = self.op, Memory.on_stack(self.words, "f32")
        logits.store(0, splat(0.0, self.words))
        with tir.loop(self.parts) as part, tir.loop(op.logits + 1) as word:
            moment = self.context.memory["scratch"].load((row * self.parts + part) * self.words + word)
            logits.store(word, logits.load(word) + moment)
        scale = let(1.0 / tir.intrinsic("sqrt", logits.load(op.logits) / (op.streams * self.width) + op.norm_epsilon))
        with tir.loop(op.logits) as word:
            logits.store(word, logits.load(word) * scale * self.scales.load(word) + self.biases.load(word))
        return logits

    def _gates(self, row: Expr, logits: Memory) -> None:
        count, epsilon = self.op.streams, self.op.epsilon
        first = 2 * count

        def normalise(across: int, along: int, added: float) -> None:
            with tir.loop(count) as line:
                places = [first + line * across + cell * along for cell in range(count)]
                scale = let(1.0 / sum((logits.load(place) for place in places), splat(added, 1)))
                for place in places:
                    logits.store(place, logits.load(place) * scale)

        with tir.loop(count) as i:
            self.context.write(self.outputs[2], row, i, vectors.sigmoid(logits.load(count + i)) * 2.0)
            line, peak = let(first + i * count), Variable(logits.load(first + i * count))
            with tir.loop(count) as j:
                peak.set(tir.maximum(peak.value, logits.load(line + j)))
            with tir.loop(count) as j:
                logits.store(line + j, vectors.exp2((logits.load(line + j) - peak.value) * LOG2_E))
        normalise(count, 1, 0.0)
        with tir.loop(first + count * count, first) as place:
            logits.store(place, logits.load(place) + epsilon)
        with tir.loop(self.op.iterations) as turn:
            with tir.when(turn > 0):
                normalise(count, 1, epsilon)
            normalise(1, count, epsilon)
        with tir.loop(count * count) as cell:
            self.context.write(self.outputs[2], row, count + cell, logits.load(first + cell))

    def _collapse(self, row: Expr) -> None:
        logits, lanes, count = self._logits(row), self.lanes, self.op.streams
        shares = [let(splat(vectors.sigmoid(logits.load(j)) + self.op.epsilon, lanes)) for j in range(count)]
        with tir.loop(self.width // lanes) as piece:
            if self.op.last:
                streams = self._streams(row, piece * lanes)
            else:
                streams = [
                    self.context.read(self.outputs[1], row, j * self.width + piece * lanes, lanes) for j in range(count)
                ]
            first, *rest = (share * stream for share, stream in zip(shares, streams, strict=True))
            self.context.write(self.outputs[0], row, piece * lanes, sum(rest, first))
        if not self.op.last:
            self._gates(row, logits)

    def emit(self) -> None:
        team, rows = self.context.team, self.context.memory["count"].integer(0)
        with team.each(rows * self.parts) as unit:  # a part's weights stay in the cache for all of its rows
            self._project(let(tir.remainder(unit, rows)), let(tir.divide(unit, rows)))
        with team.each(rows) as row:
            self._collapse(row)


def emit(context: Context) -> None:
    _Connection(context).emit()
