"""The tools that a request offers, in OpenAI's form, and the calls that a model makes."""

import json
import re
from typing import Any, NamedTuple

from tsrun.errors import RequestError

MOST_SCHEMA_BYTES = 256 << 10
NAME = r"[\w.\-]{1,128}"

Schema = dict[str, Any]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object


class Tool(NamedTuple):
    parameters: Schema
    strict: bool

    @property
    def properties(self) -> Schema:
        properties: Schema = self.parameters.get("properties", {})
        return properties

    def resolve(self, schema: Any) -> Schema:
        """Follows a reference into the tool's own definitions."""
        if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
            schema = self.parameters
            for part in reference.split("/")[1:]:
                schema = schema.get(part) if isinstance(schema, dict) else None
        return schema if isinstance(schema, dict) else {}

    def alternatives(self, name: str) -> list[Schema]:
        """The schemas of a parameter, one for each type that it may have."""
        schema = self.resolve(self.properties.get(name))
        options = schema.get("anyOf") or schema.get("oneOf")
        found = []
        for option in map(self.resolve, options if isinstance(options, list) else [schema]):
            values = option.get("enum", [option.get("const")])
            textual = isinstance(values, list) and all(isinstance(value, str) for value in values)
            kinds = option.get("type", "string" if textual else None)
            for kind in kinds if isinstance(kinds, list) else [kinds]:
                found.append(option | {"type": kind} if kind else option)
        return found


class Toolset(NamedTuple):
    tools: dict[str, Tool]  # those that may be called: none for a choice of "none", and one for a named choice
    required: bool
    parallel: bool


def check_size(what: str, value: Any) -> None:
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{what} cannot be written as JSON. Give plain dictionaries, lists and text.") from None
    if size > MOST_SCHEMA_BYTES:
        raise RequestError(f"{what} takes {size} bytes, and the limit is {MOST_SCHEMA_BYTES}. Make it smaller.")


def _tool(index: int, entry: Any) -> tuple[str, Tool]:
    match entry:
        case {"type": "function", "function": {"name": str(name), **rest}} if re.fullmatch(NAME, name):
            schema = rest.get("parameters") or {"properties": {}}
        case _:
            raise RequestError(
                f'tool {index} is not a function with a valid name. Give {{"type": "function", "function": '
                '{"name": ..., "parameters": ...}}, with letters, digits, "_", "-" or "." in the name.'
            )
    shapes = {"properties": dict, "required": list}
    if not (
        isinstance(schema, dict) and all(isinstance(schema.get(key, kind()), kind) for key, kind in shapes.items())
    ):
        raise RequestError(f"the parameters of tool {index} are not valid. Give the JSON schema of an object.")
    return name, Tool(schema | {"type": "object"}, bool(rest.get("strict")))


def toolset(tools: Any, choice: Any, parallel: bool) -> Toolset:
    if not isinstance(tools, list | tuple):
        raise RequestError("tools is not a list. Give a list of functions.")
    check_size("the list of tools", tools)
    named = dict(_tool(index, entry) for index, entry in enumerate(tools))
    if len(named) < len(tools):
        raise RequestError("two tools have the same name. Rename one.")
    match choice:
        case "auto" | "none":
            return Toolset(named if choice == "auto" else {}, False, parallel)
        case "required" if named:
            return Toolset(named, True, parallel)
        case {"function": {"name": str(name)}} if name in named:
            return Toolset({name: named[name]}, True, False)
    raise RequestError(
        'tool_choice is not valid for these tools. Give "auto" or "none"; or, with tools, "required" or '
        '{"type": "function", "function": {"name": ...}} naming one of them.'
    )
