"""Puts chat messages in OpenAI's form into the one that templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tsrun.errors import RequestError
from tsrun.text.formats import CallFormat

Message = dict[str, Any]
Defuse = Callable[[str], str]


def defused(value: Any, defuse: Defuse) -> Any:
    """A copy in which no string holds a control marker."""
    if isinstance(value, str):
        return defuse(value)
    if isinstance(value, Mapping):
        return {defused(key, defuse): defused(item, defuse) for key, item in value.items()}
    return [defused(item, defuse) for item in value] if isinstance(value, list | tuple) else value


def _call(call: Any, index: int) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, Mapping):
            return {"type": "function", **call, "function": {"name": name, "arguments": arguments}}
    except (TypeError, KeyError, ValueError):
        pass
    raise RequestError(
        f"a tool call in message {index} is not valid. Give a function with a name, and a JSON object as its arguments."
    )


def plain(message: Any, index: int, defuse: Defuse) -> Message:
    """The message with its content as one string. Only the assistant's own text may hold control markers."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f'message {index} has no role. Give messages as {{"role": "user", "content": "..."}}.')
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or message.get("images"):
        raise RequestError(
            f"the content of message {index} is not text, and images, audio and files are not supported. "
            "Give a string or a list of text parts."
        )
    fields = {key: value for key, value in message.items() if value is not None and key != "content"}
    if fields["role"] == "developer":
        fields["role"] = "system"
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [_call(call, index) for call in (calls if isinstance(calls, list | tuple) else [None])]
    return {**defused(fields, defuse), "content": content if fields["role"] == "assistant" else defuse(content)}


def describe_tools(messages: list[Message], tools: Sequence[Any], form: CallFormat) -> list[Message]:
    """Lists the tools in the system message, for a template that does not."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write("tool_name", '{"parameter": "value"}')
    text = (
        f"## Tools\nYou have access to the following tools:\n{listed}\n\nCall a tool in this exact format:\n{example}"
    )
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def inline_calls(message: Message, form: CallFormat) -> Message:
    """Writes calls and their results as content, for a template that knows nothing of tools."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [form.write(call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in functions]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
