"""Checks a prompt and its options, and makes the sequence and the text state that answer them."""

import operator
import random
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from tsrun import scheduler
from tsrun.devices.base import Device
from tsrun.errors import ContextError, RequestError
from tsrun.picker import DevicePicker, HostPicker
from tsrun.reply import Reply
from tsrun.sampling import GREEDY_BELOW, MOST_LOGPROBS, RANGES, Sampling
from tsrun.schema import ModelInfo
from tsrun.text.formats import END_THINK, THINK
from tsrun.text.stream import TextStream
from tsrun.text.tokenizer import Tokenizer
from tsrun.text.tools import Toolset, toolset

if TYPE_CHECKING:
    from tsrun.text.grammar import Matcher
    from tsrun.text.parser import ReplyParser
    from tsrun.text.template import ChatTemplate

Prompt = str | Sequence[int] | Sequence[dict[str, Any]]
MOST_CHARACTERS_PER_TOKEN = 64  # longer text is refused before it is tokenized
MOST_STOPS, LONGEST_STOP = 32, 256
CHAT_OPTIONS = ("tools", "tool_choice", "template_options")


class Options(TypedDict, total=False):
    """A sampling setting that is left out, or None, takes the checkpoint's default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    json_schema: dict[str, Any] | None
    regex: str | None
    tools: Sequence[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    template_options: dict[str, Any] | None
    prefix_cache: bool | None
    speculate: bool | None


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], dict)


def integers(values: Any, what: str) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise RequestError(what) from None


def _given(options: Options) -> dict[str, Any]:
    if unknown := sorted(set(options) - set(Options.__annotations__)):
        raise RequestError(f"{unknown[0]} is not an option. The options are {', '.join(Options.__annotations__)}.")
    for name in ("ignore_eos", "parallel_tool_calls", "prefix_cache", "speculate"):
        if options.get(name) not in (None, True, False):
            raise RequestError(f"{name} is not a boolean; give true or false.")
    return {name: value for name, value in options.items() if value is not None}


class Intake:
    def __init__(self, info: ModelInfo, tokenizer: Tokenizer, device: Device, **defaults: bool) -> None:
        """`defaults` are those of `prefix_cache` and `speculate`."""
        self._info, self._tokenizer, self._device, self._defaults = info, tokenizer, device, defaults
        self.context = min(
            info["max_context"], (device.page_capacity - device.state_pages) * device.plan["page_tokens"]
        )

    @cached_property
    def template(self) -> "ChatTemplate":
        from tsrun.text.template import ChatTemplate

        return ChatTemplate(self._info["chat"])

    def _overflow(self, problem: str) -> ContextError:
        remedy = "Shorten it" + " or allow more memory for the KV cache" * (self.context < self._info["max_context"])
        return ContextError(f"This model's maximum context length is {self.context} tokens, and {problem}. {remedy}.")

    def _render(self, prompt: Any, given: dict[str, Any]) -> Any:
        if _is_chat(prompt):
            tools = given.get("tools") if given.get("tool_choice") != "none" else None
            return self.template.render(prompt, self._tokenizer.defuse, tools, given.get("template_options"))
        if misplaced := [name for name in CHAT_OPTIONS if given.get(name)]:
            raise RequestError(f"{misplaced[0]} needs the chat template. Give the prompt as a list of messages.")
        return prompt

    def _encode(self, text: Any, chat: bool) -> list[int]:
        if isinstance(text, str):
            if len(text) > self.context * MOST_CHARACTERS_PER_TOKEN:
                raise self._overflow(f"the prompt has {len(text)} characters")
            ids = self._tokenizer.encode_chat(text) if chat else self._tokenizer.encode(text, add_special_tokens=True)
        else:
            ids = text
        vocabulary = self._info["vocabulary"]
        try:
            words = array(
                "I", ids if type(ids) is list else list(ids)
            )  # it checks them in half the time of min and max
        except TypeError:
            raise RequestError("a prompt is a string, a list of token ids or a list of chat messages.") from None
        except OverflowError:
            words = array("I", [vocabulary])
        if not words:
            raise RequestError("the prompt is empty. Give at least one token.")
        if len(words) > self.context:
            raise self._overflow(f"the prompt has {len(words)} tokens")
        if np.frombuffer(words, np.uint32).max() >= vocabulary:
            raise RequestError(f"the prompt has a token id outside the model's range, 0 to {vocabulary - 1}.")
        return ids[:] if type(ids) is list and type(ids[0]) is int else words.tolist()

    def tokenize(self, prompt: Prompt, options: Options) -> list[int]:
        return self._encode(self._render(prompt, _given(options)), _is_chat(prompt))

    def reply(self, prompt: Prompt, options: Options) -> Reply:
        given, chat = _given(options), _is_chat(prompt)
        stops = self._stops(given)
        offered = toolset(
            given.get("tools", []), given.get("tool_choice", "auto"), given.get("parallel_tool_calls", True)
        )
        text = self._render(prompt, given)
        sequence = self._sequence(self._encode(text, chat), given)
        parser, matcher, markers = self._structure(text if chat else None, offered, given)
        if matcher or given.get("logit_bias") or "logprobs" in given:
            self._add_picker(sequence, given, matcher)
        if sequence.sampling.penalised and not self._device.penalises_drafts:
            sequence.speculate = False
        decode = partial(self._tokenizer.decode, keep=markers)
        return Reply(sequence, TextStream(decode, [] if chat else sequence.prompt, stops), parser)

    def _stops(self, given: dict[str, Any]) -> Sequence[str]:
        stop = given.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
            raise RequestError("stop is a string, or a list of strings that are not empty.")
        if len(stops) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in stops):
            raise RequestError(f"stop is too large. Give at most {MOST_STOPS} strings of {LONGEST_STOP} characters.")
        if stops and not self._tokenizer:
            raise RequestError("stop strings need a tokenizer, and this artifact has none. Use max_tokens.")
        return stops

    def _sequence(self, ids: list[int], given: dict[str, Any]) -> scheduler.Sequence:
        sampling = Sampling(**self._info["sampling"] | {name: given[name] for name in RANGES if name in given})
        room = self.context - len(ids)
        if room == 0:
            raise self._overflow("the prompt fills the context, leaving no room")
        numbers = (given.get("max_tokens", room), given.get("seed", random.getrandbits(63)))
        max_tokens, seed = integers(numbers, "max_tokens and seed are whole numbers.")
        if max_tokens < 1:
            raise RequestError(f"max_tokens is {max_tokens}; give 1 or more.")
        stop_ids = () if given.get("ignore_eos") else frozenset(self._info["eos_ids"])
        # Cached keys and drafts go through other kernels, and even their rounding would change what a seed draws.
        repeatable = "seed" in given and sampling.temperature >= GREEDY_BELOW
        shortcuts = {name: given.get(name, default and not repeatable) for name, default in self._defaults.items()}
        return scheduler.Sequence(ids, min(max_tokens, room), sampling, stop_ids, random.Random(seed), **shortcuts)

    def _structure(
        self, chat: str | None, offered: Toolset, given: dict[str, Any]
    ) -> "tuple[ReplyParser | None, Matcher | None, frozenset[int]]":
        """The reply's parser and grammar, where it needs them, and the control tokens that the parser must see."""
        thinking = "closed" if chat is None else self.template.thinking(chat)
        schema, regex = given.get("json_schema"), given.get("regex")
        shaped = schema is not None or regex is not None
        if thinking == "closed" and not (shaped or given.get("tools")):
            return None, None, frozenset()
        from tsrun.text.parser import ReplyParser

        form, matcher = self.template.call_format if given.get("tools") else None, None
        if shaped or offered.required or any(tool.strict for tool in offered.tools.values()):
            if given.get("ignore_eos"):
                raise RequestError("a reply with a grammar must end where the grammar does. Leave out ignore_eos.")
            from tsrun.text.grammar import reply_matcher

            matcher = reply_matcher(self._tokenizer, thinking, form, offered, schema, regex)
        markers = self._tokenizer.added_in([THINK, END_THINK, *(form.literals if form else ())])
        return ReplyParser(thinking, form, offered), matcher, markers

    def _add_picker(self, sequence: scheduler.Sequence, given: dict[str, Any], matcher: "Matcher | None") -> None:
        top, bias, size = given.get("logprobs"), given.get("logit_bias", {}), self._info["sampled_vocabulary"]
        if top is not None and not (type(top) is int and 0 <= top <= min(MOST_LOGPROBS, size)):
            raise RequestError(f"the number of top logprobs is not valid; give one from 0 to {MOST_LOGPROBS}.")
        if not isinstance(bias, Mapping) or not all(
            isinstance(token, int) and 0 <= token < size and isinstance(shift, int | float) and abs(shift) <= 100
            for token, shift in bias.items()
        ):
            raise RequestError(f"logit_bias is not valid; map token ids below {size} to numbers from -100 to 100.")
        if self._device.takes_guides and not bias:
            sequence.picker = DevicePicker(matcher, top)
            return
        sequence.picker = HostPicker(sequence.sampling, self._device.seen_in(sequence.prompt), dict(bias), matcher, top)
        sequence.sampling = Sampling()  # so that the device leaves the logits as they are
