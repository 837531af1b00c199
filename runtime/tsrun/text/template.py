"""Chat templates, in the Jinja dialect that transformers defines."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from tsrun.errors import RequestError
from tsrun.schema import Chat
from tsrun.text.formats import END_THINK, FORMATS, HERMES, THINK, CallFormat, Thinking, format_of
from tsrun.text.messages import Defuse, defused, describe_tools, inline_calls, plain

ADD_TEMPLATE = "For chat, put a chat_template.jinja in the checkpoint's folder and build again."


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


class ChatTemplate:
    def __init__(self, chat: Chat) -> None:
        if chat["template"] is None:
            raise RequestError(
                "this model has no chat template. Give a plain prompt: `tsrun generate --raw`, `/v1/completions`, or a "
                f"string in Python. {ADD_TEMPLATE}"
            )
        environment = SandboxedEnvironment(  # not the immutable one: Kimi's template appends to a list
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": time.strftime, "documents": None}
        try:
            self._template = environment.from_string(chat["template"], names | chat["variables"])
        except TemplateError as error:
            raise RequestError(f"the model's chat template is invalid: {error}. Mend it and build again.") from None

        self._source = chat["template"]
        self._lists_tools = bool(re.search(r"{[{%][^}]*\btools\b", self._source))
        self._knows_tools = self._lists_tools or "tool_calls" in self._source

    @cached_property
    def call_format(self) -> CallFormat:
        if form := format_of(self._source) if self._knows_tools else HERMES:
            return form
        raise RequestError(
            f"this model's template writes tool calls in a format other than those of {', '.join(FORMATS)}. "
            "Leave out the tools."
        )

    def thinking(self, prompt: str) -> Thinking:
        ending = prompt[-64:].rstrip()
        if END_THINK not in self._source or ending.endswith(END_THINK):
            return "closed"
        return "open" if ending.endswith(THINK) else "possible"

    def render(self, messages: Sequence[Any], defuse: Defuse, tools: Any = None, options: Any = None) -> str:
        """`options` are the template's own variables, such as `enable_thinking`."""
        if not isinstance(options, Mapping | None):
            raise RequestError("the template's options are not a mapping. Give names and values.")
        try:
            chat = [plain(message, index, defuse) for index, message in enumerate(messages)]
            tools = defused(tools or None, defuse)
            if not self._knows_tools:
                chat = [inline_calls(message, HERMES) for message in chat]
            if tools and not self._lists_tools:
                chat = describe_tools(chat, tools, self.call_format)
            fixed = {"messages": chat, "tools": tools, "add_generation_prompt": True}
            return self._template.render({**defused(options or {}, defuse), **fixed})
        except RequestError:
            raise
        except (TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            raise RequestError(f"the model's chat template refused these messages: {error}") from None
