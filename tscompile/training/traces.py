"""Agents' transcripts, as the tokens that `tsrun` would give the model."""

import json
import operator
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, cast

from tscompile.errors import BuildError
from tscompile.frontend import Source
from tsrun.artifact import Artifact
from tsrun.errors import RequestError
from tsrun.text.template import ChatTemplate
from tsrun.text.tokenizer import Tokenizer
from tsrun.text.vocabulary import take_apart

LONGEST = 8192  # tokens of a transcript that are used
FORM = 'Give one JSON object a line, with "messages" in OpenAI\'s form and optionally "tools".'


class Transcript(NamedTuple):
    tokens: list[int]
    replies: list[range]  # the positions of what the assistant wrote


class _Members(dict[str, bytes]):
    """As much of an artifact as its tokenizer reads."""

    read = dict.__getitem__


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
    except (OSError, UnicodeDecodeError) as error:
        raise BuildError(f"cannot read the transcripts {path}: {error}. Give a JSON Lines file in UTF-8.") from None


def read_transcripts(path: Path, source: Source) -> list[Transcript]:
    """Those that have a reply, without repeats."""
    if not source.tokenizer or source.info["chat"]["template"] is None:
        raise BuildError("transcripts need the model's tokenizer and chat template. Give a chat model that has both.")
    tokenizer = Tokenizer(cast(Artifact, _Members(take_apart(source.tokenizer))))
    template, longest = ChatTemplate(source.info["chat"]), min(LONGEST, source.info["max_context"])

    def transcript(messages: list[Any], tools: Any) -> Transcript:
        def prompt(count: int) -> list[int]:
            return tokenizer.encode_chat(template.render(messages[:count], tokenizer.defuse, tools))

        tokens, replies = prompt(len(messages))[:longest], []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant":
                start = sum(takewhile(bool, map(operator.eq, prompt(index), tokens)))
                if start == len(tokens):  # past the cut, as are all later replies
                    break
                ends = (at + 1 for at in range(start, len(tokens)) if tokens[at] in source.info["eos_ids"])
                replies.append(range(start, next(ends, len(tokens))))
        return Transcript(tokens, [reply for reply in replies if len(reply) > 1])

    found = {}
    for number, line in _lines(path):
        try:
            match json.loads(line):
                case {"messages": [_, *_] as messages} as record:
                    entry = transcript(messages, record.get("tools"))
                case _:
                    raise BuildError(f"line {number} of {path} has no messages. {FORM}")
        except (ValueError, RecursionError, RequestError) as error:
            raise BuildError(f"line {number} of {path} is not a transcript: {str(error).rstrip('.')}. {FORM}") from None
        if entry.replies:
            found[tuple(entry.tokens)] = entry
    return list(found.values())
