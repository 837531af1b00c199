"""The tokenizer, chat template, stop tokens and sampling defaults of a checkpoint."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.conversion import convert_tokenizer
from tscompile.checkpoint.files import whole
from tscompile.checkpoint.source import TEMPLATE_FILES
from tscompile.errors import CheckpointError
from tsrun.errors import RequestError
from tsrun.sampling import RANGES, Sampling
from tsrun.schema import Chat
from tsrun.text.template import ChatTemplate
from tsrun.text.tokenizer import BREAK

log = logging.getLogger("tscompile")

# Settings of generation_config.json that change the text and that tsrun lacks, with the values that turn them off.
OTHER_DECODING = {
    **{"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0},
    **{"penalty_alpha": 0, "guidance_scale": 1, "min_length": 0, "min_new_tokens": 0, "stop_strings": []},
    **{"bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": []},
    **{"forced_bos_token_id": None, "forced_eos_token_id": None, "top_h": None},
    **{"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": None},
    **{"force_words_ids": [], "constraints": [], "dola_layers": None, "watermarking_config": None},
    "token_healing": False,
}
IF_TOOLS = "{% if tools or messages | selectattr('tool_calls') | list %}{% set tools = tools or [] %}\n"
ELSE, END = "{%+ else %}\n", "{%+ endif %}"


@dataclass(frozen=True)
class Text:
    tokenizer: bytes | None
    sampled_vocabulary: int  # the model's rows past the tokenizer's last token are padding
    eos_ids: list[int]
    sampling: dict[str, Any]
    chat: Chat


def _optional(path: Path) -> Config:
    return Config(read_json(path) if path.exists() else {}, path.name)


def _tokenizer(path: Path, description: dict[str, Any], settings: Config) -> Any:
    description = description | {"truncation": None, "padding": None}
    try:
        if description.get("normalizer") is None:  # the flag changes nothing then, and markers must match unnormalized
            for token in description.get("added_tokens", []):
                token["normalized"] = False
        tokenizer = Tokenizer.from_str(json.dumps(description))
        for number, token in sorted((int(n), token) for n, token in settings.section("added_tokens_decoder").items()):
            if number == tokenizer.get_vocab_size() and tokenizer.token_to_id(token["content"]) is None:
                tokenizer.add_tokens([AddedToken(**token)])
    except Exception as error:  # tokenizers raises plain Exception
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}. Download it again.") from None
    own = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
    return tokenizer


def _named_templates(folder: Path, settings: Config) -> dict[str, Any]:
    """As in transformers, files outrank the settings."""
    templates = {}
    for name, path in ((name, folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()):
        try:
            templates[name] = whole(path).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise CheckpointError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    given = settings.get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        return templates or {str(entry.get("name")): entry.get("template") for entry in given}
    return templates or {"default": given}


def _template(folder: Path, settings: Config) -> str | None:
    """A checkpoint's second template, for conversations with tools, becomes a branch of the first."""
    templates = _named_templates(folder, settings)
    usual, for_tools = templates.get("default"), templates.get("tool_use")
    if not (isinstance(usual, str | None) and isinstance(for_tools, str | None)):
        settings.refuse("chat_template", "it must be a template, or a list of named ones")
    if usual is None or for_tools is None:
        return usual
    return "".join([IF_TOOLS, for_tools.removesuffix("\n"), ELSE, usual.removesuffix("\n"), END])  # as Jinja drops it


def _chat(folder: Path, settings: Config) -> Chat:
    template = _template(folder, settings)
    named = {**_optional(folder / "special_tokens_map.json").values, **{k: v for k, v in settings.values.items() if v}}
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    variables = {name: value for name, value in tokens.items() if name.endswith("_token") and isinstance(value, str)}
    chat = Chat(template=template, variables=variables)
    if template is not None:
        try:
            ChatTemplate(chat)
        except RequestError as error:
            raise CheckpointError(str(error)) from None
    return chat


def _eos_ids(config: Config) -> list[int]:
    value = config.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        config.refuse("eos_token_id", "it must be a token id or a list of them")
    return ids


def _sampling(generation: Config) -> dict[str, Any]:
    """As in transformers, a checkpoint that does not say `do_sample` is greedy."""
    generation.only(OTHER_DECODING)
    settings = {"temperature": 1.0} | {
        name: generation.get(name) for name in RANGES if generation.get(name) is not None
    }
    if not generation.flag("do_sample", False):
        settings["temperature"] = 0.0
    if settings.get("top_k") == -1:  # vLLM's spelling of "off"
        del settings["top_k"]
    try:
        Sampling(**settings)  # type: ignore[arg-type]
    except (RequestError, OverflowError) as error:
        raise CheckpointError(f"in {generation.origin}, {error}") from None
    return settings


def read_text(folder: Path, config: Config, vocabulary: int) -> Text:
    settings, generation = _optional(folder / "tokenizer_config.json"), folder / "generation_config.json"
    defaults = _optional(generation) if generation.exists() else config
    chat, eos_ids = _chat(folder, settings), {*_eos_ids(config), *_eos_ids(defaults)}
    source = None
    path = folder / "tokenizer.json"
    if found := (path, read_json(path)) if path.exists() else convert_tokenizer(folder, config, settings):
        tokenizer = _tokenizer(*found, settings)
        source, vocabulary = tokenizer.to_str().encode(), min(vocabulary, max(tokenizer.get_vocab().values()) + 1)
        if (
            "eos_token" in chat["variables"]
            and (eos := tokenizer.token_to_id(chat["variables"]["eos_token"])) is not None
        ):
            eos_ids.add(eos)
    else:
        log.warning("The checkpoint has no tokenizer, so the artifact takes only token ids.")
    return Text(source, vocabulary, sorted(eos_ids), _sampling(defaults), chat)
