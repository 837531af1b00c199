"""Which replica holds a conversation. A request continues an earlier one if it starts with all of that one's text."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

MOST_LINES = 512  # that a turn may add and still be recognised
MOST_REMEMBERED = 200_000
SLACK = 8  # requests by which a holder may pass twice the least load
TOKENS_A_LINE = 16


def _text(body: Any) -> str:
    prompt = body.get("prompt")
    prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    if isinstance(prompt, list):
        ends = range(TOKENS_A_LINE, len(prompt) + 1, TOKENS_A_LINE)
        return "".join(f"{prompt[end - TOKENS_A_LINE : end]}\n" for end in ends)
    if prompt is not None:
        return str(prompt)
    turns = (f"{turn['role']} {turn.get('tool_calls') or ''}\n{turn.get('content')}\n" for turn in body["messages"])
    return f"{body.get('tools')}\n{''.join(turns)}"


def prefixes(body: bytes) -> list[bytes]:
    """A hash of the prompt up to each of its last line ends, longest first. A faulty request has none."""
    try:
        lines = _text(json.loads(body)).encode(errors="replace").rsplit(b"\n", MOST_LINES)[:-1]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    digest, found = hashlib.blake2b(digest_size=12), []
    for line in lines:
        digest.update(line + b"\n")
        found.append(digest.digest())
    return found[::-1]


class Affinity:
    """Only whole requests are remembered, so conversations that merely share a system prompt spread by load."""

    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, Hashable] = OrderedDict()
        self._turn = 0

    def remember(self, keys: list[bytes], replica: Hashable) -> None:
        for key in keys[:1]:
            self._holders[key] = replica
            self._holders.move_to_end(key)
        if len(self._holders) > MOST_REMEMBERED:
            self._holders.popitem(last=False)

    def rank(self, keys: list[bytes], loads: Mapping[Any, int]) -> list[Any]:
        """The holder first, unless it is far busier than another, and then the least busy, with ties taking turns."""
        holder = next((self._holders[key] for key in keys if self._holders.get(key) in loads), None)
        if holder is not None and loads[holder] > 2 * min(loads.values()) + SLACK:
            holder = None
        self._turn += holder is None
        replicas, first = list(loads), self._turn % len(loads)
        return sorted(replicas[first:] + replicas[:first], key=lambda replica: (replica != holder, loads[replica]))
