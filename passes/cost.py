"""A roofline for each kernel, from the rates in the target's description."""

import math

from tscompile.ir.types import ITEM_BYTES, DType
from tscompile.passes.operations import operation_seconds
from tscompile.passes.problems import Attend, AttendLatent, AttendStep, Matmul, Operation, Problem, Recur, Reduce
from tscompile.targets import Target

CONTEXT = 1024  # cached tokens that a prediction assumes, unless the step itself has more
# Assumed of the links between ranks: a sum's latency in launches, and their rate as a share of memory's.
REDUCE_LAUNCHES, LINK_SHARE = 10, 0.1


def _matmul(problem: Matmul, target: Target) -> float:
    rates, (share, rows) = target.rates, problem.passes
    values = share * math.prod(problem.weight.shape)
    if problem.arithmetic == "expand":
        whole = problem.unquantized()
        return rates.launch + (problem.weight.bytes + whole.weight.bytes) / rates.bandwidth + _matmul(whole, target)
    floats = "bf16" if problem.item == 2 else "f32"
    unit = {"float": floats, "blocks": "bf16"}.get(problem.arithmetic, problem.arithmetic)  # scaling takes the rest
    compute = 2 * rows * values / rates.operations[unit]
    if problem.decodes and problem.rows > 1 and not problem.is_skinny(target):
        compute += math.ceil(rows / rates.decode_rows) * values / rates.decode
    return max(share * problem.weight.bytes / rates.bandwidth, compute)


def _attention(stored: float, products: float, operand: DType, target: Target) -> float:
    rate = target.rates.operations["f32" if operand == "f32" else "bf16"] / 2  # softmax takes the other half
    return 2 * target.rates.launch + max(stored / target.rates.bandwidth, 2 * products / rate)


def predicted_seconds(problem: Problem, target: Target) -> float:
    rates = target.rates
    match problem:
        case Matmul():
            return rates.launch + _matmul(problem, target)
        case Attend():
            cached = 2 * max(CONTEXT, problem.rows // 2) * problem.kv_heads * problem.depth
            return _attention(
                cached * ITEM_BYTES[problem.dtype], cached * problem.group * problem.rows, problem.operand, target
            )
        case AttendLatent(rows, heads, latent, rotary, dtype, operand, earlier):
            keys = CONTEXT if earlier else max(CONTEXT, rows // 2)
            stored = keys * (latent + rotary) * ITEM_BYTES[dtype]
            return _attention(stored, rows * heads * keys * (2 * latent + rotary), operand, target)
        case AttendStep(rows, heads, depth, operand):
            return _attention(
                rows * heads * depth * ITEM_BYTES[operand], rows * heads * depth * rows / 2, operand, target
            )
        case Reduce(rows, terms, ranks):  # a ring sends almost all of it twice
            sent = 2 * (ranks - 1) / ranks * rows * terms.width * ITEM_BYTES[terms.dtype]
            return REDUCE_LAUNCHES * rates.launch + sent / (LINK_SHARE * rates.bandwidth)
        case Operation():
            return operation_seconds(problem, target, max(CONTEXT, problem.rows // 2))
        case Recur():  # the state is read and written, and each token multiplies by it three times
            values = problem.state.heads * problem.state.block_size
            return rates.launch + max(8 * values / rates.bandwidth, 6 * problem.rows * values / rates.operations["f32"])
    return rates.launch + 4 * problem.rows * problem.span / rates.bandwidth
