"""Operators that only rearrange an activation. They change its view, and emit nothing."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir

from tscompile.onnx.emitter import Emitter
from tscompile.onnx.values import Array, Call, Known, Past, Value, View, check


def _shapes(out: Emitter, value: Value | None) -> list[tuple[int, ...]]:
    if isinstance(value, Past):
        return [(1, value.heads, probe.past, value.head_dim) for probe in out.probes]
    return [out.view(value).shape(probe) for probe in out.probes]


def shape(out: Emitter, call: Call) -> Value:
    part = slice(call.attribute("start"), call.attribute("end"))
    return Known(tuple(np.array(sides[part], np.int64) for sides in _shapes(out, call.inputs[0])))


def cast(out: Emitter, call: Call) -> Value:
    """Between floats a cast changes nothing, since the IR chooses its own precision."""
    call.attribute("saturate")
    dtype, value = onnx_ir.DataType(call.attribute("to", 1)), call.inputs[0]
    check(dtype.name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE"), f"it rounds an activation to {dtype}")
    assert value
    return value


def _one_token(out: Emitter, x: View, shapes: list[tuple[int, ...]]) -> tuple[tuple[int, ...], int]:
    """From a shape at each probe: the shape for one token, and the axis that grows with the tokens."""
    growing = [axis for axis, sides in enumerate(zip(*shapes, strict=True)) if len(set(sides)) > 1]
    check(len(growing) == 1, "it spreads the tokens over several axes")
    axis, lengths = growing[0], [x.length(probe) for probe in out.probes]
    each = shapes[0][axis] // lengths[0]
    check([sides[axis] for sides in shapes] == [each * length for length in lengths], "it splits the tokens")
    return (*shapes[0][:axis], each, *shapes[0][axis + 1 :]), axis


def reshape(out: Emitter, call: Call) -> Value:
    x, copies = out.view(call.inputs[0]), not call.attribute("allowzero", 0)

    def resolve(old: tuple[int, ...], new: Array) -> tuple[int, ...]:
        sides = [old[axis] if side == 0 and copies else side for axis, side in enumerate(new.tolist())]
        return tuple(math.prod(old) // -math.prod(sides) if side == -1 else side for side in sides)

    sides, axis = _one_token(out, x, list(map(resolve, _shapes(out, x), call.operand(1, Known).arrays)))
    check(math.prod(sides[:axis]) == math.prod(x.columns.shape[: x.axis]), "it mixes the tokens with other axes")
    return replace(x, columns=x.columns.reshape(sides), axis=axis)


def expand(out: Emitter, call: Call) -> Value:
    x = out.view(call.inputs[0])
    pairs = zip(_shapes(out, x), call.operand(1, Known).arrays, strict=True)
    sides, axis = _one_token(out, x, [np.broadcast_shapes(old, tuple(new.tolist())) for old, new in pairs])
    return replace(x, columns=np.broadcast_to(x.columns, sides), axis=axis)


def transpose(out: Emitter, call: Call) -> Value:
    x = out.view(call.inputs[0])
    order = list(call.attribute("perm", range(x.columns.ndim)[::-1]))
    return replace(x, columns=x.columns.transpose(order), axis=order.index(x.axis))


def unsqueeze(out: Emitter, call: Call) -> Value:
    x, added = out.view(call.inputs[0]), tuple(call.constant(1).ravel().tolist())
    columns = np.expand_dims(x.columns, added)
    kept = np.delete(np.arange(columns.ndim), added)
    return replace(x, columns=columns, axis=int(kept[x.axis]))


def _other_axis(x: View, axis: int) -> int:
    check(axis % x.columns.ndim != x.axis, "it cuts along the tokens")
    return axis


def split(out: Emitter, call: Call) -> list[Value]:
    x, sizes = out.view(call.inputs[0]), call.optional(1, Known)
    cuts = np.cumsum(sizes.constant)[:-1] if sizes else call.attribute("num_outputs", len(call.node.outputs))
    return [replace(x, columns=part) for part in np.split(x.columns, cuts, _other_axis(x, call.attribute("axis", 0)))]


def take_slice(out: Emitter, call: Call) -> Value:
    x, starts, stops = out.view(call.inputs[0]), call.constant(1).tolist(), call.constant(2).tolist()
    axes = call.constant(3).tolist() if call.optional(3, Known) else range(len(starts))
    steps = call.constant(4).tolist() if call.optional(4, Known) else [1] * len(starts)
    index = [slice(None)] * x.columns.ndim
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        index[_other_axis(x, axis)] = slice(*bounds)
    return replace(x, columns=x.columns[tuple(index)])
