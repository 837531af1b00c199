"""Tokenizers in each form, stop tokens and templates, as the front end reads them."""

import base64
import codecs
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import transformers
from checkpoints import edited
from tokenizers import Tokenizer, models, processors

from tscompile import BuildError
from tscompile.checkpoint.config import Config
from tscompile.checkpoint.conversion import KIMI_SPLIT
from tscompile.checkpoint.text import read_text
from tscompile.verify import SAMPLE
from tsrun.text.template import ChatTemplate

TEXT = "hello world 你好, it's 12345  items\n\n🫠 " + SAMPLE.read_text("utf-8")[:400]
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write(folder, **files):
    for stem, value in files.items():
        text = json.dumps(value, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        (folder / f"{stem}.json").write_bytes(codecs.BOM_UTF8 + text.encode())


def read(folder, model_type="llama", vocabulary=60000, **config):
    return read_text(folder, Config({"model_type": model_type, **config}), vocabulary)


def encode(folder, model_type, text=TEXT):
    tokenizer = Tokenizer.from_str(read(folder, model_type).tokenizer.decode())
    ids = tokenizer.encode(text).ids
    assert tokenizer.decode(ids, skip_special_tokens=False).endswith(text)
    return ids


@pytest.fixture(scope="module")
def original(smol):
    return Tokenizer.from_file(f"{smol}/tokenizer.json")


def test_vocabulary_and_merges(hub, tmp_path):
    original = Tokenizer.from_file(f"{hub('openai-community/gpt2')}/tokenizer.json")
    original.model.save(str(tmp_path))
    write(tmp_path, vocab=original.get_vocab(), tokenizer_config={"merges_file": "/elsewhere/merges.txt"})
    merges = tmp_path / "merges.txt"
    merges.write_bytes(codecs.BOM_UTF8 + merges.read_bytes().replace(b"\n", b"\r\n"))
    assert encode(tmp_path, "gpt2", TEXT + "<|endoftext|>") == original.encode(TEXT + "<|endoftext|>").ids
    merges.unlink()
    with pytest.raises(BuildError, match=r"merges.txt is missing"):
        read(tmp_path, "gpt2")


@pytest.mark.parametrize(
    ("family", "tokenizer_class"), [("llama", "Llama"), ("phi3", "Llama"), ("gemma3_text", "Gemma")]
)
def test_sentencepiece(tmp_path, family, tokenizer_class):
    settings = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "add_dummy_prefix": tokenizer_class == "Llama", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=SAMPLE, model_prefix=tmp_path / "tokenizer", **settings)
    ends = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    write(tmp_path, tokenizer_config={"tokenizer_class": f"{tokenizer_class}Tokenizer", **ends})
    expected = sentencepiece.SentencePieceProcessor(str(path := tmp_path / "tokenizer.model"))
    assert encode(tmp_path, family) == expected.encode(TEXT, add_bos=True)
    assert read(tmp_path, family).eos_ids == [2]
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(BuildError, match=r"cannot convert .*tokenizer.model"):
        read(tmp_path, family)


