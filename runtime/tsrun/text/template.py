"""Chat templates, in the Jinja dialect that transformers defines."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tsrun.errors import RequestError
from tsrun.schema import Chat

Message = Mapping[str, Any]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _plain(message: Message, index: int, defuse: Callable[[str], str]) -> dict[str, Any]:
    """The message with its content as one string. Only the assistant's own text may hold control markers."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f'message {index} has no role. Give messages as {{"role": "user", "content": "..."}}.')
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"the content of message {index} is not text. Give a string or a list of text parts.")
    return {**message, "content": content if message["role"] == "assistant" else defuse(content)}


class ChatTemplate:
    def __init__(self, chat: Chat) -> None:
        if chat["template"] is None:
            raise RequestError(
                "this model has no chat template. Give a plain prompt: `tsrun generate --raw`, or a string in Python."
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": time.strftime, "tools": None, "documents": None}
        try:
            self._template = environment.from_string(chat["template"], names | chat["variables"])
        except TemplateError as error:
            raise RequestError(f"the model's chat template is invalid: {error}. Mend it and build again.") from None

    def render(self, messages: Sequence[Message], defuse: Callable[[str], str]) -> str:
        plain = [_plain(message, index, defuse) for index, message in enumerate(messages)]
        try:
            return self._template.render(messages=plain, add_generation_prompt=True)
        except (TemplateError, TypeError) as error:
            raise RequestError(f"the model's chat template refused these messages: {error}") from None
