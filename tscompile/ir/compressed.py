"""Attention over a window and over pooled runs of tokens, of which an indexer may choose a few (DeepSeek V4).

Each run of `rate` tokens gives one entry, in the row of its last token, and a token sees the entries up to its own row.
"""

from dataclasses import dataclass, field

from tscompile.ir.ops import Anchor, expect, require
from tscompile.ir.types import Cache, Ring, Tensor, Type, Weight


def _width(value: Type) -> int:
    if isinstance(value, Cache):
        return value.head_dim
    require(expect(value, Tensor).rows == "tokens", "every token is needed")
    return expect(value, Tensor).width


@dataclass(frozen=True, kw_only=True)
class Compressed(Anchor):
    rate: int  # with 0 there are no entries

    @property
    def recalled(self) -> tuple[int, ...]:
        """The places of the inputs whose latest rows must last from step to step."""
        return ()

    @property
    def cached(self) -> tuple[int, ...]:
        """The places of those that hold entries, which must all last."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Recalling(Compressed):
    """Reads the last `span` tokens of each sequence.

    Given a ring, a last input is its page in a sequence's state and its first element there, and it is a second result.
    """

    span: int
    ring: Ring | None = field(default=None, repr=False)

    def _results(self, inputs: tuple[Type, ...], width: int) -> tuple[Type, ...]:
        require(not self.ring or inputs[-1] == Weight((2,), "f32"), "a ring needs its place")
        return (Tensor("tokens", width), *([self.ring] if self.ring else []))


@dataclass(frozen=True, kw_only=True)
class Pool(Recalling):
    """(values, gates, bias): entries, in which each column averages its values by the softmax of gates plus bias.

    The bias has a row for each token of a run. A span of two runs takes the first half of the columns from the earlier
    run, if there is one, and the second half from the later. Rows that end no run hold anything.
    """

    @property
    def recalled(self) -> tuple[int, ...]:
        return 0, 1

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        width = _width(inputs[0])
        require(self.span in (self.rate, 2 * self.rate), "the span must be one run or two")
        require(_width(inputs[1]) == width, "values and gates differ in width")
        require(inputs[2] == Weight((self.rate, width), "f32"), "the bias does not fit")
        return self._results(inputs, width * self.rate // self.span)


@dataclass(frozen=True, kw_only=True)
class Select(Compressed):
    """(q, weights, entries): the numbers of each token's `picks` best entries, or of all that it sees, in any order.

    An entry's score is the weighted sum, over the heads, of the ReLU of its product with q. Earlier ones win ties.
    """

    picks: int
    head_dim: int
    most: int  # entries that a sequence can have

    @property
    def cached(self) -> tuple[int, ...]:
        return (2,)

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        q, heads, head_dim = map(_width, inputs)
        require(head_dim == self.head_dim and q == heads * head_dim, "q does not fit the weights and the entries")
        return (Tensor("tokens", self.picks),)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Recalling):
    """(q, keys, sinks, table[, entries[, chosen]]): one softmax over the last `span` keys, the entries and a sink.

    All heads share the keys, which are also the values, and a sink's value is zero. With `picks`, only the chosen
    entries count. The last `rotary` columns of each head's result are then rotated by the conjugate of the table.
    """

    head_dim: int
    rotary: int
    scale: float
    picks: int = 0

    @property
    def recalled(self) -> tuple[int, ...]:
        return (1,)

    @property
    def cached(self) -> tuple[int, ...]:
        return (4,) if self.rate else ()

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        q, keys, sinks, *rest = inputs[: len(inputs) - bool(self.ring)]
        widths = [self.head_dim] * (2 + bool(self.rate)) + [self.picks] * bool(self.picks)
        require(list(map(_width, [keys, *rest])) == widths, f"expected widths of {widths}")
        require(_width(q) == expect(sinks, Weight).shape[0] * self.head_dim, "each head needs a sink")
        return self._results(inputs, _width(q))


@dataclass(frozen=True, kw_only=True)
class WindowAttention(SparseAttention):
    """The same with no entries, and with its keys cached by position. It has no state, so a draft can use it."""

    rate: int = 0

    @property
    def recalled(self) -> tuple[int, ...]:
        return ()

    @property
    def cached(self) -> tuple[int, ...]:
        return (1,)
