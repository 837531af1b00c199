"""Reading a user's text or transcripts costs no more than the part that is used."""

import json
from types import SimpleNamespace

import pytest

from tscompile import BuildError
from tscompile.frontend import read_source
from tscompile.training.traces import read_transcripts
from tscompile.verify import sample_tokens
from tsrun.text.template import ChatTemplate


def test_verify_reads_only_the_start_of_a_text(tmp_path):
    def tokens(name):
        tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: list(text.encode()))
        return sample_tokens({"max_context": 99, "vocabulary": 256}, tokenizer, tmp_path / name, 3)

    (tmp_path / "long").write_bytes(b"\xef\xbb\xbf" + b"abcd" * 10**5 + b"\xff")
    assert tokens("long") == list(b"abc")
    (tmp_path / "gbk").write_bytes("你好".encode("gbk"))
    for name, cause in (("gbk", "is not UTF-8"), ("absent", "cannot read")):
        with pytest.raises(BuildError, match=cause):
            tokens(name)


def test_turns_past_the_context_are_not_rendered(smol, tmp_path, monkeypatch):
    turn = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "Very well."}]
    (tmp_path / "t.jsonl").write_text(json.dumps({"messages": turn * 200}))
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *arguments: rendered.append(1) or render(*arguments))
    (transcript,) = read_transcripts(tmp_path / "t.jsonl", read_source(smol, 100, True))
    assert 3 < len(transcript.replies) <= len(rendered) < 10
