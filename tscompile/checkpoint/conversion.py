"""Converts vocabulary and merges, SentencePiece and tiktoken files to the form of `tokenizer.json`."""

import base64
import codecs
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from tscompile.checkpoint.config import Config
from tscompile.checkpoint.files import brief, whole
from tscompile.errors import CheckpointError

VOCABULARIES = ("vocab.json", "tokenizer.model", "tiktoken.model", "qwen.tiktoken")
OTHER_FORMS = (*VOCABULARIES, "merges.txt", "added_tokens.json")
TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")

# A tiktoken file does not say how text is split before merging, so that comes from the family.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CASED = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT = "|".join(
    [
        *(r"\p{Han}+", _CASED % f"{_UPPER}*{_LOWER}+", _CASED % f"{_UPPER}+{_LOWER}*"),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
KIMI_CODE = "tokenization_kimi.TikTokenTokenizer"  # it is tiktoken with that rule
SPLITS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "llama": _WORDS % r"\p{N}{1,3}",
    "qwen2": _WORDS % r"\p{N}",
    "qwen3": _WORDS % r"\p{N}",
}


def _from_tiktoken(path: Path, split: str, settings: Config) -> Any:
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    added = {int(number): token["content"] for number, token in settings.section("added_tokens_decoder").items()}
    numbers = range(len(ranks), min(max(added, default=0) + 1, 2 * len(ranks) + len(added)))
    extra = [added.get(number, f"<|reserved_token_{number}|>") for number in numbers]
    converter = TikTokenConverter(pattern=split, extra_special_tokens=extra)
    converter.load_tiktoken_bpe = lambda _: ranks  # tiktoken's own loader caches by path, and would miss an edit
    ends = ("bos_token", "eos_token", "add_bos_token", "add_eos_token")
    values = {name: value for name in ends if (value := settings.get(name))}
    values = {name: value["content"] if isinstance(value, dict) else value for name, value in values.items()}
    return PreTrainedTokenizerFast(tokenizer_object=converter.converted(), **values)


def _by_transformers(folder: Path, model_type: object, settings: Config) -> Any:
    """transformers sees a copy of the files, with no setting that could lead it to another path."""
    from transformers import AutoTokenizer

    kept = {name: value for name, value in settings.values.items() if not re.search("_files?$|^vocab$|^merges$", name)}
    with tempfile.TemporaryDirectory() as copy:
        for name in (*OTHER_FORMS, "special_tokens_map.json"):
            if (folder / name).exists():
                Path(copy, name).write_bytes(whole(folder / name).read_bytes().removeprefix(codecs.BOM_UTF8))
        Path(copy, "tokenizer_config.json").write_text(json.dumps(kept), "utf-8")
        Path(copy, "config.json").write_text(json.dumps({"model_type": model_type}), "utf-8")
        return AutoTokenizer.from_pretrained(copy, trust_remote_code=False)


def convert_tokenizer(folder: Path, config: Config, settings: Config) -> tuple[Path, dict[str, Any]] | None:
    """The file that holds the vocabulary, and the tokenizer's description; or None if there is no such file."""
    path = next((whole(folder / name) for name in VOCABULARIES if (folder / name).exists()), None)
    if path is None:
        return None
    is_kimi = path.name == "tiktoken.model" and KIMI_CODE in str(settings.get("auto_map"))
    if settings.get("auto_map") and not is_kimi:
        settings.refuse("auto_map", "a tokenizer's own code is never run. Add a tokenizer.json to the checkpoint")
    if path.name == "vocab.json":
        whole(folder / "merges.txt")
    split = None
    if TIKTOKEN_LINE.match(path.read_bytes()):
        split = KIMI_SPLIT if is_kimi else config.choice("model_type", SPLITS)
    try:
        model_type = config.get("model_type")
        tokenizer = _from_tiktoken(path, split, settings) if split else _by_transformers(folder, model_type, settings)
        description: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception as error:  # from any of several libraries
        raise CheckpointError(
            f"cannot convert {path}: {brief(error)} Download it again, or add a tokenizer.json to the checkpoint."
        ) from None
    if len(description["model"]["vocab"]) <= len(description["added_tokens"]):
        settings.refuse("tokenizer_class", f"that class does not read {path.name}. Name the class that does")
    return path, description
