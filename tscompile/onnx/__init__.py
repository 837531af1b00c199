"""Raises an ONNX decoder to the IR, by following what its nodes compute. Tensors' names play no part."""

from pathlib import Path

import numpy as np
import onnx_ir

from tscompile.checkpoint.config import Config
from tscompile.checkpoint.files import brief
from tscompile.checkpoint.source import Location
from tscompile.errors import CheckpointError
from tscompile.families import Architecture
from tscompile.families.blocks import Network
from tscompile.ir.ops import InvalidGraph
from tscompile.ir.verifier import verify
from tscompile.onnx.emitter import Emitter
from tscompile.onnx.files import load, read_initializers
from tscompile.onnx.folding import fold
from tscompile.onnx.rules import RULES
from tscompile.onnx.values import Call, Known, Past, Unraisable, Value, View, check


def _input(out: Emitter, value: onnx_ir.Value) -> Value:
    name = value.name or ""
    if name == "input_ids":
        return View("tokens", np.zeros((1, 1), int), 1)
    if name == "position_ids":
        return Known(tuple(probe.positions[None] for probe in out.probes))
    if name == "attention_mask":
        return Known(tuple(np.ones((1, probe.seen), np.int64) for probe in out.probes))
    if name.startswith("past_key_values.") and value.shape and len(value.shape) == 4:
        heads, size = (side if isinstance(side, int) else 0 for side in (value.shape[1], value.shape[3]))
        return Past(name, heads, size)
    raise Unraisable(f"its input {name} is not one of input_ids, position_ids, attention_mask and past_key_values")


def _needed(graph: onnx_ir.Graph, result: onnx_ir.Value) -> list[onnx_ir.Node]:
    wanted, nodes = {result}, []
    for node in reversed(graph):
        if wanted.intersection(node.outputs):
            nodes.append(node)
            wanted.update(value for value in node.inputs if value is not None)
    return nodes[::-1]


def _raise_node(out: Emitter, call: Call, opsets: dict[str, int]) -> list[Value]:
    node = call.node
    if node.domain == "" and all(isinstance(value, Known | None) for value in call.inputs):
        return fold(call, opsets, out.probes)
    rule = RULES.get(f"{node.domain}.{node.op_type}".lstrip("."))
    if rule is None:
        raise Unraisable("tscompile has no operation for it")
    results = rule(out, call)
    call.check_attributes_used()
    return results if isinstance(results, list) else [results]


def _raise_graph(out: Emitter, model: onnx_ir.Model, values: dict[onnx_ir.Value, Value]) -> str:
    graph = model.graph
    values |= {value: _input(out, value) for value in graph.inputs if value not in values}
    logits = next((value for value in graph.outputs if value.name == "logits"), None)
    if logits is None:
        raise Unraisable("it has no output named logits")
    for node in _needed(graph, logits):
        try:
            call = Call(node, [values[value] if value is not None and value.name else None for value in node.inputs])
            results = _raise_node(out, call, model.opset_imports)
            check(not any(value.uses() for value in node.outputs[len(results) :]), "one of its extra outputs is used")
            values.update(zip(node.outputs, results, strict=False))
        except Unraisable as error:
            raise Unraisable(error.cause, error.node or node) from None
        except (InvalidGraph, ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise Unraisable(f"its operands do not fit ({brief(error)})", node) from None
    return out.logits(values[logits])


def _refusal(path: Path, error: Unraisable) -> CheckpointError:
    what = f"node {error.node.name!r} ({error.node.op_type}) of {path}" if error.node is not None else path
    return CheckpointError(
        f"cannot compile {what}: {error.cause}. Export the model with onnxruntime-genai's builder or optimum, with no "
        "later optimization, or build from its original weights."
    )


def read_onnx(location: Location, config: Config, max_context: int | None) -> Architecture:
    """The configuration gives only the model's label and its context limit."""
    assert location.onnx
    model, network = load(location.onnx), Network(config, None, max_context)
    limit = "n_positions" if config.get("n_positions") else "max_position_embeddings"
    network.limit_context(config.integer(limit, least=2))
    constants = read_initializers(model, location)
    try:
        out = Emitter(network)
        values: dict[onnx_ir.Value, Value] = {
            value: Known((array,) * len(out.probes), value.name or "") for value, array in constants.items()
        }
        graph = network.finish(_raise_graph(out, model, values))
    except Unraisable as error:
        raise _refusal(location.onnx, error) from None
    verify(graph)
    return Architecture(f"{config.get('model_type', 'decoder')} (ONNX)", graph, network.max_context, network.derived)
