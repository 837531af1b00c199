"""The operations and their shape rules. `reference.py` gives each one's meaning."""

from dataclasses import dataclass, field, fields, replace
from typing import Literal

from tscompile.ir.types import Cache, Index, Tensor, Type, Weight

BANK_ALIGNMENT = 32  # of both sides of a banked matrix, so that no tile or row of codes spans two


class InvalidGraph(Exception):
    """A graph breaks a rule of the IR. This is a fault in a family or a pass, never in the user's input."""


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise InvalidGraph(rule)


def expect[T](value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidGraph(f"expected a {kind.__name__}, not {value}")
    return value


def _heads(value: Type, head_dim: int) -> Tensor:
    tensor = expect(value, Tensor)
    require(tensor.width % head_dim == 0, f"{tensor} is not whole groups of {head_dim}")
    return Tensor(tensor.rows, tensor.width)


def _vectors(values: tuple[Type, ...], length: int) -> None:
    require(all(expect(value, Weight).shape == (length,) for value in values), f"expected vectors of {length}")


@dataclass(frozen=True)
class Op:
    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        """The result types, with activations in f32; `assign_dtypes` may narrow their storage."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in type(self).__name__)[1:]

    def __str__(self) -> str:
        settings = [f"{item.name}={getattr(self, item.name)}" for item in fields(self) if item.repr]
        return f"{self.name}<{', '.join(settings)}>" if settings else self.name


@dataclass(frozen=True)
class Anchor(Op):
    """An operation with a kernel of its own."""


@dataclass(frozen=True)
class Gather(Op):
    """(table, index): rows of a weight or of an activation."""

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        table, index = inputs
        width = table.width if isinstance(table, Tensor) else expect(table, Weight).shape[1]
        return (Tensor(expect(index, Index).rows, width),)


# How a matmul multiplies:
#   float   a float weight as it is, or a quantized one decoded in registers
#   int8    integer dot products, with activations rounded to 8 bits in blocks of at most 32
#   blocks  integer tensor cores, with activations rounded to 8 bits beforehand, 32 to a step
#   fp8     fp8 tensor cores, with activations rounded to fp8 row by row
#   expand  the weight decoded once into scratch space, for a float matmul over many rows
Arithmetic = Literal["float", "int8", "blocks", "fp8", "expand"]


@dataclass(frozen=True)
class Product(Anchor):
    """(x, weight, ...): a matmul. Other operations can follow on the tiles of each section of its result."""

    sections: tuple[int, ...]
    arithmetic: Arithmetic = "float"


@dataclass(frozen=True)
class Linear(Product):
    """(x, weight[, bias]): x times the weight's transpose, with its columns cut into one result a section."""

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x, shape = expect(inputs[0], Tensor), expect(inputs[1], Weight).shape
        require(shape == (sum(self.sections), x.width), f"a weight of {shape} does not take {x} to {self.sections}")
        _vectors(inputs[2:], shape[0])
        return tuple(Tensor(x.rows, width) for width in self.sections)


@dataclass(frozen=True, kw_only=True)
class Banked(Product):
    """(x, weight[, choices[, shares]]): the weight is `banks` matrices, and each row has a product in each of `slots`.

    A slot uses the matrix that the row's choices name, or with no choices the one of its own number. It multiplies all
    of x, or its own part if x has one for each slot. The products lie side by side; with shares, they are mixed.
    """

    banks: int
    slots: int
    ranks: int = 0  # if the experts are spread over some, a negative choice is another's

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x, (rows, depth) = expect(inputs[0], Tensor), expect(inputs[1], Weight).shape
        require(x.width in (depth, self.slots * depth), f"{x} does not fit {self.slots} matrices of {depth} columns")
        require(rows % (self.banks * BANK_ALIGNMENT) == depth % BANK_ALIGNMENT == 0, "the matrices are not aligned")
        require(
            self.sections == (rows // self.banks * (1 if inputs[3:] else self.slots),), "the result's width differs"
        )
        require(bool(inputs[2:]) or self.banks == self.slots, "without choices, each slot needs its own matrix")
        require(all(part == Tensor(x.rows, self.slots) for part in inputs[2:]), "each slot needs a choice, in f32")
        return (Tensor(x.rows, self.sections[0]),)


@dataclass(frozen=True)
class Mix(Op):
    """(x, shares[, choices]): the sum of a row's equal parts, each times its share, but for those chosen negative."""

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        slots = expect(inputs[1], Tensor).width
        x = _heads(inputs[0], slots)
        return (replace(x, width=x.width // slots),)


Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True, kw_only=True)
class Route(Anchor):
    """(logits[, bias]): each row's `picks` best experts, and their shares. The bias counts only in the choice.

    Only the best `kept_groups` of the `groups` of experts are open, and a group is as good as the sum of its best
    `group_leaders`. Then follow `shared` experts that every row gets: whole, or by the sigmoid of one more logit.
    With `named`, an activation in place of the bias lists each row's experts. One listed twice has twice the share.
    """

    experts: int
    picks: int
    scoring: Scoring
    normalised: bool = True
    factor: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_leaders: int = 1
    shared: int = 0
    named: bool = False

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        logits = expect(inputs[0], Tensor)
        require(logits.width - self.experts in (0, 1) and logits.dtype == "f32", f"{logits} does not fit the experts")
        require(not self.named or inputs[1:] == (Tensor(logits.rows, self.picks),), "each pick needs a name, in f32")
        _vectors(inputs[1 + self.named :], self.experts)
        return (Tensor(logits.rows, self.picks + self.shared),) * 2


@dataclass(frozen=True)
class Norm(Op):
    """(x, gain[, bias]) over each `span` columns: RMS norm, or layer norm when centred."""

    span: int
    epsilon: float
    centred: bool = False

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        _vectors(inputs[1:], self.span)
        return (_heads(inputs[0], self.span),)


@dataclass(frozen=True)
class Copy(Op):
    """A copy, made `span` columns at a time, so that it can be stored with a scale for each row or block."""

    span: int

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        return (_heads(inputs[0], self.span),)


@dataclass(frozen=True)
class Elementwise(Op):
    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        shapes = {_heads(value, 1) for value in inputs}
        require(len(shapes) == 1, "operands differ in shape")
        return tuple(shapes)


@dataclass(frozen=True)
class Add(Elementwise):
    pass


@dataclass(frozen=True)
class Multiply(Elementwise):
    pass


@dataclass(frozen=True)
class Scale(Elementwise):
    factor: float


@dataclass(frozen=True)
class Clamp(Elementwise):
    """To at most `limit`, and if `symmetric` to at least its negative."""

    limit: float
    symmetric: bool


@dataclass(frozen=True)
class TakeColumns(Op):
    """(x, order): the columns of x that a vector of whole numbers names, and zero for a negative one."""

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        (width,) = expect(inputs[1], Weight).shape
        return (Tensor(expect(inputs[0], Tensor).rows, width),)


ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]


@dataclass(frozen=True)
class Activation(Elementwise):
    kind: ActivationKind


@dataclass(frozen=True)
class Unzip(Op):
    """The even columns and the odd columns."""

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x = _heads(inputs[0], 2)
        return (replace(x, width=x.width // 2),) * 2


@dataclass(frozen=True)
class Rope(Op):
    """(x, positions): rotates dimensions i and i + len(frequencies) of each head, or 2i and 2i + 1 when paired."""

    head_dim: int
    frequencies: tuple[float, ...] = field(repr=False)
    gain: float = 1.0
    paired: bool = False

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x = _heads(inputs[0], self.head_dim)
        require(expect(inputs[1], Index).rows == x.rows, "positions do not match the rows")
        require(2 * len(self.frequencies) <= self.head_dim, "more frequencies than pairs of dimensions")
        return (x,)


@dataclass(frozen=True)
class RopeTable(Op):
    """(positions, frequencies, gains): gain * cos(position * frequency) in even columns, and sin in odd ones."""

    lag: int = 0  # taken from each position

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        width = expect(inputs[1], Weight).shape[0]
        _vectors(inputs[1:], width)
        return (Tensor(expect(inputs[0], Index).rows, width),)


@dataclass(frozen=True)
class Rotate(Op):
    """(x, table): multiplies each pair of columns, as a complex number, by the table's pair for that part of a head."""

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        table = _heads(inputs[1], 2)
        x = _heads(inputs[0], table.width)
        require(x.rows == table.rows, "the table does not match the rows")
        return (x,)


@dataclass(frozen=True)
class RepeatHeads(Op):
    head_dim: int
    times: int

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x = _heads(inputs[0], self.head_dim)
        return (replace(x, width=x.width * self.times),)


@dataclass(frozen=True)
class Attention(Op):
    """(q, k, v), with equal head counts: causal attention over each sequence so far, or its last `window` tokens."""

    head_dim: int
    scale: float
    window: int | None = None

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        shapes = {_heads(value, self.head_dim) for value in inputs}
        require(len(inputs) == 3 and len(shapes) == 1, "q, k and v differ in shape")
        return tuple(shapes)


@dataclass(frozen=True)
class CacheWrite(Op):
    """(x, slots[, steps]): stores the step's keys or values. The result is the cache, which lasts from step to step.

    An i8 cache holds whole multiples of each column's step.
    """

    cache: Cache = field(repr=False)

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        x = expect(inputs[0], Tensor)
        require(x.width == self.cache.heads * self.cache.head_dim, f"{x} does not fit {self.cache}")
        require(x.rows == expect(inputs[1], Index).rows == "tokens", "every token must be cached")
        require(len(inputs) == 2 + (self.cache.dtype == "i8"), "an i8 cache, and no other, needs steps")
        _vectors(inputs[2:], x.width)
        return (self.cache,)


@dataclass(frozen=True)
class Keep(CacheWrite):
    """(x, slots): stores hidden states for a later step of another graph."""

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        require(expect(inputs[0], Tensor).width == self.cache.head_dim, f"{inputs[0]} does not fit {self.cache}")
        return (self.cache,)


@dataclass(frozen=True)
class Recall(Op):
    """(slots): the hidden states that were kept there, and the cache that holds them."""

    cache: Cache = field(repr=False)

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        return Tensor(expect(inputs[0], Index).rows, self.cache.head_dim), self.cache


@dataclass(frozen=True)
class PagedAttention(Anchor):
    """(q, keys, values[, their steps]): attention in which each cached head serves a group of query heads."""

    scale: float
    window: int | None = None

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        keys, values = expect(inputs[1], Cache), expect(inputs[2], Cache)
        require(replace(values, transposed=keys.transposed) == keys, "keys and values are cached differently")
        return (_heads(inputs[0], keys.heads * keys.head_dim),)


@dataclass(frozen=True)
class DecoupledAttention(Op):
    """(q, rotated q, k, rotated k, v): causal attention whose scores add two products. Heads share the rotated k."""

    heads: int
    scale: float

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        q, rotated_q, k, rotated_k, v = (_heads(value, 1) for value in inputs[:5])
        require(q == k and rotated_q.width == self.heads * rotated_k.width, "q and k differ in shape")
        return (_heads(v, self.heads),)


@dataclass(frozen=True)
class StepAttention(DecoupledAttention, Anchor):
    """The same over the step's own tokens, continuing from two more inputs: an earlier result and its logarithms."""


@dataclass(frozen=True)
class LatentAttention(Anchor):
    """(q, rotated q, latents, rotated keys): attention in which one cached latent is every head's key and value.

    With `earlier`, it sees only what earlier steps cached, and also gives the base-2 logarithm of each softmax's sum.
    """

    scale: float
    earlier: bool = False

    def infer(self, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
        latents, rotated = expect(inputs[2], Cache), expect(inputs[3], Cache)
        q = _heads(inputs[0], latents.head_dim)
        heads = q.width // latents.head_dim
        require(_heads(inputs[1], 1).width == heads * rotated.head_dim, "q and its rotated part differ in heads")
        return (q, Tensor(q.rows, heads)) if self.earlier else (q,)
