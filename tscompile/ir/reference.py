"""What each operation means, in plain float32 torch. It evaluates any graph, before or after any pass."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from tscompile.ir import ops
from tscompile.ir.attention_reference import (
    attend,
    attend_in_full,
    attend_sparsely,
    before_step,
    continue_attention,
    joined,
    sequences,
    so_far,
)
from tscompile.ir.compressed import Pool, Select, SparseAttention
from tscompile.ir.compressed_reference import compressed
from tscompile.ir.constants import Banks
from tscompile.ir.graph import INPUTS, Graph, Node
from tscompile.ir.parallel import Lookup
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.recurrent_reference import gated_delta
from tscompile.ir.sparse import BudgetedAttention
from tscompile.ir.streams import HyperConnection
from tscompile.ir.streams_reference import hyper_connection
from tscompile.ir.types import Cache, Weight
from tscompile.ir.weights import Reader, operand
from tsrun.step import Step

HIDDEN = "hidden"

ACTIVATIONS: dict[ops.ActivationKind, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}

SCORINGS: dict[ops.Scoring, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": partial(functional.softmax, dim=1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


def _heads(x: torch.Tensor, size: int) -> torch.Tensor:
    return torch.unflatten(x, 1, (-1, size))


def _turn(x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Multiplies the column pairs of [rows, heads, 2n] by complex [rows, n]."""
    return torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * turns[:, None]).flatten(-2)


