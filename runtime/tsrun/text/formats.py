"""How chat templates write tool calls. The parser, the grammar and the prompt all follow these descriptions."""

from typing import Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["open", "possible", "closed"]  # the state of the think block where a prompt ends


class Parameters(NamedTuple):
    """Arguments written as tags: `before` NAME `between` VALUE `after`. A value that is not a string is JSON."""

    before: str
    between: str
    after: str
    between_json: str | None = None  # where the format itself tells JSON from strings


class CallFormat(NamedTuple):
    """A block is `opener`, calls, `closer`. A call is `before` NAME `between` ARGUMENTS `after`."""

    signs: tuple[str, ...]  # a template that writes this format has all of these
    opener: str
    before: str
    between: str
    after: str
    closer: str
    parameters: Parameters | None = None  # None if the arguments are a JSON object
    shared_block: bool = True  # parallel calls go in one block
    numbered: bool = False  # ":N" follows the name

    @property
    def is_json(self) -> bool:
        """Whether the whole call is a JSON object."""
        return self.before.lstrip().startswith("{")

    @property
    def literals(self) -> list[str]:
        tags = [text for text in self.parameters or () if text]
        return [self.opener, self.before, self.between, self.after, self.closer, *tags]

    def write(self, name: str, arguments: str) -> str:
        return f"{self.opener}{self.before}{name}{self.between}{arguments}{self.after}{self.closer}"


def _dsml(block: str) -> CallFormat:
    tags = Parameters('<｜DSML｜parameter name="', '" string="true">', "</｜DSML｜parameter>\n", '" string="false">')
    call = ('\n<｜DSML｜invoke name="', '">\n', "</｜DSML｜invoke>")
    return CallFormat(("｜DSML｜", f"{block}>"), f"<｜DSML｜{block}>", *call, f"\n</｜DSML｜{block}>", tags)


HERMES = CallFormat(
    ("<tool_call>", '"arguments'),
    *("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n", "</tool_call>"),
    shared_block=False,
)
FORMATS = {
    "Qwen 3.5": CallFormat(
        ("<tool_call>", "<function="),
        *("<tool_call>", "\n<function=", ">\n", "</function>\n", "</tool_call>"),
        Parameters("<parameter=", ">\n", "\n</parameter>\n"),
        shared_block=False,
    ),
    "Qwen": HERMES,
    "Llama 3": CallFormat(
        ("<|start_header_id|>", '"parameters": '), "", '{"name": "', '", "parameters": ', "}", "", shared_block=False
    ),
    "DeepSeek V3.1": CallFormat(
        ("<｜tool▁call▁begin｜>' + tool['function']['name'] + '<｜tool▁sep｜>",),
        *("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
        "<｜tool▁calls▁end｜>",
    ),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "Kimi K2": CallFormat(
        ("<|tool_call_argument_begin|>",),
        *("<|tool_calls_section_begin|>", "<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>"),
        *("<|tool_call_end|>", "<|tool_calls_section_end|>"),
        numbered=True,
    ),
    "MiniMax M2": CallFormat(
        ("<minimax:tool_call>",),
        *("<minimax:tool_call>", '\n<invoke name="', '">\n', "</invoke>", "\n</minimax:tool_call>"),
        Parameters('<parameter name="', '">', "</parameter>\n"),
    ),
}


def format_of(template: str) -> CallFormat | None:
    return next((form for form in FORMATS.values() if all(sign in template for sign in form.signs)), None)
