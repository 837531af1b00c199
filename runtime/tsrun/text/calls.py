"""Reads the calls in one finished block of a model's reply."""

import json
import os
import re
from typing import Any, NoReturn

from tsrun.text.formats import CallFormat, Parameters
from tsrun.text.tools import NAME, Tool, ToolCall

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)


DECODER = json.JSONDecoder(strict=False, parse_constant=_not_json)


def _loose(literal: str) -> str:
    """A pattern for markup, with any spacing around it."""
    return rf"\s*{re.escape(literal.strip())}"


class _Cursor:
    def __init__(self, text: str) -> None:
        self.text, self.place = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL).match(self.text, self.place):
            self.place = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise ValueError(pattern)

    def json(self) -> Any:
        self.take(r"\s*")
        value, self.place = DECODER.raw_decode(self.text, self.place)
        return value


def _typed(text: str, kinds: list[Any]) -> Any:
    """A tag's value: `007` or `42` is a string if the schema allows one."""
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    if "string" in kinds and not (word == "null" and "null" in kinds):
        return text
    try:
        return DECODER.decode(word)
    except ValueError:
        return text


def _tagged(cursor: _Cursor, tags: Parameters, tool: Tool | None) -> dict[str, Any]:
    arguments = {}
    betweens = "|".join(re.escape(text.rstrip()) for text in (tags.between, tags.between_json) if text)
    edge = r"\n?" * tags.after.startswith("\n")  # a format that sets values on their own lines
    value = rf"{edge}(.*?){edge}{re.escape(tags.after.strip())}"
    while found := cursor.take(rf"{_loose(tags.before)}([^\n]*?)({betweens}){value}"):
        name, between, text = found.groups()
        if tags.between_json:
            kinds: list[Any] = ["string"] * (between == tags.between)
        else:
            kinds = [option.get("type") for option in tool.alternatives(name)] if tool else []
        arguments[name] = _typed(text, kinds)
    return arguments


def _call(cursor: _Cursor, form: CallFormat, tools: dict[str, Tool]) -> ToolCall:
    if form.is_json:
        match cursor.json():
            case {"name": str(name), **rest} if form.opener or name in tools:
                arguments = rest.get("arguments", rest.get("parameters")) or {}
            case _:
                raise ValueError("not a call")
    else:
        number = r":\d+" * form.numbered
        name = cursor.expect(rf"{_loose(form.before)}({NAME}){number}{_loose(form.between)}")[1]
        arguments = _tagged(cursor, form.parameters, tools.get(name)) if form.parameters else cursor.json()
        cursor.expect(_loose(form.after))
    if isinstance(arguments, str):
        arguments = DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("not an object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(f"call_{os.urandom(12).hex()}", name, text.encode(errors="backslashreplace").decode())


def read_calls(body: str, form: CallFormat, tools: dict[str, Tool]) -> list[ToolCall]:
    """The calls between an opener and a closer; none unless all of the text is well-formed calls."""
    cursor, calls = _Cursor(body), []
    try:
        while not cursor.take(r"[\s;]*\Z"):
            cursor.take(r"[\s;]*")
            calls.append(_call(cursor, form, tools))
    except (ValueError, RecursionError):
        return []
    return calls
