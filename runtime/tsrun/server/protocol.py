"""Reads OpenAI's request bodies as prompts and generation options."""

import codecs
import json
from dataclasses import dataclass
from typing import Any, cast

import orjson

from tsrun.errors import ContextError, Error, RequestError
from tsrun.request import Options
from tsrun.sampling import RANGES

SAME_NAME = (*RANGES, "seed", "stop", "ignore_eos", "regex", "prefix_cache", "speculate")
SAME_NAME_IN_CHAT = ("tools", "tool_choice", "parallel_tool_calls")
ROLES = ("system", "developer", "user", "assistant", "tool")
COMPLETION_TOKENS = 16  # OpenAI's default for a plain completion

# Fields that would change the reply and are not implemented, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **{"n": (1,), "best_of": (1,), "echo": (False,), "suffix": ("",), "functions": ([],), "function_call": ("none",)},
    **{"audio": (), "modalities": (["text"],), "web_search_options": (), "min_tokens": (0,), "stop_token_ids": ([],)},
    **{"guided_json": (), "guided_regex": (), "guided_choice": (), "guided_grammar": (), "structured_outputs": ()},
    **{"grammar": ("",), "continue_final_message": (False,), "add_generation_prompt": (True,), "chat_template": ()},
}

encode = json.JSONEncoder(separators=(",", ":")).encode  # to ASCII, as some clients split lines at U+2028


class Refusal(Error):
    """An error with its HTTP status."""

    def __init__(self, status: int, code: str | None, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Error) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextError):
            return cls(400, "context_length_exceeded", str(error))
        return cls(400 if isinstance(error, RequestError) else 500, None, str(error))

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 429 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Asked:
    chat: bool
    prompt: Any
    options: Options
    stream: bool
    include_usage: bool


def _invalid(name: str, remedy: str) -> Refusal:
    return Refusal(400, "invalid_value", f"{name} is missing or not valid. Give {remedy}.", name)


def _field(body: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    if not isinstance(value := body.get(name, default), kind):
        raise _invalid(name, {bool: "true or false", dict: "an object"}[kind])
    return value


def check_model(name: Any, served: str) -> None:
    if name != served:
        raise Refusal(404, "model_not_found", f"this server has no such model. Ask for {served!r}.", "model")


def _shape(body: dict[str, Any]) -> dict[str, Any] | None:
    match body.get("response_format"):
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise _invalid("response_format", 'a type of "text" or "json_object", or "json_schema" with json_schema.schema')


def _chat(body: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    messages = body.get("messages")
    if not (messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        raise _invalid("messages", "a list of one or more messages")
    if not all(message.get("role") in ROLES for message in messages):
        raise _invalid("messages", f"each a role out of {', '.join(ROLES)}")
    options = {name: body.get(name) for name in SAME_NAME_IN_CHAT}
    effort = body.get("reasoning_effort")
    thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    options["template_options"] = thinking | _field(body, "chat_template_kwargs", dict, {})
    if _field(body, "logprobs", bool, False):
        options["logprobs"] = body.get("top_logprobs", 0)
    elif body.get("top_logprobs"):
        raise _invalid("logprobs", "true to use top_logprobs")
    return messages, options


def _completion(body: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    match body.get("prompt"):
        case str(prompt) | [str(prompt)]:
            pass
        case ([int(), *_] as prompt) | [[int(), *_] as prompt]:
            pass
        case _:
            raise _invalid(
                "prompt", "one string or one list of token ids, and send several prompts as several requests"
            )
    logprobs = body.get("logprobs", False)
    return prompt, {"logprobs": None if logprobs is False else logprobs}


def read(data: bytes | bytearray, chat: bool, served: str) -> Asked:
    try:
        fields = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
        body = {name: value for name, value in fields.items() if value is not None}
    except (ValueError, AttributeError):
        raise Refusal(
            400, "invalid_json", "the body is not a JSON object in valid Unicode. Send one as UTF-8."
        ) from None
    check_model(body.get("model", served), served)
    for name in sorted(UNSUPPORTED.keys() & body.keys()):
        if body[name] not in UNSUPPORTED[name]:
            raise Refusal(400, "unsupported_parameter", f"this value of {name} is not supported. Leave it out.", name)
    prompt, options = _chat(body) if chat else _completion(body)
    options |= {name: body.get(name) for name in SAME_NAME}
    if options["top_k"] == -1:  # vLLM's spelling of "off"
        options["top_k"] = 0
    limit = body.get("max_completion_tokens", body.get("max_tokens", None if chat else COMPLETION_TOKENS))
    try:
        bias = {int(token): shift for token, shift in _field(body, "logit_bias", dict, {}).items()}
    except ValueError:
        raise _invalid("logit_bias", "token ids as its keys") from None
    options |= {"max_tokens": limit, "logit_bias": bias, "json_schema": _shape(body)}
    include_usage = bool(_field(body, "stream_options", dict, {}).get("include_usage"))
    return Asked(chat, prompt, cast(Options, options), _field(body, "stream", bool, False), include_usage)