def _rope(op: ops.Rope, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[:, None] * torch.tensor(op.frequencies)
    order = torch.arange(2 * len(op.frequencies))
    if not op.paired:
        order = order.view(2, -1).T.flatten()
    heads = _heads(x, op.head_dim).clone()
    heads[..., order] = _turn(heads[..., order], op.gain * torch.complex(angles.cos(), angles.sin()))
    return heads.flatten(1)


def _mix(x: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return (_heads(x, x.shape[1] // shares.shape[1]) * shares[..., None]).sum(1)


def _route(op: ops.Route, logits: torch.Tensor, *bias: torch.Tensor) -> tuple[torch.Tensor, ...]:
    logits, gate = logits[:, : op.experts], logits[:, op.experts :]
    scores = merits = SCORINGS[op.scoring](logits)
    if op.named:
        merits, bias = functional.one_hot(bias[0].long(), op.experts).sum(1).float(), ()
        scores = scores * merits
    groups = _heads(merits + sum(bias), op.experts // op.groups)
    closed = groups.topk(op.group_leaders).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(1)
    choices = groups.masked_fill(closed[..., None] >= op.kept_groups, -torch.inf).flatten(1).topk(op.picks).indices
    shares = scores.gather(1, choices)
    shares = op.factor * (shares / (shares.sum(1, keepdim=True) + 1e-20) if op.normalised else shares)
    always = (op.experts + torch.arange(op.shared)).expand(len(logits), -1)
    whole = gate.sigmoid() if gate.shape[1] else torch.ones(len(logits), 1)
    return torch.cat([choices, always], 1).float(), torch.cat([shares, whole.expand(-1, op.shared)], 1)


def step_inputs(step: Step) -> dict[str, torch.Tensor]:
    fields = (
        step.tokens,
        step.positions,
        step.slots,
        [output.row for output in step.outputs],
        step.pages[: len(step.outputs)],
    )
    return {name: torch.tensor(field, dtype=torch.long) for name, field in zip(INPUTS, fields, strict=True)}


class Evaluator:
    """Runs steps of a graph, keeping the keys and values of earlier ones. A head needs its model's `caches[HIDDEN]`."""

    def __init__(self, graph: Graph, read: Reader) -> None:
        self.graph, self.read = graph, read
        self.caches: dict[str, torch.Tensor] = {}

    def __call__(self, step: Step) -> torch.Tensor:
        values = step_inputs(step)
        for node in self.graph.leaves():
            inputs = [values[n] if n in values else operand(self.graph.constants[n], self.read) for n in node.inputs]
            values.update(zip(node.outputs, self.apply(node, inputs, step), strict=True))
        return values[self.graph.result]

    def apply(self, node: Node, inputs: list[torch.Tensor], step: Step) -> tuple[torch.Tensor, ...]:
        result = self._apply(node, inputs, step)
        return result if isinstance(result, tuple) else (result,)

    def _apply(self, node: Node, inputs: list[torch.Tensor], step: Step) -> torch.Tensor | tuple[torch.Tensor, ...]:
        x, *rest = inputs
        match op := node.op:
            case ops.Gather():
                return x[rest[0]]
            case ops.Linear(sections):
                return tuple(torch.split(functional.linear(x, *rest), list(sections), 1))
            case ops.Banked():
                return self._banked(op, node.inputs[1], x, *rest)
            case ops.Mix():
                return _mix(x, rest[0])
            case ops.Route():
                return _route(op, x, *rest)
            case ops.Norm(span, epsilon, centred):
                groups = _heads(x, span)
                groups = groups - groups.mean(2, keepdim=True) if centred else groups
                return (functional.rms_norm(groups, (span,), rest[0], epsilon) + sum(rest[1:])).flatten(1)
            case ops.Add():
                return x + rest[0]
            case ops.Multiply():
                return x * rest[0]
            case ops.Scale(factor):
                return x * factor
            case ops.Clamp(limit, symmetric):
                return x.clamp(-limit if symmetric else None, limit)
            case ops.TakeColumns():
                return x[:, rest[0].long()].masked_fill(rest[0] < 0, 0)
            case Lookup():
                return rest[0].view(op.turns, -1)[torch.arange(len(x))[:, None] % op.turns, x.long()]
            case ops.Activation(kind):
                return ACTIVATIONS[kind](x)
            case ops.Unzip():
                return x[:, 0::2], x[:, 1::2]
            case ops.Rope():
                return _rope(op, x, rest[0])
            case ops.RopeTable(lag):
                angles = (x[:, None] - lag) * rest[0]
                return torch.where(torch.arange(angles.shape[1]) % 2 == 0, angles.cos(), angles.sin()) * rest[1]
            case ops.Rotate():
                turns = torch.complex(rest[0][:, 0::2], rest[0][:, 1::2])
                return _turn(_heads(x, rest[0].shape[1]), turns).flatten(1)
            case ops.RepeatHeads(head_dim, times):
                return _heads(x, head_dim).repeat_interleave(times, 1).flatten(1)
            case ops.Copy():
                return x
            case ops.Keep():
                return self._keep(HIDDEN, x, rest[0].tolist())
            case ops.Recall():
                return self.caches[HIDDEN][x], self.caches[HIDDEN]
            case ops.CacheWrite():
                if len(rest) > 1:
                    x = (x / rest[1]).round().clamp(-127, 127) * rest[1]
                return self._remember(node.outputs[0], x, step)
            case ops.Attention(head_dim, scale, window):
                k, v = (self._remember(f"{node.outputs[0]}.{index}", rest[index], step) for index in range(2))
                return attend(x, k, v, step, head_dim, scale, window)
            case BudgetedAttention():
                return attend_sparsely(op, self.graph.type(node.inputs[1], Cache), x, rest[0], rest[1], step), x[:0]
            case ops.PagedAttention(scale, window):
                head_dim = self.graph.type(node.inputs[1], Cache).head_dim
                return attend(x, rest[0], rest[1], step, head_dim, scale, window)
            case GatedDelta():  # from each sequence's start, so its state is the inputs so far
                past = [self._remember(f"{node.outputs[0]}.{index}", inputs[index], step) for index in range(4)]
                results = [
                    gated_delta(op, [values[slots] for values in past] + inputs[4:])[-len(age) :]
                    for _, slots, age in sequences(step)
                ]
                return (torch.cat(results), past[0])[: len(node.outputs)]
            case HyperConnection():
                return hyper_connection(op, inputs)
            case Pool() | Select() | SparseAttention():
                past = [
                    inputs[index]
                    if isinstance(self.graph.types[node.inputs[index]], Cache)
                    else self._remember(f"{node.outputs[0]}.{index}", inputs[index], step)
                    for index in op.recalled + op.cached
                ]
                return (compressed(op, inputs, past, step), past[0])[: len(node.outputs)]
            case ops.StepAttention():
                return continue_attention(op, step, *inputs)
            case ops.DecoupledAttention(heads, scale):
                k, rotated, v = (self._remember(f"{node.outputs[0]}.{i}", rest[i], step) for i in range(1, 4))
                queries, keys = joined(heads, x, rest[0]), joined(heads, k, rotated.repeat(1, heads))
                return attend_in_full(queries, keys, _heads(v, v.shape[1] // heads), step, scale, so_far)[0]
            case ops.LatentAttention(scale, earlier):
                queries, keys = joined(x.shape[1] // rest[1].shape[1], x, rest[0]), joined(1, *rest[1:])
                both = attend_in_full(queries, keys, rest[1][:, None], step, scale, before_step if earlier else so_far)
                return both[: 1 + earlier]
        raise ops.InvalidGraph(f"{op.name} has no reference")

    def _banked(
        self, op: ops.Banked, name: str, x: torch.Tensor, weight: torch.Tensor, *routing: torch.Tensor
    ) -> torch.Tensor:
        source, (rows, depth) = self.graph.constants[name], self.graph.type(name, Weight).shape
        choices = routing[0].long() if routing else torch.arange(op.slots).expand(len(x), -1)
        x, height = _heads(x, depth).expand(-1, op.slots, -1), rows // op.banks
        products = x.new_zeros(len(x), op.slots, height)
        for bank in set(choices[choices >= 0].tolist()):
            matrix = operand(source.parts[bank], self.read) if isinstance(source, Banks) else weight[bank * height :]
            products[choices == bank] = x[choices == bank] @ matrix[:height].to(x.device).T
        return _mix(products.flatten(1), routing[1]) if routing[1:] else products.flatten(1)

    def _remember(self, name: str, x: torch.Tensor, step: Step) -> torch.Tensor:
        return self._keep(name, x, step.slots)

    def _keep(self, name: str, x: torch.Tensor, slots: list[int]) -> torch.Tensor:
        cache = self.caches.get(name, x[:0])
        self.caches[name] = functional.pad(cache, (0, 0, 0, max(0, max(slots, default=0) + 1 - len(cache))))
        self.caches[name][slots] = x
        return self.caches[name]
