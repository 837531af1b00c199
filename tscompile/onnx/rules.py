"""What each ONNX operator becomes when an operand depends on the tokens."""

from collections.abc import Callable

import numpy as np

from tscompile.ir import ops
from tscompile.onnx import attention, formulas, layout, matrices
from tscompile.onnx.emitter import Emitter, row
from tscompile.onnx.matrices import Matrix
from tscompile.onnx.values import Call, Known, Past, Scores, Term, Unraisable, Value, View, check

Rule = Callable[[Emitter, Call], Value | list[Value]]


def _root(value: Value | None) -> View:
    if not isinstance(value, View | Term):
        raise Unraisable("an operand is not an activation")
    return value.root if isinstance(value, Term) else value


def _term(call: Call, op: str | None = None) -> Term:
    operands = tuple(value for value in call.inputs if value)
    root = _root(next(value for value in operands if not isinstance(value, Known)))
    return Term(op or call.node.op_type, operands, root, call.node)


def _unary(out: Emitter, call: Call) -> Value:
    call.no_inputs_from(1)
    return _term(call, {"none": None, "tanh": "FastGelu"}[call.attribute("approximate", "none")])


def _with_known(out: Emitter, call: Call, x: Value | None, known: Known) -> Value:
    op = call.node.op_type
    if isinstance(x, Scores):
        check(op != "Div" or x is call.inputs[0], "it divides by attention's scores")
        return attention.adjust(op, x, known)
    if op == "Add" and known.table:
        table, view = matrices.plain(known.table.name, known.table.constant), out.view(x)
        return out.combine(ops.Add(), view, row(out.lookup(table, "positions"), table.kind.shape[1], view))
    if op == "Add" and known.scalar is None:
        return out.add_bias(out.view(x), known)
    term = _term(call)
    scales_embedding = op == "Mul" and isinstance(x, View) and x.source in out.lookups  # a norm must not see a formula
    return out.view(term) if scales_embedding or formulas.rms_norm(term) else term


def _binary(out: Emitter, call: Call) -> Value:
    op, (first, second) = call.node.op_type, call.inputs
    if isinstance(second, Known):
        return _with_known(out, call, first, second)
    if isinstance(first, Known):
        return _with_known(out, call, second, first)
    if op == "Add" and first and second and (rotation := formulas.rotation(first, second)):
        return attention.rotate(out, *rotation)
    if _root(first).same_as(_root(second)):
        return _term(call)
    check(op in ("Add", "Mul"), "tscompile only adds and multiplies two activations")
    return out.combine(ops.Add() if op == "Add" else ops.Multiply(), first, second)


def _reduce_mean(out: Emitter, call: Call) -> Value:
    call.only(keepdims=1, noop_with_empty_axes=0)
    axes, root = call.attribute("axes") or call.constant(1).tolist(), _root(call.inputs[0])
    check(list(axes) in ([-1], [root.columns.ndim - 1]), "it is not over the last axis")
    return Term("ReduceMean", _term(call).operands[:1], root, call.node)


def _concat(out: Emitter, call: Call) -> Value:
    axis = call.attribute("axis")
    if isinstance(call.inputs[0], Past):
        return attention.extend_cache(out, call, axis)
    filled = [value for value in call.inputs if value and not (isinstance(value, View) and value.columns.size == 0)]
    if len(filled) == 1:
        return filled[0]
    check(axis in (-1, _term(call).root.columns.ndim - 1), "it is not along the last axis")
    return _term(call)


def _embed(out: Emitter, table: Matrix, call: Call) -> Value:
    ids = call.operand(1, View)
    check(ids.source == "tokens" and ids.columns.size == 1, "its indices are not the token ids")
    source, width = out.lookup(table, "tokens"), table.kind.shape[1]
    return View(source, np.arange(width).reshape(*ids.columns.shape, width), ids.axis)


