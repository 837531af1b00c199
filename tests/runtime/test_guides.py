"""Grammars and logprobs on a GPU, against the same requests sampled on the host."""

import re
import shutil
from pathlib import Path

import pytest
import tiny
import tokenizers
from drafting import always_draft

import tsrun
from tscompile.verify import load_emulated
from tsrun.picker import DevicePicker, HostPicker
from tsrun.speculation.planner import Proposal

END = 256
PENALTIES = {"repetition_penalty": 0.7, "frequency_penalty": 0.9}
REQUESTS = [
    {"regex": "[a-f]=[0-9]", "logprobs": 2} | PENALTIES,
    {"logprobs": 20, "ignore_eos": True},
    {"regex": "[a-z]{2,9}(, and then [0-9]{3}){4}"},
    {"ignore_eos": True} | PENALTIES,
    {"json_schema": {"properties": {"name": {"type": "string", "maxLength": 9}}, "required": ["name"]}},
    {"regex": "(yes|no)(, (yes|no)){5}", "top_k": 20},
]
TARGETS = ["h100", pytest.param("emulated", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """A tiny model with a token for each byte."""
    folder = shutil.copytree(
        checkpoint("qwen3", num_hidden_layers=1, eos_token_id=END), tmp_path_factory.mktemp("m") / "m"
    )
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    library = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(alphabet)}, []))
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = tokenizers.decoders.ByteLevel()
    library.add_special_tokens(["<end>", *(f"<unused{n}>" for n in range(END + 1, 301))])
    library.save(str(folder / "tokenizer.json"))
    return folder


def answer(model, requests, **options):
    options = {"temperature": 0, "prefix_cache": False, "speculate": False} | options
    sequences = [model.request(tiny.tokens(2, n), options | more).sequence for n, more in enumerate(requests)]
    for sequence in sequences:
        model.engine.add(sequence)
    for sequence in sequences:
        list(model.engine.tokens(sequence))
    return sequences


def on_host(model, requests, **options):
    model.engine.device.takes_guides = False
    sequences = answer(model, requests, **options)
    model.engine.device.takes_guides = True
    assert isinstance(sequences[0].picker, HostPicker)
    return sequences


def assert_same(found, expected, tolerance):
    assert isinstance(found[0].picker, DevicePicker)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.generated, ours.finish_reason) == (theirs.generated, theirs.finish_reason)
        for a, b in zip(*(s.picker.logprobs if s.picker else [] for s in (ours, theirs)), strict=True):
            assert a.token_id == b.token_id
            assert [a.logprob, *dict(a.top).values()] == pytest.approx(
                [b.logprob, *dict(b.top).values()], abs=tolerance
            )


def sized(target):
    return (REQUESTS, 60) if target == "h100" else (REQUESTS[:2], 5)


@pytest.mark.parametrize("target", ["h100", "emulated"])
def test_the_next_step_is_queued_before_a_grammars_token_is_known(folder, load, target):
    model, fed = load(folder, target, max_context=64), []
    forward = model.engine.device.forward
    model.engine.device.forward = lambda step: (fed.append(step.tokens[0] < 0), forward(step))
    reply = model.generate([1], regex="[a-f][0-9]", logprobs=1, temperature=1, max_tokens=3, speculate=False)
    assert re.fullmatch("[a-f][0-9]", reply.text)
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids
    assert (reply.finish_reason, fed) == ("stop", [False, True, True])


@pytest.mark.parametrize("target", TARGETS)
def test_replies_are_those_of_the_host_with_or_without_drafts(folder, load, target):
    model, (requests, count) = load(folder, target, max_context=64), sized(target)
    expected = on_host(model, requests, max_tokens=count)
    assert_same(answer(model, requests, max_tokens=count), expected, 0.05)
    if target == "h100":
        assert_same(answer(model, requests, max_tokens=count, speculate=True), expected, 0.05)
        biased = [*requests, {"logit_bias": {5: 100}}]
        *others, last = answer(model, biased, max_tokens=count)
        assert last.generated == [5] * count
        assert_same(others, expected, 0.05)
    replies = {tuple(sequence.prompt): sequence.generated for sequence in expected}

    def propose(streams, room):
        """Every fifth guess is wrong, and no grammar allows it."""
        guesses = {s: [t if at % 5 != 3 else 200 for at, t in enumerate(replies[tuple(s.prompt)])] for s in streams}
        drafts = {s: guesses[s][len(s.generated) : s.max_tokens - 1][:4] for s in streams}
        return Proposal({sequence: draft for sequence, draft in drafts.items() if draft})

    totals, model.engine.speculator.propose = model.engine.scheduler.totals, propose
    totals.accepted_tokens = totals.drafted_tokens = 0
    assert_same(answer(model, requests, max_tokens=count, speculate=True), expected, 0.05)
    assert 0 < totals.accepted_tokens < totals.drafted_tokens


@pytest.mark.parametrize("target", TARGETS)
def test_a_draft_models_guesses_get_masks(folder, load, target):
    model, (requests, count) = load(folder, target, max_context=64, draft=folder), sized(target)
    expected, made = on_host(model, requests, max_tokens=min(count, 50)), always_draft(model, 3)
    assert_same(answer(model, requests, max_tokens=min(count, 50), speculate=True), expected, 0.05)
    assert made
    assert model.engine.scheduler.totals.accepted_tokens


@pytest.mark.slow
def test_ranks_take_guides(folder, load):
    model = load(folder, "emulated", max_context=64, tp=2)
    assert_same(answer(model, REQUESTS[:1], max_tokens=3), on_host(model, REQUESTS[:1], max_tokens=3), 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_an_empty_mask_fails_only_its_own_request(folder, load, target):
    model = load(folder, target, max_context=64)
    stuck, other = (model.request([1], {"regex": "(?s:.*)", "max_tokens": 2, "top_k": 2}).sequence for _ in range(2))
    stuck.picker.matcher._with_ends = lambda bits: bytearray(len(bits))
    for sequence in (stuck, other):
        model.engine.add(sequence)
    with pytest.raises(tsrun.RequestError, match="the grammar allows none"):
        list(model.engine.tokens(stuck))
    assert list(model.engine.tokens(other))


@pytest.mark.slow
def test_an_artifact_of_the_first_release_is_sampled_on_the_host():
    with load_emulated(Path(__file__).parents[1] / "fixtures/format-1/h100.tsa") as model:
        (entry,) = model.generate([1], max_tokens=1, temperature=0, logprobs=1).logprobs
        assert entry.top == [(model.logits([1])[0].argmax(), entry.logprob)]


def test_the_guided_samplers_memory_is_taken_only_when_it_is_used(checkpoint, load, monkeypatch):
    device = load(
        checkpoint("qwen3", num_hidden_layers=1, vocab_size=9000), "emulated h100", max_context=16
    ).engine.device
    arena, bucket, taken = device.addresses["arena"], device.plan["buckets"][1], []
    monkeypatch.setattr(device.driver, "commit", lambda address, size: address == arena and taken.append(size))

    def last_offset(launches):
        return max(offset for launch in launches for region, offset, *_ in launch["arguments"] if region == "arena")

    device.record(bucket)
    assert last_offset(bucket["launches"]) < max(taken) < last_offset(bucket["guided"]["launches"])
    device._halve(bucket)
    assert max(taken) == bucket["arena_bytes"]
