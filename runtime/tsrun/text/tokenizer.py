"""The artifact's tokenizer. It loads in the background, since that is the slowest part of a start."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tsrun.artifact import Artifact
from tsrun.errors import RequestError
from tsrun.schema import TOKENIZER

# Noncharacters that keep a control marker from being matched. The normalizer, which runs next, removes them.
BREAK = "\ufdd0\ufdef\ufdd1"
MARKER_SHAPE = re.compile(r"<.+>|\[.+\]")


class Tokenizer:
    def __init__(self, artifact: Artifact) -> None:
        self._loading = None
        if TOKENIZER in artifact:
            from tokenizers import Tokenizer as Library

            source = artifact.read(TOKENIZER).decode()
            pool = ThreadPoolExecutor(1)
            self._loading = pool.submit(Library.from_str, source)
            pool.shutdown(wait=False)
        self._markers: re.Pattern[str] | None = None

    def __bool__(self) -> bool:
        return self._loading is not None

    @property
    def _library(self) -> Any:
        if self._loading is None:
            raise RequestError(
                "this artifact has no tokenizer, so it takes only token ids. "
                "For text, build from a checkpoint that has a tokenizer.json."
            )
        return self._loading.result()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}. Give UTF-8.") from None
        return list(self._library.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._library.decode(ids, skip_special_tokens=True)) if self else ""

    def defuse(self, text: str) -> str:
        """Text in which control markers, such as `<|im_end|>` or `<tool_call>`, encode as ordinary characters."""
        if self._markers is None:
            added = self._library.get_added_tokens_decoder().values()
            markers = [token.content for token in added if token.special or MARKER_SHAPE.fullmatch(token.content)]
            self._markers = re.compile(f"(?={'|'.join(map(re.escape, markers)) or '(?!)'})(.)", re.DOTALL)
        defused = self._markers.sub(rf"\1{BREAK}", text)
        if defused != text:
            self._check_defused(text, defused)
        return defused

    def _check_defused(self, text: str, defused: str) -> None:
        """A one-character marker cannot be broken, nor one that the tokenizer matches after normalizing."""
        added = self._library.get_added_tokens_decoder()
        for token in map(added.get, self.encode(defused, add_special_tokens=False)):
            marker = token and (token.special or MARKER_SHAPE.fullmatch(token.content))
            if marker and token.content in text:
                raise RequestError(
                    f"a message contains {token.content}, which this tokenizer can only read as a control token. "
                    "Remove it from the text."
                )
