"""Turns generated tokens into text that is safe to show: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
LONGEST_CHARACTER = 4  # in bytes, so in tokens too


def unfinished(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of `text` that could still become one of the markers starts."""
    starts = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((start for start in starts if any(marker.startswith(text[start:]) for marker in markers)), len(text))


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], context: list[int], stops: Sequence[str]) -> None:
        """`context` is the text being continued: some tokenizers write a token's leading space only after another."""
        self._decode, self._stops = decode, stops
        endings = (context[-count:] for count in range(1, LONGEST_CHARACTER + 1))
        self._shown = next((ending for ending in endings if INCOMPLETE not in decode(ending)), [])
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._pending.append(token)
        return self._release(final=False)

    def flush(self) -> str:
        return "" if self.stopped else self._release(final=True)

    def _release(self, final: bool) -> str:
        fresh = self._decode(self._shown + self._pending)[len(self._decode(self._shown)) :]
        if not final and (not fresh or fresh.endswith(INCOMPLETE)):
            return ""
        self._shown, self._pending = self._pending, []
        text = self._held + fresh
        if matches := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        cut = len(text) if final or not self._stops else unfinished(text, self._stops)
        self._held = text[cut:]
        return text[:cut]
