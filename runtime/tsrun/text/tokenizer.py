"""The artifact's tokenizer. It is read when first used."""

import re
import threading
from collections import OrderedDict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from tsrun.artifact import Artifact
from tsrun.errors import RequestError
from tsrun.schema import TOKENIZER_OUTLINE
from tsrun.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Noncharacters that keep a control marker from being matched. The normalizer, which runs next, removes them.
BREAK = "\ufdd0\ufdef\ufdd1"
MARKER_SHAPE = re.compile(r"<.+>|\[.+\]|｜.+｜")
REMEMBERED_CHARACTERS = 2 << 20
ENTRY_CHARACTERS = 32  # what a remembered piece costs beyond its text


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Tokenizer:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._pieces: OrderedDict[str, list[int]] = OrderedDict()
        self._remembered, self._lock = 0, threading.Lock()

    def __bool__(self) -> bool:
        return TOKENIZER_OUTLINE in self._artifact

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if not self:
            raise RequestError(
                "this artifact has no tokenizer, so it takes only token ids. "
                "For text, build from a checkpoint that has a tokenizer.json."
            )
        return Vocabulary(self._artifact)

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        return dict(self.vocabulary.outline.get_added_tokens_decoder())

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are matched whole, before anything else is done to a text."""
        return {token.content: number for number, token in self._added_tokens.items()}

    @cached_property
    def added_pattern(self) -> re.Pattern[str]:
        return _any_of(self.added)

    @cached_property
    def _markers(self) -> set[str]:
        return {t.content for t in self._added_tokens.values() if t.special or MARKER_SHAPE.fullmatch(t.content)}

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return _any_of(self._markers)

    @cached_property
    def _boundaries(self) -> set[str]:
        """Markers whose match does not depend on the text before them, so that a text can be cut there."""
        tokens = self._added_tokens.values()
        return self._markers & {t.content for t in tokens if not (t.lstrip or t.single_word or t.normalized)}

    @cached_property
    def _special(self) -> set[int]:
        return {number for number, token in self._added_tokens.items() if token.special}

    @property
    def eos_ids(self) -> list[int]:
        return self._artifact.manifest["model"]["eos_ids"]

    @cached_property
    def guidance(self) -> "LLTokenizer":
        """The vocabulary as llguidance wants it, which also knows each token's bytes."""
        from llguidance import LLTokenizer

        size = max(self._artifact.manifest["model"]["sampled_vocabulary"], self.vocabulary.size)
        try:
            return LLTokenizer(
                self.vocabulary.source().decode(), n_vocab=size, eos_token=min(self.eos_ids, default=None)
            )
        except ValueError as error:
            raise RequestError(f"llguidance cannot read this tokenizer: {error}. Ask for plain text.") from None

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt is not valid Unicode. Give UTF-8.") from None
        library = self.vocabulary.for_texts(texts)
        return [found.ids for found in library.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._encode([text], add_special_tokens)[0]

    def encode_chat(self, text: str) -> list[int]:
        """Remembers the text between control markers, so that a conversation's next turn encodes only what is new."""
        cuts = [found.start() for found in self.added_pattern.finditer(text) if found[0] in self._boundaries]
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        known = {piece: ids for piece in pieces if (ids := self._pieces.get(piece)) is not None}
        if fresh := list(set(pieces) - set(known)):
            known |= zip(fresh, self._encode(fresh, False), strict=True)
        with self._lock:
            for piece, ids in known.items():
                if self._pieces.pop(piece, None) is None:
                    self._remembered += len(piece) + ENTRY_CHARACTERS
                self._pieces[piece] = ids
            while self._remembered > REMEMBERED_CHARACTERS:
                self._remembered -= len(self._pieces.popitem(last=False)[0]) + ENTRY_CHARACTERS
        tokens: list[int] = []
        for piece in pieces:
            tokens += known[piece]
        return tokens

    def decode(self, ids: list[int], keep: frozenset[int] = frozenset()) -> str:
        """Leaves out special tokens, other than those in `keep`."""
        if not self:
            return ""
        shown = [token for token in ids if token not in self._special or token in keep]
        return self.vocabulary.decode(shown)

    def added_in(self, texts: Iterable[str]) -> frozenset[int]:
        return frozenset(self.added[found] for text in texts for found in self.added_pattern.findall(text))

    def token_bytes(self, token: int) -> bytes:
        added = self._added_tokens.get(token)
        return str(added.content).encode() if added else self.guidance.decode_bytes([token])

    def defuse(self, text: str) -> str:
        """Text in which control markers, such as `<|im_end|>` or `<tool_call>`, encode as ordinary characters."""
        cuts = [0]
        while found := self._marker_pattern.search(text, cuts[-1]):
            cuts.append(found.start() + 1)
        if len(cuts) == 1:
            return text
        defused = BREAK.join(text[start:end] for start, end in pairwise([*cuts, len(text)]))
        self._check_defused(text, defused)
        return defused

    def _check_defused(self, text: str, defused: str) -> None:
        """A one-character marker cannot be broken, nor one that the tokenizer matches after normalizing."""
        for token in map(self._added_tokens.get, set(self.encode_chat(defused))):
            if token and token.content in self._markers and token.content in text:
                raise RequestError(
                    f"a message contains {token.content}, which this tokenizer can only read as a control token. "
                    "Remove it from the text."
                )
