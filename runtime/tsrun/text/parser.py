"""Splits a chat reply into reasoning, content and tool calls, with the same result however the text is chunked."""

from dataclasses import dataclass, field

from tsrun.text.calls import read_calls
from tsrun.text.formats import END_THINK, THINK, CallFormat, Thinking
from tsrun.text.stream import unfinished
from tsrun.text.tools import ToolCall, Toolset


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Each state consumes what it can of the buffer, and returns whether the next state should go on."""

    def __init__(self, thinking: Thinking, form: CallFormat | None, offered: Toolset) -> None:
        """Calls are looked for only if there is a `form`."""
        self._form, self._offered = form, offered
        self._state = {"open": self._reasoning, "possible": self._opening, "closed": self._answer}[thinking]
        self._trim = thinking == "open"  # space that follows markup is markup
        self._buffer, self._searched, self._out = "", 0, Parsed()
        self._gap = ""  # the space before a block
        self._final = self._cut = False
        self.called = self.done = False

    def push(self, text: str, final: bool = False, cut: bool = False) -> Parsed:
        """`cut` says that the token limit ended the text."""
        self._buffer += text
        self._final, self._cut, self._out = final, cut, Parsed()
        while not self.done:
            if self._trim:
                self._buffer = self._buffer.lstrip()
                self._trim = not self._buffer
            if not self._state():
                break
        return self._out

    def _before(self, marker: str) -> tuple[str, bool]:
        """Takes the text before a marker, less trailing space, or as much as is sure to come before one."""
        if (end := self._buffer.find(marker)) >= 0:
            text, self._buffer = self._buffer[:end], self._buffer[end:]
            self._gap = text[len(text.rstrip()) :]
            return text.rstrip(), True
        text = self._buffer if self._final else self._buffer[: unfinished(self._buffer, [marker])].rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, False

    def _opening(self) -> bool:
        text = self._buffer.lstrip()
        if text.startswith(THINK):
            self._buffer, self._state, self._trim = text.removeprefix(THINK), self._reasoning, True
        elif THINK.startswith(text) and not self._final:
            return False
        else:
            self._state = self._answer
        return True

    def _reasoning(self) -> bool:
        text, ended = self._before(END_THINK)
        self._out.reasoning += text
        if ended:
            self._buffer, self._state, self._trim = self._buffer.removeprefix(END_THINK), self._answer, True
        return ended

    def _answer(self) -> bool:
        """A format with no opener has calls only as the whole answer."""
        if self._form is None or self._form.opener:
            self._state = self._content
            return True
        if (not self._buffer.strip() or self._buffer.lstrip().startswith("{")) and not self._final:
            return False
        if calls := read_calls(self._buffer, self._form, self._offered.tools):
            self._report(calls)
            self._buffer = ""
        elif self._cut and self._offered.required:
            self._buffer = ""
        self._state = self._content
        return True

    def _content(self) -> bool:
        if not (self._form and self._form.opener):
            self._out.content += self._buffer
            self._buffer = ""
            return False
        text, opened = self._before(self._form.opener)
        self._out.content += text
        if opened:
            self._state, self._searched = self._block, 0
            self.done = not self._offered.tools
        return opened

    def _block(self) -> bool:
        """A closer may be inside a string, so the block ends at the first one that leaves well-formed calls."""
        assert self._form is not None
        start, closer = len(self._form.opener), self._form.closer.strip()
        while (end := self._buffer.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if calls := read_calls(self._buffer[start:end], self._form, self._offered.tools):
                self._report(calls)
                self._buffer, self._state, self._trim = self._buffer[self._searched :], self._content, True
                return True
        if self._final and not self._cut:
            if calls := read_calls(self._buffer[start:], self._form, self._offered.tools):
                self._report(calls)
            else:
                self._out.content += self._gap + self._buffer
        return False

    def _report(self, calls: list[ToolCall]) -> None:
        self._out.calls += calls if self._offered.parallel else calls[:1]
        self.called, self.done = True, not self._offered.parallel
