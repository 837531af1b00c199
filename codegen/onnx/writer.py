"""Writes an ONNX graph node by node."""

from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from tscompile.codegen import cache

OPSET, IR_VERSION = 14, 7  # older releases of the CANN provider take no operator set past 15
ELEMENTS = {"f16": TensorProto.FLOAT16, "f32": TensorProto.FLOAT, "i32": TensorProto.INT32, "i64": TensorProto.INT64}

Shape = list[int | str]  # a name is a size that tsrun fixes before the graph is compiled
Operand = str | float | list[int] | np.ndarray


class Writer:
    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._inputs: dict[str, ValueInfoProto] = {}
        self._outputs: list[ValueInfoProto] = []
        self._constants: dict[str, TensorProto] = {}

    def input(self, name: str, dtype: str, shape: Shape) -> str:
        self._inputs[name] = helper.make_tensor_value_info(name, ELEMENTS[dtype], shape)
        return name

    def output(self, name: str, dtype: str, shape: Shape) -> None:
        self._outputs.append(helper.make_tensor_value_info(name, ELEMENTS[dtype], shape))

    def _name(self, operand: Operand) -> str:
        """A number is an f32 constant, and a list one of i64."""
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        name = f"constant_{cache.digest(array.dtype, array.shape, array.tobytes())[:12]}"
        self._constants[name] = numpy_helper.from_array(array, name)
        return name

    def __call__(self, operator: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        label = f"{operator}_{len(self._nodes)}"
        inputs = [self._name(operand) for operand in operands]
        self._nodes.append(helper.make_node(operator, inputs, [name or label], label, **attributes))
        return name or label

    def cast(self, x: str, dtype: str, name: str = "") -> str:
        return self("Cast", x, to=ELEMENTS[dtype], name=name)

    def columns(self, x: str, start: int, stop: int, step: int = 1) -> str:
        return self("Slice", x, [start], [stop], [1], [step])

    def finish(self) -> bytes:
        """The graph is named for its content, as a provider may file what it compiles under that name."""
        graph = helper.make_graph(self._nodes, "", [*self._inputs.values()], self._outputs, [*self._constants.values()])
        graph.name = f"tscompile_{cache.digest(graph.SerializeToString())[:16]}"
        model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
        return bytes(model.SerializeToString())
