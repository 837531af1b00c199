"""Sparse attention: a token that is alone in its step reads only some of its sequence's pages, for each KV head.

Those are the first, the latest few, and the best of each of `groups` among the rest, with page p in group
(p - 1) mod `groups`. Neighbours so never compete, and no kernel has to sort. A page's score is the largest product of
one of its keys with one of the head's queries, as estimated from the page's sketch: the mean key, and for each key a
step and a 2-bit code of each dimension, which stands for mean + (code - 1.5) * step.
"""

from dataclasses import dataclass

from tscompile.ir.ops import PagedAttention, expect
from tscompile.ir.types import Cache, Panels, Type, ceil_div, round_up

CODES_PER_WORD = 16
MIDDLE_CODE = 1.5


@dataclass(frozen=True)
class Sketch:
    """Where the parts of one head's sketch of a page are, in 32-bit words. The codes come first."""

    keys: Cache

    @property
    def key_words(self) -> int:
        return ceil_div(self.keys.head_dim, CODES_PER_WORD)

    @property
    def steps(self) -> int:
        return self.keys.page * self.key_words

    @property
    def mean(self) -> int:
        return self.steps + self.keys.page

    @property
    def words(self) -> int:
        return round_up(self.mean + self.key_words * CODES_PER_WORD, self.keys.depth)

    @property
    def cache(self) -> Cache:
        depth = self.keys.depth
        return Cache(self.keys.heads, depth, self.words // depth, depth, "f32", Panels(), False, "f32")


@dataclass(frozen=True, kw_only=True)
class BudgetedAttention(PagedAttention):
    """Its second result is the sketches, to which it adds each page that the step fills."""

    groups: int
    recent: int  # pages, the token's own included

    @property
    def pages(self) -> int:
        return 1 + self.groups + self.recent

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        return (*super().infer(inputs), Sketch(expect(inputs[1], Cache)).cache)
