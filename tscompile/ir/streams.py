"""Hyper-connections, which keep several residual streams where other models keep one."""

from dataclasses import dataclass, field

from tscompile.ir.ops import Anchor, expect, require
from tscompile.ir.types import Tensor, Type, Weight


@dataclass(frozen=True, kw_only=True)
class HyperConnection(Anchor):
    """(y, projection, scales, biases[, streams[, gates]]): from one block's result to the next block's input.

    The gates hold a weight of y for each stream, then a matrix that mixes the streams. With no gates, y is added
    to each stream, and with no streams either, each is y.

        new[j] = gates[j] * y + sum(matrix[i, j] * streams[i] for i)
        logits = projection(rms_norm(new)) * scales + biases

    The results are the sum of the new streams, each times the sigmoid of one logit plus `epsilon`; the new streams;
    and the next gates: twice the sigmoid of as many logits, then the remaining logits' softmax, brought towards a
    doubly stochastic matrix by Sinkhorn's iteration. The `last` connection has only the first result and its logits,
    and the streams too if they are `kept`.
    """

    streams: int
    iterations: int
    epsilon: float
    norm_epsilon: float
    last: bool = False
    kept: bool = field(default=False, repr=False)

    @property
    def logits(self) -> int:
        return self.streams * (1 if self.last else 2 + self.streams)

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        y, count = expect(inputs[0], Tensor), self.streams
        shapes = [(self.logits, count * y.width), (self.logits,), (self.logits,)]
        require(list(inputs[1:4]) == [Weight(shape, "f32") for shape in shapes], f"expected f32 weights of {shapes}")
        widths = [y.width, count * y.width, count * (1 + count)]
        earlier = [expect(x, Tensor).width for x in inputs[4:]]
        require(earlier == widths[1:][: len(earlier)], "the streams or gates do not fit")
        return tuple(Tensor(y.rows, width) for width in widths[: 1 + self.kept if self.last else 3])
