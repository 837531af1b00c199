"""Chooses how activations are stored. Arithmetic other than a matmul's products is always f32."""

from dataclasses import replace

from tscompile.ir.compressed import Select
from tscompile.ir.graph import Graph, Node
from tscompile.ir.ops import Gather, LatentAttention, PagedAttention, Product, RopeTable, Route
from tscompile.ir.parallel import AllReduce, Lookup
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import Cache, Tensor, Weight
from tscompile.targets import Cpu, Target


def _rounds_to_bf16(graph: Graph, reader: Node) -> bool:
    """Whether the reader feeds the value to a bf16 dot product, so that storing more bits would gain nothing."""
    if isinstance(reader.op, Gather):
        return all(_rounds_to_bf16(graph, node) for node in graph.readers[reader.outputs[0]])
    if isinstance(reader.op, Product):
        weight = graph.type(reader.inputs[1], Weight)
        return weight.parts[""].dtype in ("bf16", "fp8")
    return isinstance(reader.op, PagedAttention) and graph.type(reader.inputs[1], Cache).arithmetic == "bf16"


def _exact(graph: Graph, target: Target) -> set[str]:
    """Values that bf16 would spoil: logits, RoPE tables, what chooses experts or entries, gates, and logarithms."""
    names = {graph.result}
    for node in graph.leaves():
        if isinstance(node.op, RopeTable | Route | Lookup):
            names.update(node.inputs, node.outputs)
        elif isinstance(node.op, LatentAttention):
            names.update(node.outputs[1:])
        elif isinstance(node.op, Select):
            names.update(node.inputs[1:2], node.outputs)
        elif isinstance(node.op, HyperConnection):
            names.update(node.outputs[2:])
    for node in graph.leaves():  # a sum over ranks has the dtype of its terms
        if isinstance(node.op, AllReduce) and (isinstance(target, Cpu) or node.outputs[0] in names):
            names.update(node.inputs, node.outputs)
    return names


def is_coarse(graph: Graph) -> bool:
    """Whether the model is in bf16 or quantized."""
    products = (node for node in graph.leaves() if isinstance(node.op, Product))
    routers = {node.inputs[0] for node in graph.leaves() if isinstance(node.op, Route)}  # often kept in f32
    matrices = {graph.type(node.inputs[1], Weight) for node in products if routers.isdisjoint(node.outputs)}
    return any(kind.quantization for kind in matrices) or all(kind.dtype == "bf16" for kind in matrices)


def assign_dtypes(graph: Graph, target: Target) -> Graph:
    """On a GPU, a bf16 or quantized model has bf16 activations. On a CPU, only a bf16 dot product's operands do.

    Activations are never f16, which real models overflow.
    """
    exact, coarse = _exact(graph, target), is_coarse(graph)
    stored = {name for node in graph.nodes for name in node.outputs}
    types = dict(graph.types)
    for name, kind in graph.types.items():
        if not isinstance(kind, Tensor) or name in exact or kind.dtype in ("fp8", "i8"):
            continue
        if isinstance(target, Cpu):
            narrow = target.bf16_dot and all(_rounds_to_bf16(graph, node) for node in graph.readers[name])
        else:
            narrow = coarse and name in stored
        if narrow:
            types[name] = replace(kind, dtype="bf16")
    return replace(graph, types=types, notes=())
