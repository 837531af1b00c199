"""Writes generations as OpenAI's response bodies and stream events."""

import os
import time
from typing import Any

from tsrun.reply import Generation, Usage
from tsrun.server.protocol import Asked, encode
from tsrun.text.tokenizer import Tokenizer

DONE = b"data: [DONE]\n\n"
LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Json = dict[str, Any]


def event(body: Json) -> bytes:
    return f"data: {encode(body)}\n\n".encode()


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class Writer:
    """Of one response."""

    def __init__(self, asked: Asked, model: str, tokenizer: Tokenizer) -> None:
        self._asked, self._tokenizer = asked, tokenizer
        self._head = {
            "id": f"{'chatcmpl' if asked.chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": "chat.completion" + ".chunk" * asked.stream if asked.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._started = False
        self._calls = self._offset = 0

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token) if self._tokenizer else f"token_id:{token}".encode()
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}

    def _logprobs(self, piece: Generation) -> Json | None:
        if not piece.logprobs:
            return None
        entries: list[Json] = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, logprob, top in piece.logprobs
        ]
        if self._asked.chat:
            return {"content": entries}
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # the bytes that begin characters
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }

    def _body(self, piece: Generation, said: Json) -> Json:
        choice = {"index": 0, **said, "logprobs": self._logprobs(piece), "finish_reason": piece.finish_reason}
        return {**self._head, "choices": [choice]}

    def whole(self, result: Generation) -> Json:
        assert result.usage is not None
        said: Json = {"message": result.message} if self._asked.chat else {"text": result.text}
        return self._body(result, said) | {"usage": _usage(result.usage)}

    def _delta(self, piece: Generation) -> Json:
        delta = {key: value for key, value in piece.message.items() if value and key != "role"}
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls
            self._calls += 1
        if not self._started:
            self._started = True
            return {"role": "assistant", "content": ""} | delta
        return delta

    def events(self, piece: Generation) -> bytes:
        """Nothing for a chat token whose text is held back."""
        said: Json = {"delta": self._delta(piece)} if self._asked.chat else {"text": piece.text}
        if said.get("delta") == {} and not (piece.logprobs or piece.finish_reason):
            return b""
        data = event(self._body(piece, said))
        if piece.usage and self._asked.include_usage:
            data += event({**self._head, "choices": [], "usage": _usage(piece.usage)})
        return data + DONE if piece.finish_reason else data
