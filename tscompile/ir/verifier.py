"""Checks a graph. It runs after every pass."""

from collections.abc import Iterable
from dataclasses import replace

from tscompile.ir.graph import INPUTS, Graph, Kernel, Node
from tscompile.ir.ops import InvalidGraph, require
from tscompile.ir.types import Tensor


def _check(graph: Graph, nodes: Iterable[Node], visible: set[str], defined: set[str]) -> None:
    for node in nodes:
        try:
            require(visible.issuperset(node.inputs), "an input is not defined before it is read")
            if isinstance(node.op, Kernel):
                inside = set(node.inputs)
                _check(graph, node.op.body, inside, defined)
                require(inside.issuperset(node.outputs), "an output is not computed")
            else:
                require(defined.isdisjoint(node.outputs), "a value is defined twice")
                declared = [graph.types[name] for name in node.outputs]
                widened = tuple(replace(kind, dtype="f32") if isinstance(kind, Tensor) else kind for kind in declared)
                inferred = node.op.infer(tuple(graph.types[name] for name in node.inputs))
                require(widened == inferred, f"the results should be {', '.join(map(str, inferred))}")
                defined.update(node.outputs)
        except InvalidGraph as error:
            raise InvalidGraph(f"{', '.join(node.outputs)} = {node.op.name}: {error}") from None
        visible.update(node.outputs)


def verify(graph: Graph) -> None:
    visible = {*INPUTS, *graph.constants}
    _check(graph, graph.nodes, visible, set(visible))
    require(graph.result in visible, "the result is not computed")
