"""Computes the nodes that do not depend on the tokens, with ONNX's own reference implementation."""

import numpy as np
import onnx_ir
from onnx.reference import ReferenceEvaluator

from tscompile.checkpoint.files import brief
from tscompile.onnx.values import Array, Call, Known, Probe, Unraisable, Value, check


def is_positions(value: Known, probes: list[Probe]) -> bool:
    return all(np.array_equal(a.ravel(), probe.positions) for a, probe in zip(value.arrays, probes, strict=True))


def fold(call: Call, opsets: dict[str, int], probes: list[Probe]) -> list[Value]:
    node = call.node
    for attribute in node.attributes.values():
        check(attribute.type != onnx_ir.AttributeType.GRAPH, "tscompile does not implement control flow")
        check(not isinstance(attribute.value, onnx_ir.ExternalTensor), "only initializers may have external data")
    check(not node.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")), "its result is random")
    pairs = zip(node.inputs, call.inputs, strict=True)
    operands = {name.name: value for name, value in pairs if name is not None and isinstance(value, Known)}
    first = next(iter(operands.values()), Known(()))
    if node.op_type == "Identity":
        return [first]
    if node.op_type == "Cast" and first.arrays[0].dtype == onnx_ir.DataType(call.attribute("to")).numpy():
        return [first]
    if node.op_type == "Constant" and "value" in node.attributes:
        return [Known((call.attribute("value").numpy(),) * len(probes))]
    runs = 1 if all(value.is_constant for value in operands.values()) else len(probes)
    try:
        proto = onnx_ir.serde.serialize_node(node)
        evaluator = ReferenceEvaluator(proto, opsets=opsets)
        results: list[list[Array]] = []
        for run in range(runs):
            outputs = evaluator.run(None, {str(name): value.arrays[run] for name, value in operands.items()})
            results.append([np.asarray(output) for output in outputs])
    except Exception as error:  # each operator has its own
        raise Unraisable(f"it cannot be evaluated ({brief(error)})") from None
    is_lookup = node.op_type == "Gather" and not call.attribute("axis") and is_positions(call.operand(1, Known), probes)
    by_output = zip(*results * (len(probes) // runs), strict=True)
    return [Known(arrays, first.name, first if is_lookup else None) for arrays in by_output]
