"""Makes a model fit for an execution provider: dense operations on fp16 matrices, or a refusal that names the cause."""

from dataclasses import replace

from tscompile.errors import BuildError
from tscompile.ir import ops
from tscompile.ir.constants import Converted
from tscompile.ir.graph import Graph
from tscompile.ir.types import DType, Weight
from tscompile.targets import Target

DENSE = (ops.Gather, ops.Linear, ops.Norm, ops.Elementwise, ops.Unzip, ops.Rope, ops.RepeatHeads, ops.Attention)
FEATURES = {
    "route": "a mixture of experts",
    "decoupled_attention": "latent attention",
    "gated_delta": "a gated delta net",
    "hyper_connection": "hyper-connections",
}


def refusal(target: Target, what: str, remedy: str = "Build this model for a CPU or GPU target.") -> BuildError:
    return BuildError(f"target {target.name} is built as standard ONNX in fp16, without {what}. {remedy}")


def halve_weights(graph: Graph, target: Target) -> Graph:
    """Matrices become f16, and so does the KV cache, which follows them. Vectors become f32."""
    if others := [node.op.name for node in graph.nodes if not isinstance(node.op, DENSE)]:
        raise refusal(
            target, next((FEATURES[name] for name in others if name in FEATURES), f"the operation {others[0]}")
        )
    types, constants = dict(graph.types), dict(graph.constants)
    for name, source in graph.constants.items():
        kind = graph.type(name, Weight)
        if kind.quantization:
            remedy = "Use the unquantized checkpoint, or a CPU or GPU target."
            raise refusal(target, f"quantized weights, and {source} is {kind.quantization}", remedy)
        dtype: DType = "f16" if len(kind.shape) == 2 else "f32"
        types[name], constants[name] = replace(kind, dtype=dtype), Converted(source, dtype)
    return replace(graph, types=types, constants=constants, notes=())
