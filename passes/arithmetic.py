"""Quantization-aware scheduling: picks how each quantized matmul multiplies in this bucket."""

import math
from dataclasses import replace

from tscompile.ir.graph import Builder, Graph
from tscompile.ir.ops import Arithmetic, Copy, Norm, Product, expect
from tscompile.ir.types import BYTE_BLOCK, DType, Quantization, Tensor, Weight
from tscompile.passes.cost import predicted_seconds
from tscompile.passes.problems import BankedMatmul, Matmul, RowWalk, matmul_of
from tscompile.targets import SMALL_STEP, Cpu, Gpu, Target

ROUNDING_SIDE = 2048  # narrower models lose more to rounded activations, and gain less time
ROUNDED: dict[Arithmetic, DType] = {"fp8": "fp8", "blocks": "i8"}  # the input that each needs


def _options(format: Quantization, problem: Matmul, target: Target) -> list[Arithmetic]:
    """Those that have a kernel, the more exact first."""
    if isinstance(target, Cpu):
        return ["float" if format.element == "fp8" else "int8"]
    if problem.rows == 1:
        return ["int8" if format.element.startswith("int") else "float"]
    options: list[Arithmetic] = ["float"]
    if isinstance(problem, BankedMatmul):
        return options
    if problem.rows > SMALL_STEP and not problem.outputs:  # the head's expansion would be huge
        options.append("expand")
    if min(problem.weight.shape) < ROUNDING_SIDE:
        return options
    if format == Quantization("fp8") and "fp8" in target.rates.operations:
        options.append("fp8")
    whole_blocks = format.group in (0, BYTE_BLOCK) and problem.depth % BYTE_BLOCK == 0
    if format.element.startswith("int") and whole_blocks and problem.rows <= SMALL_STEP:
        return ["blocks"] if "ptx" in expect(target, Gpu).features else options
    return options


def _seconds(problem: Matmul, arithmetic: Arithmetic, target: Target) -> float:
    copying = predicted_seconds(RowWalk("copy", problem.rows, problem.depth), target) if arithmetic == "fp8" else 0
    return copying + predicted_seconds(replace(problem, arithmetic=arithmetic, activation="bf16"), target)


def choose_arithmetic(graph: Graph, target: Target, tokens: int) -> Graph:
    """8-bit tensor cores need their input in 8 bits: a norm stores it so directly, and anything else gets a copy."""
    builder = Builder(graph)
    for node in graph.nodes:
        if isinstance(op := node.op, Product) and (format := graph.type(node.inputs[1], Weight).quantization):
            problem = matmul_of(graph, node, tokens)
            costs = {option: _seconds(problem, option, target) for option in _options(format, problem, target)}
            arithmetic, x = min(costs, key=costs.__getitem__), node.inputs[0]
            if arithmetic in ROUNDED:
                source = graph.producers[x].op
                if not (isinstance(source, Norm) and source.span == problem.depth and len(graph.readers[x]) == 1):
                    x = builder(Copy(problem.depth if arithmetic == "fp8" else math.gcd(problem.depth, 1024)), x)
                builder.types[x] = replace(graph.type(node.inputs[0], Tensor), dtype=ROUNDED[arithmetic])
            node = replace(node, op=replace(op, arithmetic=arithmetic), inputs=(x, *node.inputs[1:]))
        builder.nodes.append(node)
    return builder.finish(graph.result)
