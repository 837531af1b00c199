"""One step of the model: tokens from several sequences, as the block of 32-bit words that kernels read."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import NamedTuple

from tsrun.sampling import MOST_LOGPROBS, Sampling

COUNTS = ("tokens", "outputs", "sequences", "ticket")
SEQUENCE_FIELDS = ("first_row", "count", "end", "first_page")
SAMPLING_FIELDS = ("seat", "draw", "top_k", "temperature", "top_p", "min_p", "repetition", "presence", "frequency")
SAMPLING_RECORD = struct.Struct("<3i6f")
REPORT = struct.Struct(f"<{1 + MOST_LOGPROBS}f{MOST_LOGPROBS}i")  # logprobs of the sample and the likeliest; their ids

Stop = tuple[int, list[int]]  # a position, and the pages of the recurrent state that the tokens before it lead to


@cache
def field_offsets(tokens: int, max_sequences: int) -> dict[str, int]:
    """The byte offset of each field in a bucket of `tokens`. The page lists come last, as their length varies."""
    sequences = min(tokens, max_sequences)
    words = {
        "counts": len(COUNTS),
        "tokens": tokens,
        "positions": tokens,
        "slots": tokens,
        "outputs": sequences,
        "sequences": sequences * len(SEQUENCE_FIELDS),
        "sampling": sequences * len(SAMPLING_FIELDS),
        "pages": 0,
    }
    offsets, offset = {}, 0
    for name, count in words.items():
        offsets[name] = offset
        offset += -(-count // 4) * 16
    return offsets | {"sinks": offset}  # a draft's step has a slot for each output ahead of its page lists


def mask_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 32) * 4


class Guide(NamedTuple):
    """What an output needs besides its sampling settings."""

    mask: bytearray | None = None  # a bit for each token, set if it is allowed
    top: int | None = None  # how many of the likeliest tokens to report with its logprob


def encode_guides(guides: list[Guide], vocabulary: int) -> bytes:
    """For each output, the word at which its mask starts and its `top`, with -1 for none. The masks follow."""
    size, words, masks = mask_bytes(vocabulary), array("i"), list[memoryview]()
    for mask, top in guides:
        words.extend((-1 if mask is None else 2 * len(guides) + len(masks) * size // 4, -1 if top is None else top))
        if mask is not None:
            masks.append(memoryview(mask)[:size])
    return b"".join([words, *masks])


@dataclass
class Output:
    """A row whose logits are wanted, and how to pick the next token from them."""

    row: int
    seat: int
    sampling: Sampling
    draw: int  # 31 random bits


@dataclass
class Step:
    page_tokens: int
    tokens: list[int] = field(default_factory=list)  # ~seat stands for the token last sampled for that seat
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # page * page_tokens + place in the page
    sequences: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    drafts: bool = False  # whether the draft model runs it

    def add(self, tokens: list[int], start: int, pages: list[int], states: Sequence[Stop] = ()) -> int:
        """Appends the tokens of one sequence from position `start`, and returns the first one's row.

        Of its recurrent `states`, the step reads the first, unless `start` is 0, and writes the others. They ascend
        from `start` to the end of the tokens, and only the last may have the pages of the first.
        """
        if states:
            positions, lists = zip(*states, strict=True)
            self.pages += reversed([len(states), *positions, *chain.from_iterable(zip(*lists, strict=True))])
        row, end, size = len(self.tokens), start + len(tokens), self.page_tokens
        self.sequences += (row, len(tokens), end, len(self.pages))
        self.tokens += tokens
        self.positions += range(start, end)
        for index in range(start // size, -(-end // size)):
            shift = (pages[index] - index) * size
            self.slots += range(max(start, index * size) + shift, min(end, (index + 1) * size) + shift)
        self.pages += pages
        return row

    def encode(self, bucket: int, max_sequences: int, ticket: int = 0) -> bytes:
        offsets = field_offsets(bucket, max_sequences)
        block = bytearray(offsets["pages"])
        fields = {
            "counts": [len(self.tokens), len(self.outputs), len(self.sequences) // len(SEQUENCE_FIELDS), ticket],
            "tokens": self.tokens,
            "positions": self.positions,
            "slots": self.slots,
            "outputs": [output.row for output in self.outputs],
            "sequences": self.sequences,
            "pages": self.pages,
        }
        for name, words in fields.items():
            block[offsets[name] : offsets[name] + 4 * len(words)] = array("i", words).tobytes()
        for index, output in enumerate(self.outputs):
            how = output.sampling
            SAMPLING_RECORD.pack_into(
                block,
                offsets["sampling"] + index * SAMPLING_RECORD.size,
                *(output.seat, output.draw, how.top_k, how.temperature, how.top_p, how.min_p),
                *(how.repetition_penalty, how.presence_penalty, how.frequency_penalty),
            )
        return bytes(block)
