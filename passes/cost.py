"""A roofline for each kernel, from the rates in the target's description."""

import math

from tscompile.ir.types import ITEM_BYTES, ceil_div
from tscompile.passes.problems import Attend, Matmul, Problem, Recur
from tscompile.targets import Target

CONTEXT = 1024  # cached tokens that a prediction assumes, unless the step itself has more


def _matmul(problem: Matmul, target: Target) -> float:
    rates, values = target.rates, math.prod(problem.weight.shape)
    if problem.arithmetic == "expand":
        whole = problem.unquantized()
        return rates.launch + (problem.weight.bytes + whole.weight.bytes) / rates.bandwidth + _matmul(whole, target)
    unit = problem.arithmetic if problem.arithmetic != "float" else "bf16" if problem.item == 2 else "f32"
    compute = 2 * problem.rows * values / rates.operations[unit]
    if problem.decodes and problem.rows > 1:
        compute += ceil_div(problem.rows, rates.decode_rows) * values / rates.decode
    return max(problem.weight.bytes / rates.bandwidth, compute)


def predicted_seconds(problem: Problem, target: Target) -> float:
    rates = target.rates
    match problem:
        case Matmul():
            return rates.launch + _matmul(problem, target)
        case Attend():
            cached = 2 * max(CONTEXT, problem.rows // 2) * problem.kv_heads * problem.depth
            rate = rates.operations["f32" if problem.operand == "f32" else "bf16"] / 2  # softmax takes the other half
            work = max(
                cached * ITEM_BYTES[problem.dtype] / rates.bandwidth, 2 * cached * problem.group * problem.rows / rate
            )
            return 2 * rates.launch + work
        case Recur():  # the state is read and written, and each token multiplies by it three times
            values = problem.state.heads * problem.state.block_size
            return rates.launch + max(8 * values / rates.bandwidth, 6 * problem.rows * values / rates.operations["f32"])
    return rates.launch + 4 * problem.rows * problem.span / rates.bandwidth
