"""What a build records of each bucket for the page, as plain data that outlives changes to the IR."""

import math
import re
from dataclasses import replace
from typing import Any

from tscompile.ir.constants import Literal
from tscompile.ir.graph import Graph, Kernel, MemoryPlan, Node
from tscompile.ir.ops import expect
from tscompile.passes.cost import predicted_seconds
from tscompile.passes.problems import Problem, problem_of
from tscompile.targets import Target

LAYER = re.compile(r"[./](\d+)[./]")  # in a tensor's name
MOST_LAYERS = 4


def _layers(graph: Graph) -> dict[int, list[Node]]:
    """A node belongs to the layer that its weights are named for, or else to that of the node before it."""
    layers: dict[int, list[Node]] = {}
    current: list[Node] = []
    for node in graph.nodes:
        for constant in (graph.constants[name] for name in node.inputs if name in graph.constants):
            if found := LAYER.search(str(constant)):
                current = layers.setdefault(int(found[1]), [])
                break
            if not isinstance(constant, Literal):  # the embedding, the last norm or the head
                current = []
        current.append(node)
    return layers or {0: list(graph.nodes)}


def _operation(graph: Graph, node: Node) -> dict[str, Any]:
    weights = [f"{graph.constants[name]}: {graph.types[name]}" for name in node.inputs if name in graph.constants]
    return {"name": node.op.name, "results": [str(graph.types[name]) for name in node.outputs], "weights": weights}


def _fusion(plain: Graph, fused: Graph) -> list[dict[str, Any]]:
    """The first layer of each kind."""
    before, kinds = _layers(plain), {}
    for number, nodes in _layers(fused).items():
        kernels = [expect(node.op, Kernel) for node in nodes]
        kind = tuple(node.op.name for node in before.get(number, ()) if plain.constants.keys() & node.inputs)
        if kind and kind not in kinds:
            kinds[kind] = {
                "number": number,
                "before": [_operation(plain, node) for node in before[number]],
                "after": [
                    {"schedule": str(kernel.schedule), "body": [_operation(fused, node) for node in kernel.body]}
                    for kernel in kernels
                ],
            }
    return list(kinds.values())[:MOST_LAYERS]


def _work(problem: Problem, target: Target) -> dict[str, float]:
    """Bytes, operations and their times, by asking the cost model about a chip on which all else is free."""
    rates = target.rates

    def cost(bandwidth: float, operations: dict[str, float]) -> float:
        free = replace(rates, bandwidth=bandwidth, operations=operations, launch=0, decode=math.inf)
        return predicted_seconds(problem, replace(target, rates=free))

    size = cost(1, dict.fromkeys(rates.operations, math.inf))
    return {
        "bytes": round(size),
        "operations": round(cost(math.inf, dict.fromkeys(rates.operations, 1))),
        "memory_us": round(1e6 * size / rates.bandwidth, 4),
        "compute_us": round(1e6 * cost(math.inf, rates.operations), 4),
        "predicted_us": round(1e6 * predicted_seconds(problem, target), 4),
    }


def bucket_facts(plain: Graph, graph: Graph, tokens: int, target: Target) -> dict[str, Any]:
    kernels: dict[tuple[Problem, str], list[int]] = {}
    for index, node in enumerate(graph.nodes):
        kernels.setdefault((problem_of(graph, node, tokens), str(expect(node.op, Kernel).schedule)), []).append(index)
    memory = expect(graph.memory, MemoryPlan)
    return {
        "tokens": tokens,
        "layers": _fusion(plain, graph),
        "buffers": [[name, memory.arena[name], *life] for name, *life in memory.buffers],  # bytes, first and last node
        "kernels": [
            {"problem": str(problem), "schedule": schedule, "nodes": nodes} | _work(problem, target)
            for (problem, schedule), nodes in kernels.items()
        ],
    }


def target_facts(target: Target, buckets: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "bandwidth": target.rates.bandwidth,
        "operations": target.rates.operations,
        "buckets": buckets,
    }
