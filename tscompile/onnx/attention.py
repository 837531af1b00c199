"""Attention and RoPE: as onnxruntime's fused operator, and as matmuls round a masked softmax."""

from dataclasses import replace

import numpy as np
import onnx_ir

from tscompile.ir import ops
from tscompile.onnx import formulas
from tscompile.onnx.emitter import Emitter, row
from tscompile.onnx.values import Array, Call, Known, Past, Scores, Term, Value, View, check

HIDDEN = -1e4  # an added mask of this or less hides a key


def _claim_cache(out: Emitter, past: Past, present: onnx_ir.Value) -> None:
    carried = present.is_graph_output() and present.name == past.name.replace("past_key_values", "present")
    check(carried and past.name not in out.caches, f"{past.name} does not hold this layer's own earlier steps")
    out.caches.add(past.name)


def _attend(out: Emitter, q: str, k: str, v: str, head_dim: int, scale: float, window: int | None) -> str:
    check(0 < scale < np.inf, f"it scales scores by {scale}")
    return out.net.attention(q, k, v, ops.Attention(head_dim, scale, window))


def group_query_attention(out: Emitter, call: Call) -> Value:
    call.only(softcap=0, qk_output=0)
    call.no_inputs_from(9)
    check(call.attribute("smooth_softmax", 0) != 1, "tscompile does not implement smooth_softmax")
    heads, kv_heads, x = call.attribute("num_heads"), call.attribute("kv_num_heads"), out.view(call.inputs[0])
    if call.inputs[1] is None:
        cuts = x.columns.size // (heads + 2 * kv_heads) * np.array([heads, heads + kv_heads])
        q, k, v = (out.name(replace(x, columns=part)) for part in np.split(x.columns, cuts, -1))
    else:
        q, k, v = (out.name(out.view(value)) for value in call.inputs[:3])
    head_dim = out.net.width(q) // heads
    check(out.net.width(k) == kv_heads * head_dim, "its heads differ in size")
    for index in (3, 4):
        _claim_cache(out, call.operand(index, Past), call.node.outputs[index - 2])
    for probe, last, total in zip(out.probes, *(call.operand(n, Known).arrays for n in (5, 6)), strict=True):
        check(last.item() + 1 == total.item() == probe.seen, "its lengths are not those of the sequence")
    paired = bool(call.attribute("rotary_interleaved", 0))
    if call.attribute("do_rotary", 0):
        cos, sin = call.constant(7), call.constant(8)
        check(len(cos) >= out.net.max_context, f"its tables end at {len(cos)} positions, so --max-context must too")
        if (key := (call.inputs[7], call.inputs[8], head_dim, paired)) not in out.ropes:
            out.ropes[key] = formulas.fit_rope(head_dim, np.arange(len(cos)), cos, sin, paired)
        q, k = (out.net(out.ropes[key], part, "positions") for part in (q, k))
    window, scale = call.attribute("local_window_size", -1), call.attribute("scale", 0) or head_dim**-0.5
    check(window == -1 or window > 0, f"its window is {window}")
    return row(_attend(out, q, k, v, head_dim, scale, window if window > 0 else None), heads * head_dim, x)


