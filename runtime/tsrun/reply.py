"""Turns a sequence's tokens into what the caller sees."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tsrun.scheduler import Sequence
from tsrun.text.stream import TextStream

if TYPE_CHECKING:
    from tsrun.sampling import Logprob
    from tsrun.text.parser import ReplyParser
    from tsrun.text.tools import ToolCall


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    completion_tokens: int


@dataclass
class Generation:
    """What is new: all of it from `generate`, or the latest from `stream`."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None in a stream that goes on
    reasoning: str = ""
    tool_calls: "list[ToolCall]" = field(default_factory=list)
    logprobs: "list[Logprob]" = field(default_factory=list)
    usage: Usage | None = field(default=None, compare=False)  # given with the finish reason

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's form, to append to a conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        content = self.text or (None if calls else "")
        return {"role": "assistant", "content": content} | {key: value for key, value in extras.items() if value}


def join(pieces: Iterable[Generation]) -> Generation:
    whole = Generation("", [], None)
    for piece in pieces:
        whole.text += piece.text
        whole.reasoning += piece.reasoning
        whole.token_ids += piece.token_ids
        whole.tool_calls += piece.tool_calls
        whole.logprobs += piece.logprobs
        whole.finish_reason, whole.usage = piece.finish_reason, piece.usage
    return whole


class Reply:
    """A checked request, and the state of its text. It is read once."""

    def __init__(self, sequence: Sequence, text: TextStream, parser: "ReplyParser | None") -> None:
        self.sequence, self._text, self._parser = sequence, text, parser
        self._count = 0

    @property
    def stopped(self) -> bool:
        """Whether the text has ended, though the sequence may not have."""
        return self._text.stopped or (self._parser is not None and self._parser.done)

    @property
    def behind(self) -> bool:
        """Whether tokens have been generated and not yet read."""
        return self._count < len(self.sequence.generated)

    def _piece(self, text: str, tokens: list[int], cut: bool = False) -> Generation:
        if self._parser is None:
            return Generation(text, tokens, None)
        parsed = self._parser.push(text, final=not tokens, cut=cut)
        return Generation(parsed.content, tokens, None, parsed.reasoning, parsed.calls)

    def push(self, token: int) -> Generation:
        piece = self._piece("" if token in self.sequence.stop_ids else self._text.push(token), [token])
        if picker := self.sequence.picker:
            piece.logprobs = picker.logprobs[self._count : self._count + 1]
        self._count += 1
        return piece

    def finish(self) -> Generation:
        rest = self._text.flush()
        cut = not self.stopped and self.sequence.finish_reason == "length"
        piece = self._piece(rest, [], cut)
        piece.finish_reason = "length" if cut else "tool_calls" if self._parser and self._parser.called else "stop"
        piece.usage = Usage(len(self.sequence.prompt), self.sequence.cached, self._count)
        return piece
