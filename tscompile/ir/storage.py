"""A graph as JSON. It names the IR's classes and fields, so renaming one needs a migration here."""

import dataclasses
import importlib
from typing import Any

from tscompile.ir.constants import Constant, Stored
from tscompile.ir.graph import Graph

CLASS = "$"
PACKAGE = "tscompile.ir."


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {CLASS: f"{type(value).__module__.removeprefix(PACKAGE)}.{type(value).__name__}"} | fields
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_decode, value)) if isinstance(value, list) else value
    fields = {key: _decode(item) for key, item in value.items() if key != CLASS}
    if CLASS not in value:
        return fields
    module, _, name = value[CLASS].rpartition(".")
    kind = getattr(importlib.import_module(PACKAGE + module), name)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise TypeError(f"{name} is not part of a graph")
    return kind(**fields)


def to_data(graph: Graph) -> Any:
    """Each constant becomes the stored tensor of its own name, which is its region in a plan."""
    constants: dict[str, Constant] = {name: Stored(name) for name in graph.constants}
    return _encode(dataclasses.replace(graph, constants=constants, notes=(), placements={}))


def from_data(data: Any) -> Graph:
    graph: Graph = _decode(data)
    return graph