def _gather(out: Emitter, call: Call) -> Value:
    call.only(axis=0)
    return _embed(out, matrices.plain(call.operand(0, Known).name, call.constant(0)), call)


def _blocked(call: Call, index: int, shape: tuple[int, int], bits: int, block: int) -> Matrix:
    codes, zeros = call.operand(index, Known), call.constant(3) if call.optional(3, Known) else None
    return matrices.blocked(codes.name, shape, bits, block, codes.constant, call.constant(2), zeros)


def _gather_quantized(out: Emitter, call: Call) -> Value:
    call.only(gather_axis=0, quantize_axis=1)
    (rows, width), bits = call.constant(0).shape, call.attribute("bits", 4)
    return _embed(out, _blocked(call, 0, (rows, width * 8 // bits), bits, call.attribute("block_size", 128)), call)


def _matmul(out: Emitter, call: Call) -> Value:
    first, second = call.inputs
    if isinstance(second, Known):
        return out.project(first, matrices.plain(second.name, second.constant.T))
    if isinstance(first, Scores):
        return attention.mix(out, first, out.view(second))
    return attention.scores(out, first, second)


def _gemm(out: Emitter, call: Call) -> Value:
    call.only(alpha=1, beta=1, transA=0)
    weight = call.constant(1) if call.attribute("transB", 0) else call.constant(1).T
    return out.project(call.inputs[0], matrices.plain(call.operand(1, Known).name, weight), call.optional(2, Known))


def _matmul_nbits(out: Emitter, call: Call) -> Value:
    call.only(weight_prepacked=0)
    call.attribute("accuracy_level")  # how far onnxruntime may round the activations
    check(call.optional(4, Known) is None, "tscompile does not implement its g_idx")
    shape = call.attribute("N"), call.attribute("K")
    matrix = _blocked(call, 1, shape, call.attribute("bits", 4), call.attribute("block_size"))
    return out.project(call.inputs[0], matrix, call.optional(5, Known))


def _norm(out: Emitter, call: Call) -> Value:
    x, centred = out.view(call.inputs[0]), call.node.op_type == "LayerNormalization"
    call.attribute("stash_type")
    check(call.attribute("axis", -1) in (-1, x.columns.ndim - 1), "it is not over the last axis")
    return out.norm(x, call.attribute("epsilon", 1e-5), centred, call.operand(1, Known), call.optional(2, Known))


def _skip_norm(out: Emitter, call: Call) -> list[Value]:
    """The second and third outputs are statistics for training. Known(()) stands for them, and no rule takes it."""
    call.no_inputs_from(3)
    check(not any(value.uses() for value in call.node.outputs[1:3]), "its statistics are used")
    total = out.combine(ops.Add(), *call.inputs[:2])
    normed = out.norm(total, call.attribute("epsilon", 1e-12), False, call.operand(2, Known))
    return [normed, Known(()), Known(()), total]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), _binary),
    **dict.fromkeys(("Neg", "Sqrt", "Reciprocal", "Sigmoid", "Tanh", "Erf", "Relu", "Gelu"), _unary),
    **dict.fromkeys(("com.microsoft.Gelu", "com.microsoft.FastGelu"), _unary),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _norm),
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_norm,
    "com.microsoft.GatherBlockQuantized": _gather_quantized,
    "com.microsoft.GroupQueryAttention": attention.group_query_attention,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    **{"Concat": _concat, "Gather": _gather, "Gemm": _gemm, "MatMul": _matmul, "ReduceMean": _reduce_mean},
    **{"IsNaN": attention.is_nan, "Softmax": attention.softmax, "Where": attention.where},
    **{"Cast": layout.cast, "Identity": layout.cast, "Expand": layout.expand, "Reshape": layout.reshape},
    **{"Shape": layout.shape, "Slice": layout.take_slice, "Split": layout.split, "Transpose": layout.transpose},
    "Unsqueeze": layout.unsqueeze,
}
