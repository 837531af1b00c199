"""The least time in which this machine could run a step: each kernel's bytes or arithmetic, whichever takes longer."""

import json
import math
from dataclasses import replace

from engines import THREADS
from measure import read_bandwidth

from tscompile import passes
from tscompile.ir import storage
from tscompile.ir.types import ITEM_BYTES
from tscompile.passes.cost import predicted_seconds
from tscompile.passes.operations import operation_seconds
from tscompile.passes.problems import Attend, AttendLatent, AttendStep, Matmul, Operation, Recur, problem_of
from tscompile.targets import TARGETS, Gpu
from tscompile.targets.description import Rates
from tsrun.artifact import Artifact


def peaks(target, gigahertz):
    """Operations a second: a GPU's best large product, or cores that start two vector multiplications a cycle."""
    if isinstance(target, Gpu):
        return target.rates.operations
    f32 = THREADS * gigahertz * 1e9 * 2 * 2 * target.lanes
    return {"f32": f32, "bf16": f32 * (1 + target.bf16_dot), "int8": (4 if target.int8_dot else 2) * f32}


class Floor:
    def __init__(self, path, gigahertz):
        with Artifact(path) as artifact:
            entry = artifact.manifest["targets"][0]
            graph, plan = storage.from_data(json.loads(artifact.read(entry["graph"]))), artifact.plan(entry)
        target = TARGETS[entry["name"]]
        self.graphs = {size: passes.run(graph, passes.bucket_passes(target, size, None)) for size in target.buckets}
        size = min(2**28, sum(weight["bytes"] for weight in plan["weights"].values()))
        self._read = (lambda: target.rates.bandwidth) if isinstance(target, Gpu) else read_bandwidth(size, passes=4)
        self.target = replace(target, rates=Rates(self._read(), peaks(target, gigahertz), 0, math.inf, 1))

    def refresh(self):
        """A CPU's bandwidth drifts, so each timing gets its own measurement."""
        self.target = replace(self.target, rates=replace(self.target.rates, bandwidth=self._read()))

    def _attention(self, stored, products, operand):
        rates = self.target.rates
        return max(stored / rates.bandwidth, 2 * products / rates.operations["f32" if operand == "f32" else "bf16"])

    def _kernel(self, graph, node, sequences, tokens, keys):
        match problem := problem_of(graph, node, tokens):
            case Matmul():
                rows = sequences * (1 if problem.outputs else tokens)
                exact = "float" if problem.arithmetic == "expand" else problem.arithmetic
                return predicted_seconds(replace(problem, rows=rows, arithmetic=exact), self.target)
            case Attend(rows, heads, group, depth, dtype, operand):
                values = 2 * min(keys, node.op.anchor.op.window or keys) * heads * depth
                return sequences * self._attention(values * ITEM_BYTES[dtype], values * group * rows, operand)
            case AttendLatent(rows, heads, latent, rotary, dtype, operand):
                stored = keys * (latent + rotary) * ITEM_BYTES[dtype]
                return sequences * self._attention(stored, rows * heads * keys * (2 * latent + rotary), operand)
            case Operation():
                return sequences * operation_seconds(problem, self.target, int(keys))
            case Recur() | AttendStep():
                return sequences * predicted_seconds(problem, self.target)
        return 0

    def step(self, sequences, tokens, cached):
        graph = next(graph for size, graph in self.graphs.items() if size >= sequences * tokens)
        return sum(self._kernel(graph, node, sequences, tokens, cached + (tokens + 1) / 2) for node in graph.nodes)

    def prefill(self, length):
        most = self.target.buckets[-1]
        return sum(self.step(1, min(most, length - start), start) for start in range(0, length, most))
