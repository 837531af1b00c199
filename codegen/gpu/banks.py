"""A banked product as the GPU templates see it."""

from dataclasses import dataclass

from tscompile.codegen.spec import Spec
from tscompile.ir.ops import Banked
from tscompile.ir.types import Tensor, Weight


@dataclass(frozen=True)
class BankView:
    count: int
    slots: int
    height: int
    depth: int
    own_inputs: bool
    choices: str | None
    shares: str | None
    stride: int  # of the choices
    one_row: bool
    spread: bool  # over ranks, so that a choice may be negative

    @staticmethod
    def of(spec: Spec) -> "BankView | None":
        if not isinstance(op := spec.anchor.op, Banked):
            return None
        x, weight, *routing = spec.anchor.inputs
        (rows, depth), (choices, shares) = spec.type(weight, Weight).shape, [*routing, None, None][:2]
        own_inputs, stride = spec.type(x, Tensor).width > depth, Tensor("tokens", op.slots).stride
        one_row = spec.schedule.algorithm == "gemv"
        sides = (op.banks, op.slots, rows // op.banks, depth)
        return BankView(*sides, own_inputs, choices, shares, stride, one_row, bool(op.ranks))

    @property
    def mixed(self) -> bool:
        return self.shares is not None

    @property
    def masked(self) -> bool:
        """Whether some columns belong to other ranks' experts, and must not be read."""
        return self.mixed and self.spread

    @property
    def waits_first(self) -> bool:
        """A mixed product need not: its input comes from one that did, with the same choices."""
        return self.one_row and self.choices is not None and not self.mixed

    def by_slot(self, pattern: str, columns: str, start: int, count: int) -> str:
        """For `count` columns of a mixed product's input from `start`: the expression for the slot that each is in."""
        *earlier, last = range(start // self.depth, min(self.slots, (start + count - 1) // self.depth + 1))
        text = f"({pattern.format(last)})"
        for slot in reversed(earlier):
            text = f"tl.where({columns} < {(slot + 1) * self.depth - start}, {pattern.format(slot)}, {text})"
        return text
