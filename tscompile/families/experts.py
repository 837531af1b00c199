"""A mixture of experts: a router, gated MLPs of which each token gets a few, and perhaps one that every token gets."""

from dataclasses import dataclass, replace
from functools import partial

from tscompile.checkpoint.config import Config
from tscompile.errors import CheckpointError
from tscompile.families.blocks import Network
from tscompile.ir import ops
from tscompile.ir.constants import Banks, Stacked, Stored
from tscompile.ir.quantized import Data, rearrange_rows, take_columns
from tscompile.ir.types import Weight

MOST_EXPERTS, MOST_PICKS = 1024, 16

Matrix = tuple[Stored, Weight]


def aligned(config: Config, name: str, default: int) -> int:
    """A side of a banked matrix."""
    if (value := config.integer(name, default)) % ops.BANK_ALIGNMENT:
        config.refuse(name, f"in this family tscompile needs a multiple of {ops.BANK_ALIGNMENT}")
    return value


def read_route(config: Config, name: str, experts: int, picks: int | None, scoring: ops.Scoring) -> ops.Route:
    """With the numbers of experts and of picks. transformers saves the first under either of two names."""
    name = name if name in config.values else "num_local_experts" if "num_local_experts" in config.values else name
    if (experts := config.integer(name, experts)) > MOST_EXPERTS:
        config.refuse(name, f"tscompile routes among at most {MOST_EXPERTS} experts")
    if (picks := config.integer("num_experts_per_tok", picks)) > min(experts, MOST_PICKS):
        config.refuse("num_experts_per_tok", f"it can be at most {min(experts, MOST_PICKS)}")
    return ops.Route(experts=experts, picks=picks, scoring=scoring)


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """The names are those of tensors within the block."""

    net: Network
    route: ops.Route
    inner: int
    activation: ops.Activation
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    bias: str | None = None
    shared: str = "shared_experts"
    shared_inner: int = 0
    shared_gate: str | None = None
    limit: float | None = None  # of the gate from above, and of the up projection on both sides

    def __post_init__(self) -> None:
        aligned(self.net.config, "hidden_size", ops.BANK_ALIGNMENT)

    def _apart(self, name: str, shapes: list[tuple[int, int]]) -> list[list[Matrix]]:
        """Gate, up and down matrices, from a checkpoint with a tensor for each."""
        return [
            [
                (Stored(tensor := f"{name}.experts.{expert}.{part}.weight"), self.net.claim(tensor, shape))
                for expert in range(self.route.experts)
            ]
            for part, shape in zip(self.parts, shapes, strict=True)
        ]

    def _together(self, name: str, shapes: list[tuple[int, int]]) -> list[list[Matrix]]:
        """The same, from one tensor for every expert's gate and up, and one for their down."""

        def cut(tensor: str, shape: tuple[int, int], side: int, sides: int) -> list[Matrix]:
            kind = replace(self.net.claim(tensor, (self.route.experts, sides * shape[0], shape[1])), shape=shape)

            def take(expert: int, data: Data) -> Data:
                return rearrange_rows(lambda whole: whole[expert].chunk(sides)[side], data)

            experts = range(self.route.experts)
            return [(self.net.derive(tensor, f"[{e}][{side}]", kind, partial(take, e)), kind) for e in experts]

        first = f"{name}.experts.gate_up_proj"
        return [
            cut(first, shapes[0], 0, 2),
            cut(first, shapes[1], 1, 2),
            cut(f"{name}.experts.down_proj", shapes[2], 0, 1),
        ]

    def _shared_as_experts(self, name: str, kinds: list[Weight]) -> list[list[Matrix]]:
        """The shared MLP cut into experts of the usual size, which then need no launches of their own; or nothing."""
        count, rest = divmod(self.shared_inner, self.inner)
        if rest or not 0 < count <= MOST_PICKS:
            return []

        def take(index: int, down: bool, data: Data) -> Data:
            piece = slice(index * self.inner, (index + 1) * self.inner)
            return take_columns(data, piece) if down else rearrange_rows(lambda rows: rows[piece], data)

        matrices, hidden = [], kinds[0].shape[1]
        for part, kind, down in zip(self.parts, kinds, (False, False, True), strict=True):
            tensor = f"{name}.{self.shared}.{part}.weight"
            whole = self.net.claim(tensor, (hidden, self.shared_inner) if down else (self.shared_inner, hidden))
            if replace(whole, shape=kind.shape) != kind or self.net.column_order(tensor):
                return []
            pieces = (self.net.derive(tensor, f"[{i}]", kind, partial(take, i, down)) for i in range(count))
            matrices.append([(piece, kind) for piece in pieces])
        return matrices

    def _banks(self, matrices: list[Matrix]) -> str:
        first, kind = matrices[0]
        for source, other in matrices:
            if other != kind:
                raise CheckpointError(
                    f"{source} is {other} and {first} is {kind}. Use a checkpoint whose experts share a format."
                )
            if self.net.column_order(source.name):
                raise CheckpointError(
                    f"{source} is quantized in activation order, which tscompile does not implement for experts. "
                    "Use a checkpoint with desc_act false."
                )
        shape = (len(matrices) * kind.shape[0], kind.shape[1])
        return self.net.constant(Banks(tuple(source for source, _ in matrices)), replace(kind, shape=shape))

    def _logits(self, x: str, name: str, gated: bool) -> str:
        net, experts = self.net, self.route.experts
        if not gated:
            return net.linear(x, f"{name}.gate", experts, bias=False)
        rows = {f"{name}.gate.weight": experts, f"{name}.{self.shared_gate}.weight": 1}
        kind = replace(net.claim(f"{name}.gate.weight", (experts, net.width(x))), shape=(experts + 1, net.width(x)))
        return net(ops.Linear((experts + 1,)), x, net.constant(Stacked(tuple(map(Stored, rows))), kind))

    def _gate_joins_router(self, name: str, hidden: int) -> bool:
        router = self.net.claim(f"{name}.gate.weight", (self.route.experts, hidden))
        return self.net.claim(f"{name}.{self.shared_gate}.weight", (1, hidden)) == replace(router, shape=(1, hidden))

    def _gated(self, gate: str, up: str) -> str:
        if self.limit:
            gate, up = self.net(ops.Clamp(self.limit, False), gate), self.net(ops.Clamp(self.limit, True), up)
        return self.net(ops.Multiply(), self.net(self.activation, gate), up)

    def _shared_alone(self, x: str, name: str) -> str:
        net = self.net
        gate, up = (net.linear(x, f"{name}.{self.shared}.{part}", self.shared_inner, False) for part in self.parts[:2])
        y = net.linear(self._gated(gate, up), f"{name}.{self.shared}.{self.parts[2]}", net.width(x), bias=False)
        if not self.shared_gate:
            return y
        return net(ops.Mix(), y, net(ops.Activation("sigmoid"), net.linear(x, f"{name}.{self.shared_gate}", 1, False)))

    def __call__(self, x: str, name: str, named: str | None = None) -> str:
        """`named` lists each row's experts, where the router only weights them."""
        net, hidden = self.net, self.net.width(x)
        together = net.tensors is not None and f"{name}.experts.gate_up_proj" in net.tensors
        shapes = [(self.inner, hidden), (self.inner, hidden), (hidden, self.inner)]
        matrices = (self._together if together else self._apart)(name, shapes)
        shared = []
        if not self.shared_gate or self._gate_joins_router(name, hidden):
            shared = self._shared_as_experts(name, [part[0][1] for part in matrices])
        for part, more in zip(matrices, shared, strict=False):
            part += more
        alone = self._shared_alone(x, name) if self.shared_inner and not shared else None

        route = replace(self.route, shared=len(matrices[0]) - self.route.experts, named=bool(named))
        bias = [named] if named else [net.weight(f"{name}.{self.bias}", route.experts)] if self.bias else []
        choices, shares = net.emit(route, self._logits(x, name, bool(shared and self.shared_gate)), *bias)
        slots = net.width(choices)

        def project(x: str, part: int) -> str:
            op = ops.Banked((slots * shapes[part][0],), banks=len(matrices[part]), slots=slots)
            return net(op, x, self._banks(matrices[part]), choices)

        y = net(ops.Mix(), project(self._gated(project(x, 0), project(x, 1)), 2), shares)
        return net(ops.Add(), y, alone) if alone else y
