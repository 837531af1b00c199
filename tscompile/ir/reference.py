"""What each operation means, in plain float32 torch. It evaluates any graph, before or after any pass."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from tscompile.ir import ops
from tscompile.ir.graph import INPUTS, Graph, Node
from tscompile.ir.quantized import as_float
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.recurrent_reference import gated_delta
from tscompile.ir.types import Cache
from tscompile.ir.weights import Reader, materialise
from tsrun.step import SEQUENCE_FIELDS, Step

ACTIVATIONS: dict[ops.ActivationKind, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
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


def step_inputs(step: Step) -> dict[str, torch.Tensor]:
    fields = (step.tokens, step.positions, step.slots, [output.row for output in step.outputs])
    return {name: torch.tensor(field, dtype=torch.long) for name, field in zip(INPUTS, fields, strict=True)}


class Evaluator:
    """Runs steps of a graph, keeping the keys and values of earlier ones."""

    def __init__(self, graph: Graph, read: Reader) -> None:
        self.graph, self.read = graph, read
        self.caches: dict[str, torch.Tensor] = {}

    def __call__(self, step: Step) -> torch.Tensor:
        values = step_inputs(step)
        for node in self.graph.leaves():
            inputs = [
                values[name] if name in values else as_float(materialise(self.graph.constants[name], self.read))
                for name in node.inputs
            ]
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
            case ops.TakeColumns():
                return x[:, rest[0].long()]
            case ops.Activation(kind):
                return ACTIVATIONS[kind](x)
            case ops.Unzip():
                return x[:, 0::2], x[:, 1::2]
            case ops.Rope():
                return _rope(op, x, rest[0])
            case ops.RopeTable():
                angles = x[:, None] * rest[0]
                return torch.where(torch.arange(angles.shape[1]) % 2 == 0, angles.cos(), angles.sin()) * rest[1]
            case ops.Rotate():
                turns = torch.complex(rest[0][:, 0::2], rest[0][:, 1::2])
                return _turn(_heads(x, rest[0].shape[1]), turns).flatten(1)
            case ops.RepeatHeads(head_dim, times):
                return _heads(x, head_dim).repeat_interleave(times, 1).flatten(1)
            case ops.Copy():
                return x
            case ops.CacheWrite():
                if len(rest) > 1:
                    x = (x / rest[1]).round().clamp(-127, 127) * rest[1]
                return self._remember(node.outputs[0], x, step)
            case ops.Attention(head_dim, scale, window):
                k, v = (self._remember(f"{node.outputs[0]}.{index}", rest[index], step) for index in range(2))
                return _attend(x, k, v, step, head_dim, scale, window)
            case ops.PagedAttention(scale, window):
                head_dim = self.graph.type(node.inputs[1], Cache).head_dim
                return _attend(x, rest[0], rest[1], step, head_dim, scale, window)
            case GatedDelta():  # from each sequence's start, so its state is the inputs so far
                past = [self._remember(f"{node.outputs[0]}.{index}", inputs[index], step) for index in range(4)]
                results = [
                    gated_delta(op, [values[slots] for values in past] + inputs[4:])[-count:]
                    for _, count, slots in _histories(step)
                ]
                return (torch.cat(results), past[0])[: len(node.outputs)]
        raise ops.InvalidGraph(f"{op.name} has no reference")

    def _remember(self, name: str, x: torch.Tensor, step: Step) -> torch.Tensor:
        cache = self.caches.get(name, x[:0])
        self.caches[name] = functional.pad(cache, (0, 0, 0, max(0, max(step.slots) + 1 - len(cache))))
        self.caches[name][step.slots] = x
        return self.caches[name]


def _histories(step: Step) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Of each sequence: its first row, its tokens in the step, and the slots of all its tokens so far."""
    for first_row, count, end, first_page in torch.tensor(step.sequences).view(-1, len(SEQUENCE_FIELDS)).tolist():
        seen, size = torch.arange(end), step.page_tokens
        yield first_row, count, torch.tensor(step.pages)[first_page + seen // size] * size + seen % size


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, step: Step, head_dim: int, scale: float, window: int | None
) -> torch.Tensor:
    results = []
    for first_row, count, slots in _histories(step):
        seen = torch.arange(end := len(slots))
        age = seen[end - count :, None] - seen
        rows = (q[first_row : first_row + count], k[slots], v[slots])
        query, key, value = (_heads(part, head_dim).transpose(0, 1)[None] for part in rows)
        visible = (age >= 0) & (age < (window or end))
        heads = functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
        results.append(heads[0].transpose(0, 1).flatten(1))
    return torch.cat(results)