def test_tiktoken(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [
        b"12",
        b"123",
        b"he",
        b"ll",
        b"hell",
        b" t",
        b" the",
        b"\xe4\xbd",
    ]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items())
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    added = {"266": {"content": "<|end|>", "special": True}}
    write(tmp_path, tokenizer_config={"added_tokens_decoder": added, "eos_token": "<|end|>"})
    for family, split in (("qwen2", QWEN_SPLIT), ("llama", QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))):
        expected = tiktoken.Encoding("t", pat_str=split, mergeable_ranks=ranks, special_tokens={"<|end|>": 266})
        assert encode(tmp_path, family, TEXT + "<|end|>") == expected.encode(TEXT + "<|end|>", allowed_special="all")
    assert read(tmp_path).eos_ids == [266]
    (tmp_path / "tokenizer.model").rename(tmp_path / "tiktoken.model")
    write(tmp_path, tokenizer_config={"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}})
    expected, text = (
        tiktoken.Encoding("k", pat_str=KIMI_SPLIT, mergeable_ranks=ranks, special_tokens={}),
        f"a t你the {TEXT}",
    )
    assert encode(tmp_path, "kimi_k25", text) == expected.encode(text)
    write(tmp_path, tokenizer_config={"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}})
    with pytest.raises(BuildError, match="own code is never run"):
        read(tmp_path)


def test_tokenizer_json_outranks_the_named_class(smol, original, tmp_path):
    write(tmp_path, tokenizer=json.loads(original.to_str()), tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"})
    assert encode(tmp_path, "llama") == original.encode(TEXT).ids
    assert read(tmp_path, vocabulary=50000).sampled_vocabulary == 49152
    (tmp_path / "tokenizer.json").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BuildError, match=r"tokenizer.json is a Git LFS pointer"):
        read(tmp_path)


def test_stop_tokens_are_the_union(smol, tmp_path):
    shutil.copy(Path(smol, "tokenizer.json"), tmp_path)
    write(tmp_path, generation_config={"eos_token_id": [7, 8]}, tokenizer_config={"eos_token": "<|im_end|>"})
    assert read(tmp_path, eos_token_id=5).eos_ids == [2, 5, 7, 8]
    assert read(tmp_path, eos_token_id=None).eos_ids == [2, 7, 8]


def test_which_template_wins(tmp_path):
    assert read(tmp_path).chat["template"] is None
    named = [{"name": "rag", "template": "documents"}, {"name": "default", "template": "默认"}]
    write(tmp_path, tokenizer_config={"chat_template": named})
    assert read(tmp_path).chat["template"] == "默认"
    (tmp_path / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + "文件\r\n二".encode())
    assert read(tmp_path).chat["template"] == "文件\n二"


@pytest.mark.parametrize("in_files", [False, True])
def test_a_second_template_serves_conversations_with_tools(smol, tmp_path, in_files):
    theirs = transformers.AutoTokenizer.from_pretrained(smol)
    macro = "  {% macro show(tool) %}<{{ tool.name }}>{% endmacro %}\n"
    theirs.chat_template = {
        "default": "\n{{ messages[0].content }}\n  ",
        "tool_use": macro + "{% for tool in tools %}{{ show(tool) }}{% endfor %}<tool_call>\n\n",
    }
    theirs.save_pretrained(tmp_path, save_jinja_files=in_files)
    ours, asked = ChatTemplate(read(tmp_path).chat), [{"role": "user", "content": "天气"}]
    for tools in (None, [{"name": "查询"}]):
        assert ours.render(asked, str, tools) == theirs.apply_chat_template(asked, tools, tokenize=False)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert ours.render([*asked, {"role": "assistant", "tool_calls": [call]}], str) == "<tool_call>\n"


def test_padding_rows_bos_and_tool_arguments_in_a_built_model(checkpoint, tmp_path, load):
    characters = [chr(code) for code in range(32, 127)]
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(characters)}, []))
    tokenizer.add_special_tokens(["<s>"])
    bos = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    template = "{{ bos_token }}{% for m in messages if m.tool_calls %}"
    template += "{{ m.tool_calls[0].function.arguments.n }}{% endfor %}"
    settings = {"bos_token": "<s>", "chat_template": template}
    write(edited(checkpoint, tmp_path, "qwen3"), tokenizer=json.loads(tokenizer.to_str()), tokenizer_config=settings)
    model, seven = load(tmp_path, max_context=64), characters.index("7")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"n": 7}'}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "ok"}]
    assert model.tokenize("7") == model.tokenize([{"role": "user", "content": "go"}, *turns]) == [bos, seven]
    assert max(model.generate("7", max_tokens=60, temperature=2, seed=0, ignore_eos=True).token_ids) <= bos
    assert model.tokenizer.decode([seven, 300]) == "7"
