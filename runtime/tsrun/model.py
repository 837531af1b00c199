"""The Python API of a loaded artifact."""

import operator
import random
import weakref
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from tsrun import scheduler
from tsrun.artifact import Artifact
from tsrun.devices.base import Device
from tsrun.engine import Engine
from tsrun.errors import RequestError
from tsrun.sampling import RANGES, Sampling
from tsrun.text.stream import TextStream
from tsrun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tsrun.text.template import ChatTemplate

Prompt = str | Sequence[int] | Sequence[dict[str, Any]]
MOST_CHARACTERS_PER_TOKEN = 64  # longer text is refused before it is tokenized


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
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


@dataclass(frozen=True)
class Generation:
    """New text and tokens: all of them from `generate`, or the latest from `stream`."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop" or "length"; None in a stream that goes on


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], dict)


def _integers(values: Any, what: str) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise RequestError(what) from None


class Model:
    """Made by `tsrun.load`. Threads may share it; their requests are batched."""

    def __init__(self, artifact: Artifact, tokenizer: Tokenizer, target: str, device: Device) -> None:
        self.info = artifact.manifest["model"]
        self.target, self.tokenizer, self.engine = target, tokenizer, Engine(device)
        self._close = weakref.finalize(self, self._release, self.engine, artifact)
        self._close.atexit = False  # the end of the process frees everything sooner

    @staticmethod
    def _release(engine: Engine, artifact: Artifact) -> None:
        with artifact:
            engine.close()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def template(self) -> "ChatTemplate":
        from tsrun.text.template import ChatTemplate

        return ChatTemplate(self.info["chat"])

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The token ids that the model reads for a string, chat messages or token ids."""
        context, vocabulary = self.info["max_context"], self.info["vocabulary"]
        text: Any = prompt
        if chat := _is_chat(prompt):
            text = self.template.render(text, self.tokenizer.defuse)
        if isinstance(text, str):
            if len(text) > context * MOST_CHARACTERS_PER_TOKEN:
                raise RequestError(f"the prompt's {len(text)} characters exceed {context} tokens. Shorten it.")
            ids = self.tokenizer.encode(text, add_special_tokens=not chat)
        else:
            ids = _integers(prompt, "a prompt is a string, a list of token ids or a list of chat messages.")
        if not ids:
            raise RequestError("the prompt is empty. Give at least one token.")
        if len(ids) > context:
            raise RequestError(f"the prompt has {len(ids)} tokens, and the context holds {context}. Shorten it.")
        if not 0 <= min(ids) <= max(ids) < vocabulary:
            raise RequestError(f"the prompt has a token id outside the model's range, 0 to {vocabulary - 1}.")
        return ids

    def sequence(self, prompt: Prompt, options: Options) -> scheduler.Sequence:
        """A checked request, ready for the engine."""
        if unknown := sorted(set(options) - set(Options.__annotations__)):
            raise RequestError(f"{unknown[0]} is not an option. The options are {', '.join(Options.__annotations__)}.")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        sampling = Sampling(**self.info["sampling"] | {name: given[name] for name in RANGES if name in given})
        ids = self.tokenize(prompt)
        room = self.info["max_context"] - len(ids)
        if room == 0:
            raise RequestError(f"the prompt fills the context of {len(ids)} tokens, leaving no room. Shorten it.")
        numbers = (given.get("max_tokens", room), given.get("seed", random.getrandbits(63)))
        max_tokens, seed = _integers(numbers, "max_tokens and seed are whole numbers.")
        if max_tokens < 1:
            raise RequestError(f"max_tokens is {max_tokens}; give 1 or more.")
        stop_ids = () if given.get("ignore_eos") else frozenset(self.info["eos_ids"])
        return scheduler.Sequence(ids, min(max_tokens, room), sampling, stop_ids, random.Random(seed))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Generation]:
        """Yields each token as it is made, then a last piece with the finish reason. Bad requests raise at once."""
        sequence = self.sequence(prompt, options)
        stop = options.get("stop") or []
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
            raise RequestError("stop is a string, or a list of strings that are not empty.")
        if stops and not self.tokenizer:
            raise RequestError("stop strings need a tokenizer, and this artifact has none. Use max_tokens.")
        return self._pieces(sequence, [] if _is_chat(prompt) else sequence.prompt, stops)

    def _pieces(self, sequence: scheduler.Sequence, context: list[int], stops: Sequence[str]) -> Generator[Generation]:
        text = TextStream(self.tokenizer.decode, context, stops)
        self.engine.add(sequence)
        with closing(self.engine.tokens(sequence)) as tokens:
            for token in tokens:
                yield Generation("" if token in sequence.stop_ids else text.push(token), [token], None)
                if text.stopped:
                    break
        rest = text.flush()
        yield Generation(rest, [], "stop" if text.stopped else sequence.finish_reason)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continues a string or token ids, or answers chat messages."""
        pieces = list(self.stream(prompt, **options))
        token_ids = [token for piece in pieces for token in piece.token_ids]
        return Generation("".join(piece.text for piece in pieces), token_ids, pieces[-1].finish_reason)

    def logits(
        self, prompt: Prompt, positions: Iterable[int] | None = None, *, stepwise: bool = False
    ) -> NDArray[np.float32]:
        """Logits as [positions, vocabulary], for every position by default.

        With `stepwise`, each position is computed alone, by the kernels that generate.
        """
        ids = self.tokenize(prompt)
        problem = f"positions are ascending whole numbers from 0 to {len(ids) - 1}."
        wanted = _integers(range(len(ids)) if positions is None else positions, problem)
        if any(before >= after for before, after in pairwise([-1, *wanted, len(ids)])):
            raise RequestError(problem)
        return self.engine.logits(ids, wanted, stepwise)
