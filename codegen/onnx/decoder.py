"""A step as ONNX. Matmuls with weights, and the KV cache, are f16; all else is f32.

The step's tokens attend to one list of pages, those of all its sequences, and a mask gives each token its own.
"""

import math
from functools import cache, reduce

import numpy as np

from tscompile.codegen.onnx.writer import Shape, Writer
from tscompile.ir import ops
from tscompile.ir.constants import F16_MAX, INPUT_LENGTH
from tscompile.ir.graph import INPUTS, Graph, Node
from tscompile.ir.types import Cache, Tensor, Weight
from tscompile.passes.half import refusal
from tscompile.targets import Target
from tsrun.devices.onnx import CAPACITY, CONTEXT, UPDATED

HIDDEN = -1e30  # finite, so that a padding row, which sees nothing, gives no NaN


def _update(write: Writer, name: str, kind: Cache, places: str, rows: str) -> str:
    """tsrun binds a cache and its update to the same memory."""
    shape: Shape = [CAPACITY, kind.page, kind.heads * kind.head_dim]
    write.output(name + UPDATED, "f16", shape)
    return write("ScatterND", write.input(name, "f16", shape), places, rows, name=name + UPDATED)


def scratch_per_page(graph: Graph, tokens: int) -> int:
    """An estimate of the bytes that each page of a step's context adds: a few copies of the scores and of the page."""
    layers = (node.inputs[:2] for node in graph.leaves() if isinstance(node.op, ops.PagedAttention))
    kinds = ((graph.type(q, Tensor), graph.type(keys, Cache)) for q, keys in layers)
    return max(16 * tokens * q.width // keys.head_dim * keys.page + 8 * keys.page_bytes for q, keys in kinds)


def copy_model(graph: Graph) -> bytes:
    """Copies one page of every cache."""
    write = Writer()
    source, destination = write.input("source", "i32", [1]), write.input("destination", "i64", [1, 1])
    for name, kind in graph.types.items():
        if isinstance(kind, Cache):
            _update(write, name, kind, destination, write("Gather", name, source))
    return write.finish()


class _Step:
    def __init__(self, graph: Graph, tokens: int, target: Target) -> None:
        self.graph, self.tokens, self.target, self.write = graph, tokens, target, Writer()
        self.values: dict[str, str] = {}
        self.fits: list[str] = []  # for each cache, whether each row is within f16's range
        self.mask, self.turns = cache(self._mask), cache(self._turns)

    def value(self, name: str) -> str:
        kind = self.graph.types[name]
        if isinstance(kind, Weight):
            return self.write.input(name, kind.dtype, [*kind.shape])
        if name == "slots":
            return self.write.input(name, "i64", [self.tokens, 2])  # a page, and a place in it
        if name in INPUTS:
            return self.write.input(name, "i32", [self.graph.row_limit(INPUTS[name].rows, self.tokens)])
        return self.values[name]

    def _grouped(self, node: Node, x: str, *sizes: int) -> str:
        rows = self.graph.row_limit(self.graph.type(node.outputs[0], Tensor).rows, self.tokens)
        return self.write("Reshape", x, [rows, -1, *sizes])

    def _squares(self, x: str) -> str:
        return self.write("ReduceSum", self.write("Mul", x, x), [-1])

    def _linear(self, sections: tuple[int, ...], x: str, weight: str, *bias: str) -> list[str]:
        """Each row is scaled to a fixed length for the product, which then cannot overflow."""
        write = self.write
        scale = write("Mul", write("Sqrt", write("Add", self._squares(x), 1e-30)), 1 / INPUT_LENGTH)
        product = write("Gemm", write.cast(write("Div", x, scale), "f16"), weight, transB=1)
        y = write("Mul", write.cast(product, "f32"), scale)
        y = write("Add", y, *bias) if bias else y
        edges = np.cumsum([0, *sections]).tolist()
        return [write.columns(y, *edges[i : i + 2]) for i in range(len(sections))] if sections[1:] else [y]

    def _norm(self, node: Node, op: ops.Norm, x: str, gain: str, *bias: str) -> str:
        write, x = self.write, self._grouped(node, x, op.span)
        x = write("Sub", x, write("ReduceMean", x, axes=[2])) if op.centred else x
        deviation = write("Sqrt", write("Add", write("Mul", self._squares(x), 1 / op.span), float(op.epsilon)))
        y = write("Mul", write("Div", x, deviation), gain)
        return self._grouped(node, write("Add", y, *bias) if bias else y)

    def _activation(self, kind: ops.ActivationKind, x: str) -> str:
        write = self.write
        match kind:
            case "relu" | "sigmoid":
                return write(kind.title(), x)
            case "silu":
                gate = write("Sigmoid", x)
            case "gelu":
                gate = write("Mul", write("Add", write("Erf", write("Mul", x, 0.5**0.5)), 1.0), 0.5)
            case "gelu_tanh":
                cubic = write("Mul", x, write("Add", write("Mul", write("Mul", x, x), 0.044715), 1.0))
                gate = write("Sigmoid", write("Mul", cubic, math.sqrt(8 / math.pi)))
        return write("Mul", x, gate)

    def _turns(self, table: str, width: int) -> list[str]:
        """For each column: its pair's cosine, and the sine by which it takes the pair's other column."""
        write, even = self.write, np.arange(width, dtype=np.int32) & ~1
        table = write("Reshape", table, [self.tokens, 1, width])
        cosines, sines = (write("Gather", table, even + side, axis=2) for side in (0, 1))
        return [cosines, write("Mul", sines, np.resize(np.array([-1, 1], np.float32), width))]

    def _rotate(self, node: Node, x: str, table: str) -> str:
        write, width = self.write, self.graph.type(node.inputs[1], Tensor).width
        x, (cosines, sines) = self._grouped(node, x, width), self.turns(table, width)
        others = write("Gather", x, np.arange(width, dtype=np.int32) ^ 1, axis=2)
        return self._grouped(node, write("Add", write("Mul", x, cosines), write("Mul", others, sines)))

    def _cache_write(self, name: str, kind: Cache, x: str, slots: str) -> str:
        """A row that does not fit is reported and left out, so that the cache stays finite for other sequences."""
        write = self.write
        self.fits.append(fits := write("Less", self._squares(x), F16_MAX**2))
        return _update(write, name, kind, slots, write.cast(write("Where", fits, x, 0.0), "f16"))

    def _mask(self, page: int, window: int | None) -> str:
        """`leads` is each token's position counted from the start of each page, or negative for another's page."""
        write = self.write
        leads = write("Unsqueeze", write.input("leads", "i32", [self.tokens, CONTEXT]), [2])
        ages = write("Reshape", write("Sub", leads, np.arange(page, dtype=np.int32)), [self.tokens, -1])
        visible = write("Greater", ages, np.array(-1, np.int32))
        visible = write("And", visible, write("Less", ages, np.array(window, np.int32))) if window else visible
        return write("Mul", write.cast(write("Not", visible), "f32"), HIDDEN)

    def _attend(self, node: Node, op: ops.PagedAttention, q: str, keys: str, values: str) -> str:
        write, kind, tokens = self.write, self.graph.type(node.inputs[1], Cache), self.tokens
        heads, size = kind.heads, kind.head_dim
        group = self.graph.type(node.inputs[0], Tensor).width // (heads * size)

        def arrange(x: str, before: list[int], order: list[int], after: list[int] | None = None) -> str:
            x = write("Transpose", write("Reshape", x, before), perm=order)
            return write("Reshape", x, after) if after else x

        keys, values = (write("Gather", cache, write.input("pages", "i32", [CONTEXT])) for cache in (keys, values))
        q = arrange(write("Mul", q, float(op.scale)), [tokens, heads, group, size], [1, 2, 0, 3], [heads, -1, size])
        scores = write("MatMul", q, write.cast(arrange(keys, [-1, heads, size], [1, 2, 0]), "f32"))
        scores = write("Add", write("Reshape", scores, [heads, group, tokens, -1]), self.mask(kind.page, op.window))
        shares = write("Reshape", write.cast(write("Softmax", scores, axis=-1), "f16"), [heads, group * tokens, -1])
        mixed = write.cast(write("MatMul", shares, arrange(values, [-1, heads, size], [1, 0, 2])), "f32")
        return arrange(mixed, [heads, group, tokens, size], [2, 0, 1, 3], [tokens, -1])

    def lower(self, node: Node) -> str | list[str]:
        write, (x, *rest) = self.write, map(self.value, node.inputs)
        match op := node.op:
            case ops.Gather():
                rows = write("Gather", x, *rest)
                return write.cast(rows, "f32") if node.inputs[0] in self.graph.constants else rows
            case ops.Linear(sections):
                return self._linear(sections, x, *rest)
            case ops.Norm():
                return self._norm(node, op, x, *rest)
            case ops.Add():
                return write("Add", x, *rest)
            case ops.Multiply():
                return write("Mul", x, *rest)
            case ops.Scale(factor):
                return write("Mul", x, float(factor))
            case ops.Activation(kind):
                return self._activation(kind, x)
            case ops.Unzip():
                return [write.columns(x, side, self.graph.type(node.inputs[0], Tensor).width, 2) for side in (0, 1)]
            case ops.RopeTable():
                angles = write("Mul", write("Unsqueeze", write.cast(x, "f32"), [1]), rest[0])
                even = np.arange(self.graph.type(node.outputs[0], Tensor).width) % 2 == 0
                return write("Mul", write("Where", even, write("Cos", angles), write("Sin", angles)), rest[1])
            case ops.Rotate():
                return self._rotate(node, x, *rest)
            case ops.CacheWrite(kind_of_cache):
                return self._cache_write(node.outputs[0], kind_of_cache, x, *rest)
            case ops.PagedAttention():
                return self._attend(node, op, x, *rest)
        raise refusal(self.target, f"the operation {op.name}")


def step_model(graph: Graph, tokens: int, target: Target) -> bytes:
    step = _Step(graph, tokens, target)
    for node in graph.leaves():
        results = step.lower(node)
        step.values.update(zip(node.outputs, [results] if isinstance(results, str) else results, strict=True))
    write, kind = step.write, graph.type(graph.result, Tensor)
    write("Identity", step.values[graph.result], name="logits")
    write.output("logits", "f32", [graph.row_limit(kind.rows, tokens), kind.width])
    write.output(write.cast(reduce(lambda a, b: write("And", a, b), step.fits), "i32", "fits"), "i32", [tokens, 1])
    return write.finish()
