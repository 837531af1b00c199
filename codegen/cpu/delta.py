"""The gated delta net on a CPU. A thread takes one head of one sequence through its tokens.

The head's matrix is stored in strips of a few vectors, so that a token's second pass over a strip finds it in cache.
"""

import math

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.runs import Run, runs
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let, splat
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import expect
from tscompile.ir.recurrent import UNIT_EPSILON, GatedDelta
from tscompile.ir.types import Tensor

AHEAD = 1024  # floats by which the matrix is requested ahead of its use


def _inverse_root(x: Expr) -> Expr:
    return let(1.0 / tir.intrinsic("sqrt", x))


class _Delta:
    def __init__(self, context: Context) -> None:
        self.context, self.node = context, context.spec.anchor
        self.op = expect(self.node.op, GatedDelta)
        self.state = state = self.op.state
        weights = (context.memory[name] for name in self.node.inputs[4:])
        self.taps, self.rates, self.biases, self.gain, self.first_block = weights
        self.out, self.cache = (context.memory[name] for name in self.node.outputs)
        self.lanes = math.gcd(context.target.lanes, state.key_dim, state.value_dim)
        self.strip = math.gcd(context.target.registers // 8 * self.lanes, state.value_dim)
        self.mixed = Memory.on_stack(2 * state.key_dim + state.value_dim, "f32")  # q, k, and v or then the result

    def _input(self, which: int, row: Expr, column: Expr, lanes: int) -> Expr:
        name = self.node.inputs[which]
        stride = self.context.spec.type(name, Tensor).stride
        return vectors.read(self.context.memory[name], row * stride + column, lanes)

    def _convolve(self, row: Expr, head: Expr, source: Expr, target: Expr) -> None:
        state, lanes = self.state, self.lanes
        for channel, place, size in state.parts(head):
            with tir.loop(size // lanes) as part:
                column, own = let(channel + part * lanes), let(place + part * lanes)
                inputs = [let(self.cache.load(source + state.tail(tap) + own, lanes)) for tap in range(state.taps - 1)]
                inputs.append(self._input(0, row, column, lanes))
                total = splat(0.0, lanes)
                for tap, value in enumerate(inputs):
                    total = let(vectors.fma(value, self.taps.load(tap * state.channels + column, lanes), total))
                    if tap:
                        self.cache.store(target + state.tail(tap - 1) + own, value)
                self.mixed.store(own, total * vectors.sigmoid(total))

    def _dot(self, left: int, right: int, size: int) -> Expr:
        lanes, total = self.lanes, Variable(splat(0.0, self.lanes))
        with tir.loop(size // lanes) as part:
            a, b = (self.mixed.load(start + part * lanes, lanes) for start in (left, right))
            total.set(vectors.fma(a, b, total.value))
        return vectors.total(total.value)

    def _recur(self, decay: Expr, strength: Expr, source: Expr, target: Expr) -> None:
        """Both products use the old matrix, and the lengths of q and k are applied afterwards."""
        size, strip = self.state.key_dim, self.strip
        q_scale, k_scale = (_inverse_root(self._dot(start, start, size) + UNIT_EPSILON) for start in (0, size))
        overlap = self._dot(0, size, size)
        with tir.loop(self.state.value_dim // strip) as part:
            answer, recalled = sums = [Variable(splat(0.0, strip)) for _ in range(2)]
            with tir.loop(size) as line:
                place = let(source + (part * size + line) * strip)
                for offset in range(0, strip, vectors.CACHE_LINE // 4):
                    self.cache.prefetch(place + AHEAD + offset)
                old = let(self.cache.load(place, strip))
                for start, total in zip((0, size), sums, strict=True):
                    total.set(vectors.fma(old, splat(self.mixed.load(start + line), strip), total.value))
            own = let(2 * size + part * strip)
            correction = let((self.mixed.load(own, strip) - recalled.value * (decay * k_scale)) * (strength * k_scale))
            self.mixed.store(own, (answer.value * decay + correction * overlap) * (q_scale * size**-0.5))
            with tir.loop(size) as line:
                place = let((part * size + line) * strip)
                decayed = self.cache.load(source + place, strip) * decay
                self.cache.store(
                    target + place, vectors.fma(correction, splat(self.mixed.load(size + line), strip), decayed)
                )

    def _token(self, row: Expr, head: Expr, source: Expr, target: Expr) -> None:
        size, start, lanes = self.state.value_dim, 2 * self.state.key_dim, self.lanes
        self._convolve(row, head, source, target)
        a = let(self._input(2, row, head, 1) + vectors.read(self.biases, head, 1))
        excess = vectors.log1p(vectors.exp2(tir.intrinsic("fabs", a) * -LOG2_E))
        rate = vectors.exp2(vectors.read(self.rates, head, 1) * LOG2_E)
        decay = vectors.exp2((tir.maximum(a, splat(0.0, 1)) + excess) * rate * -LOG2_E)
        self._recur(decay, vectors.sigmoid(self._input(3, row, head, 1)), source, target)
        scale = _inverse_root(self._dot(start, start, size) / float(size) + self.op.epsilon)
        stride = self.context.spec.type(self.node.outputs[0], Tensor).stride
        with tir.loop(size // lanes) as part:
            gate = self._input(1, row, column := let(head * size + part * lanes), lanes)
            normed = self.mixed.load(start + part * lanes, lanes) * scale * vectors.read(self.gain, part * lanes, lanes)
            result = vectors.narrow(normed * gate * vectors.sigmoid(gate), self.out.dtype, self.context.target)
            self.out.store(row * stride + column, result)

    def _head(self, run: Run, head: Expr) -> None:
        memory, size, page_size = self.context.memory, self.state.block_size, self.context.spec.page_bytes // 4
        block, states = self.first_block.integer(0) + head, memory["pages"].integer(run.pages - 1)

        def word(line: Expr, number: Expr) -> Expr:
            return memory["pages"].integer(run.pages - 2 - line * states - number)

        def find(number: Expr) -> Expr:
            return let(word(block // (page_size // size) + 1, number) * page_size + block % (page_size // size) * size)

        source = Variable(find(0))
        with tir.when(run.start == 0):
            source.set(find(1))
            with tir.loop(size // self.lanes) as part:
                self.cache.store(source.value + part * self.lanes, splat(0.0, self.lanes))
        with tir.loop(states, 1) as number:
            target, start = find(number), word(0, number - 1)
            with tir.loop(word(0, number) - start) as token:
                self._token(run.row(start + token), head, let(source.value), target)
                source.set(target)

    def emit(self) -> None:
        team, dealt = self.context.team, Variable(index(0))
        with team.phase(), runs(self.context) as run, tir.loop(self.state.heads) as head, team.in_turn(dealt):
            self._head(run, head)


def emit(context: Context) -> None:
    _Delta(context).emit()