def rotate(out: Emitter, x: View, cos: Known, sin: Known) -> View:
    head_dim = x.columns.shape[-1]

    def table(value: Known) -> Array:
        for probe, array in zip(out.probes, value.arrays, strict=True):
            sides = [1] * (x.columns.ndim - 1) + [head_dim]
            sides[x.axis] = probe.tokens
            fits = (1,) * (len(sides) - array.ndim) + array.shape == tuple(sides) and x.columns.shape[x.axis] == 1
            low, high = np.split(array, 2, -1)
            check(fits and np.array_equal(low, high), "its sines and cosines do not fit its heads")
        return np.concatenate([array.reshape(-1, head_dim)[:, : head_dim // 2] for array in value.arrays])

    positions = np.concatenate([probe.positions for probe in out.probes])
    return out.apply(formulas.fit_rope(head_dim, positions, table(cos), table(sin), paired=False), x, "positions")


def extend_cache(out: Emitter, call: Call, axis: int) -> View:
    x = out.view(call.inputs[1])
    call.no_inputs_from(2)
    check(axis % 4 == x.axis == 2 and x.columns.shape[2] == 1 and not x.cached, "it does not append tokens to a cache")
    _claim_cache(out, call.operand(0, Past), call.node.outputs[0])
    return replace(x, cached=True)


def scores(out: Emitter, *operands: Value | None) -> Scores:
    views, scale = [], 1.0
    for value in operands:
        if isinstance(value, Term) and isinstance(op := formulas.pointwise(value), ops.Scale):
            value, scale = value.root, scale * op.factor
        views.append(out.view(value))
    return Scores(views[0], views[1], scale)


def adjust(op: str, x: Scores, known: Known) -> Scores:
    """Scales the scores, or adds a mask to them."""
    check(x.stage == "scores" and x.visible is None, "it changes attention's scores after the mask")
    if op in ("Mul", "Div") and known.scalar:
        return replace(x, scale=x.scale * known.scalar ** (1 if op == "Mul" else -1))
    is_mask = op == "Add" and all(np.all((array == 0) | (array <= HIDDEN)) for array in known.arrays)
    check(is_mask, "it changes attention's scores by more than a scale or a mask")
    return replace(x, visible=Known(tuple(array == 0 for array in known.arrays)))


def softmax(out: Emitter, call: Call) -> Value:
    x = call.operand(0, Scores)
    check(x.stage == "scores" and call.attribute("axis", -1) in (-1, 3), "it is not over attention's keys")
    return replace(x, stage="weights")


def is_nan(out: Emitter, call: Call) -> Value:
    check((x := call.operand(0, Scores)).stage == "weights", "it does not test attention's weights")
    return replace(x, stage="nan")


def where(out: Emitter, call: Call) -> Value:
    """Exporters guard against a row with no visible key, which causal attention never has."""
    check(call.operand(0, Scores).stage == "nan", "tscompile has no operation for it")
    return call.operand(2, Scores)


def _window(out: Emitter, visible: Known | None) -> int | None:
    check(visible, "its attention is not causal")
    assert visible
    most = int(visible.arrays[-1].sum(-1).max())
    for probe, mask in zip(out.probes, visible.arrays, strict=True):
        age = probe.positions[:, None] - np.arange(probe.seen)
        check(np.all(mask == ((age >= 0) & (age < most))) and most, "its mask is neither causal nor a sliding window")
    return most if most < out.probes[-1].seen else None


def _cached_heads(out: Emitter, view: View, q: View) -> str:
    """Keys or values as [1, heads, tokens, head_dim], in which neighbouring heads may be repeats."""
    check(view.cached and view.axis == 2 and view.columns.shape == q.columns.shape, "it does not read a cache")
    times = view.columns.size // len(np.unique(view.columns))
    distinct = view.columns[:, ::times]
    check(np.array_equal(distinct.repeat(times, 1), view.columns), "its heads are not shared by neighbours")
    return out.name(replace(view, columns=distinct, cached=False))


def mix(out: Emitter, weights: Scores, values: View) -> View:
    q, k = weights.q, weights.k
    check(weights.stage == "weights", "attention has no softmax")
    by_head = q.columns.ndim == 4 and q.columns.shape[::2] == (1, 1) and (q.axis, k.axis) == (2, 3)
    check(by_head, "its queries and keys are not arranged by head")
    keys = replace(k, columns=k.columns.swapaxes(2, 3), axis=2)
    names = out.name(q), _cached_heads(out, keys, q), _cached_heads(out, values, q)
    mixed = _attend(out, *names, q.columns.shape[3], weights.scale, _window(out, weights.visible))
    return View(mixed, np.arange(q.columns.size).reshape(q.columns.shape), 2)
