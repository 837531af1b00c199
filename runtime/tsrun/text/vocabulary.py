"""A tokenizer's vocabulary and merges, stored so that a first prompt needs only its own part of them.

The `tokenizers` library takes half a second over a large vocabulary, and stops every other thread meanwhile. Yet
byte-pair encoding of a word can use only the tokens that are substrings of it, and the merges that make those.
"""

import json
from functools import cached_property
from itertools import accumulate, chain, count, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tsrun.artifact import Artifact
from tsrun.schema import TOKENIZER_MERGES, TOKENIZER_OUTLINE, TOKENIZER_TOKENS

# Costs, in look-ups of a substring. Partial tokenizers may take in all about half of what the whole one does.
ALLOWED_PER_TOKEN, CHARACTER_COST = 16, 10


def take_apart(source: bytes) -> dict[str, bytes]:
    """The artifact's members for a `tokenizer.json`. Anything but plain byte-pair encoding stays whole."""
    description = json.loads(source)
    model = description["model"]
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or affixed or sorted(model["vocab"].values()) != list(range(len(model["vocab"]))):
        return {TOKENIZER_OUTLINE: source}
    ids = model["vocab"]
    merges = np.array([(ids[left], ids[right], ids[left + right]) for left, right in model["merges"]], "<i4")
    return {
        TOKENIZER_OUTLINE: json.dumps(description | {"model": model | {"vocab": {}, "merges": []}}).encode(),
        TOKENIZER_TOKENS: json.dumps(sorted(ids, key=ids.get), ensure_ascii=False, separators=(",", ":")).encode(),
        TOKENIZER_MERGES: merges.tobytes(),
    }


class Vocabulary:
    """`outline` has the tokenizer's added tokens and its decoder, whether or not it has any merges."""

    def __init__(self, artifact: Artifact) -> None:
        self._description = json.loads(source := artifact.read(TOKENIZER_OUTLINE))
        self._added = {token["id"]: token["content"] for token in self._description["added_tokens"]}
        self._whole = None
        self._tokens: list[str] = []
        if TOKENIZER_TOKENS not in artifact:
            self.outline = self._whole = Tokenizer.from_buffer(source)
            return
        self._tokens = orjson.loads(artifact.read(TOKENIZER_TOKENS))
        self._merges = np.frombuffer(artifact.read(TOKENIZER_MERGES), "<i4").reshape(-1, 3)
        self._spent, self._longest = 0, max(map(len, self._tokens))
        unknown = self._description["model"].get("unk_token")
        self._alphabet = {  # with the <0x..> tokens that some vocabularies fall back on
            token: number
            for number, token in enumerate(self._tokens)
            if len(token) == 1 or token == unknown or (len(token) == 6 and token.startswith("<0x"))
        } | {token: number for number, token in self._added.items()}
        self.outline = Tokenizer.from_buffer(self._describe(self._alphabet, self._merges[:0]))

    @cached_property
    def _hashes(self) -> NDArray[np.int64]:
        """Smaller and quicker to make than a dictionary. A collision only adds a token that is not needed."""
        return np.fromiter(map(hash, self._tokens), np.int64, len(self._tokens))

    def _describe(self, ids: dict[str, int], merges: np.ndarray[Any, Any]) -> bytes:
        left, right = (map(self._tokens.__getitem__, merges[:, side].tolist()) for side in (0, 1))
        model = self._description["model"] | {"vocab": ids, "merges": list(zip(left, right, strict=True))}
        return orjson.dumps(self._description | {"model": model})

    def source(self) -> bytes:
        """The whole `tokenizer.json`."""
        ids = dict(zip(self._tokens, count()))
        return self._describe(ids, self._merges) if ids else orjson.dumps(self._description)

    @property
    def size(self) -> int:
        return max(len(self._tokens), self.outline.get_vocab_size(), max(self._added, default=0) + 1)

    def whole(self) -> Any:
        if self._whole is None:
            self._whole = Tokenizer.from_buffer(self.source())
        return self._whole

    def _affords(self, cost: int) -> bool:
        self._spent += cost
        return self._spent <= ALLOWED_PER_TOKEN * len(self._tokens)

    def for_texts(self, texts: list[str]) -> Any:
        """A tokenizer that encodes these texts as the whole one does."""
        if self._whole is not None or not self._affords(len(self._tokens) // 2 + CHARACTER_COST * sum(map(len, texts))):
            return self.whole()
        words = set()
        for letters in self.outline.encode_batch(texts, add_special_tokens=False):  # with no merges
            numbered = groupby(zip(letters.word_ids, letters.ids, strict=True), key=itemgetter(0))
            words |= {tuple(map(itemgetter(1), word)) for _, word in numbered}
        if not self._affords(sum(len(word) * min(len(word), self._longest) for word in words)):
            return self.whole()
        wanted = np.sort(np.fromiter(map(hash, chain.from_iterable(map(self._substrings, words))), np.int64))
        usable = wanted.searchsorted(self._hashes, "right") > wanted.searchsorted(self._hashes)
        found = {self._tokens[number]: number for number in np.flatnonzero(usable).tolist()} | self._alphabet
        return Tokenizer.from_buffer(self._describe(found, self._merges[usable[self._merges].all(1)]))

    def _substrings(self, word: tuple[int, ...]) -> list[str]:
        spelling = [self._token(number) or "" for number in word]
        joined, starts = "".join(spelling), accumulate(map(len, spelling), initial=0)
        return [joined[a:b] for a in starts for b in range(a + 1, min(len(joined), a + self._longest) + 1)]

    def _token(self, number: int) -> str | None:
        return self._tokens[number] if number < len(self._tokens) else self._added.get(number)

    def decode(self, ids: list[int]) -> str:
        if self._whole is not None:
            return str(self._whole.decode(ids, skip_special_tokens=False))
        tokens = [token for token in map(self._token, ids) if token is not None]
        return " ".join(tokens) if self.outline.decoder is None else str(self.outline.decoder.decode(tokens))
