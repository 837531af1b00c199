"""Choosing each row's experts on a CPU."""

from tscompile.codegen.cpu import tir, vectors
from tscompile.codegen.cpu.rows import Context
from tscompile.codegen.cpu.tir import Expr, Memory, Variable, index, let, splat
from tscompile.codegen.tiles import LOG2_E
from tscompile.ir.ops import Route, expect
from tscompile.ir.types import Tensor

TAKEN = -1e38  # below any merit


def _root_of_softplus(x: Expr) -> Expr:
    softplus = tir.maximum(x, 0.0) + vectors.log1p(vectors.exp2(tir.intrinsic("fabs", x) * -LOG2_E))
    return tir.intrinsic("sqrt", softplus)


def _best(values: Memory, first: Expr, count: int) -> Expr:
    """The place of the first of the greatest. It is within range even among NaNs."""
    best, peak = Variable(index(first)), Variable(values.load(first))
    with tir.loop(first + count, first + 1) as place, tir.when(values.load(place) > peak.value):
        best.set(place)
        peak.set(values.load(place))
    return let(best.value)


def _scores(op: Route, logits: Memory, start: Expr) -> Memory:
    scores, total = Memory.on_stack(op.experts, "f32"), Variable(splat(0.0, 1))
    if function := {"sigmoid": vectors.sigmoid, "sqrtsoftplus": _root_of_softplus}.get(op.scoring):
        with tir.loop(op.experts) as expert:
            scores.store(expert, function(logits.load(start + expert)))
        return scores
    peak = let(logits.load(_best(logits, start, op.experts)))
    with tir.loop(op.experts) as expert:
        scores.store(expert, vectors.exp2((logits.load(start + expert) - peak) * LOG2_E))
        total.set(total.value + scores.load(expert))
    with tir.loop(op.experts) as expert:
        scores.store(expert, scores.load(expert) / total.value)
    return scores


def _close_groups(op: Route, merits: Memory) -> None:
    size, worth = op.experts // op.groups, Memory.on_stack(op.groups, "f32")
    with tir.loop(op.groups) as group:
        leader = _best(merits, group * size, size)
        total = first = let(merits.load(leader))
        if op.group_leaders == 2:
            merits.store(leader, splat(TAKEN, 1))
            total = let(first + merits.load(_best(merits, group * size, size)))
            merits.store(leader, first)
        worth.store(group, total)
    with tir.loop(op.kept_groups):
        worth.store(_best(worth, index(0), op.groups), splat(TAKEN, 1))
    with tir.loop(op.experts) as expert, tir.when(worth.load(expert // size) > TAKEN):
        merits.store(expert, splat(TAKEN, 1))


def _route(context: Context, row: Expr) -> None:
    spec, node = context.spec, context.spec.anchor
    op, kind, stride = (
        expect(node.op, Route),
        spec.type(node.inputs[0], Tensor),
        spec.type(node.outputs[0], Tensor).stride,
    )
    logits, *bias, choices, shares = (context.memory[name] for name in node.inputs + node.outputs)
    scores, merits = _scores(op, logits, row * kind.stride), Memory.on_stack(op.experts, "f32")
    with tir.loop(op.experts) as expert:
        if op.named:
            names = (bias[0].integer(row * Tensor("tokens", op.picks).stride + slot) for slot in range(op.picks))
            merits.store(expert, sum((name == expert).astype("float32") for name in names))
            scores.store(expert, scores.load(expert) * merits.load(expert))
        else:
            merits.store(expert, sum((vectors.read(lift, expert, 1) for lift in bias), scores.load(expert)))
    if op.groups > 1:
        _close_groups(op, merits)
    first, total = let(row * stride), Variable(splat(1e-20, 1))
    with tir.loop(op.picks) as slot:
        expert = _best(merits, index(0), op.experts)
        merits.store(expert, splat(TAKEN, 1))
        choices.store(first + slot, expert.astype("float32"))
        shares.store(first + slot, scores.load(expert) * op.factor)
        total.set(total.value + scores.load(expert))
    with tir.loop(op.picks * op.normalised) as slot:
        shares.store(first + slot, shares.load(first + slot) / total.value)
    whole = vectors.sigmoid(logits.load(row * kind.stride + op.experts)) if kind.width > op.experts else splat(1.0, 1)
    for extra in range(op.shared):
        choices.store(first + op.picks + extra, splat(float(op.experts + extra), 1))
        shares.store(first + op.picks + extra, whole)


def emit(context: Context) -> None:
    with context.team.each(context.memory["count"].integer(0)) as row:
        _route(context, row)
