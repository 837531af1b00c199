"""A partial tokenizer must give exactly what the whole one does."""

import json
import random

import published
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tscompile.quant.samples import CORPUS
from tsrun.text import vocabulary


class Members(dict):
    read = dict.__getitem__


def trained(kind):
    """In the style of SentencePiece: no word boundaries, and rare letters unknown or spelt as bytes."""
    model = models.Unigram() if kind == "unigram" else models.BPE(unk_token="<unk>", byte_fallback=kind == "bytes")
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    if kind == "unigram":
        trainer = trainers.UnigramTrainer(vocab_size=2500, special_tokens=special, unk_token="<unk>")
    else:
        trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=special, limit_alphabet=300)
    tokenizer.train_from_iterator(CORPUS.read_text("utf-8").splitlines(), trainer)
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


@pytest.mark.parametrize("kind", ["smol", "qwen", "bytes", "unknown", "unigram"])
def test_partial_and_whole_agree_with_the_library(kind, smol, monkeypatch):
    folder = published.located("Qwen2.5-0.5B-Instruct") if kind == "qwen" else smol
    original = Tokenizer.from_file(f"{folder}/tokenizer.json") if kind in ("smol", "qwen") else trained(kind)
    monkeypatch.setattr(vocabulary, "ALLOWED_PER_TOKEN", 10**9)
    stored = vocabulary.Vocabulary(Members(vocabulary.take_apart(original.to_str().encode())))
    assert stored.size == original.get_vocab_size()
    assert json.loads(stored.source()) == json.loads(original.to_str())
    corpus, rng = CORPUS.read_text("utf-8"), random.Random(0)
    oddities = ["", "<|im_end|>", "🫠龘", " " * 150, "\r\n\t", "e\u0301", "\x00", "=" * 200]
    for round in range(60):
        if round == 50:
            stored.whole()
        starts = (rng.randrange(len(corpus)) for _ in range(2))
        text = rng.choice(oddities).join(corpus[start : start + rng.randrange(200)] for start in starts)
        ids = original.encode(text).ids
        assert stored.for_texts([text]).encode(text).ids == ids
        assert stored.decode([*ids, 10**6]) == original.decode(ids, skip_special_tokens=False)
