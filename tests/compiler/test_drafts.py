"""Draft models and heads in an artifact."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from checkpoints import edit_tensors
from drafting import always_draft, nearly_best, together
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

import tscompile
from tscompile.errors import BuildError
from tscompile.training import _Products, train_draft
from tscompile.training.head import Head
from tsrun.speculation import planner

ON_RANKS = [
    ("host", 1),
    ("h100", 1),
    *(pytest.param(*on, marks=pytest.mark.slow) for on in (("emulated", 1), ("host", 2))),
]


@pytest.mark.parametrize(("target", "tp"), ON_RANKS)
def test_a_draft_model_guesses_its_own_greedy_tokens(checkpoint, load, target, tp):
    """The two differ in dtype, heads and layers, and the prompts span pages."""
    small, count = checkpoint("llama"), 5 if target == "emulated" else 20
    model = load(checkpoint("qwen3"), target, max_context=64 if target == "emulated" else 256, draft=small, tp=tp)
    prompts = [tiny.tokens(3)] if target == "emulated" else [tiny.tokens(3), tiny.tokens(120, 1)]
    plain, made = together(model, prompts, max_tokens=count, speculate=False), always_draft(model, 3)
    assert together(model, prompts, max_tokens=count) == plain
    reference = transformers.AutoModelForCausalLM.from_pretrained(small, dtype=torch.float32)
    assert max(len(guesses) for _, guesses in made) >= 2
    for tokens, guesses in made:
        assert nearly_best(reference(torch.tensor([tokens + guesses[:-1]])).logits[0, -len(guesses) :], guesses)


@pytest.mark.parametrize("target", ["host", "h100"])
def test_a_model_that_drafts_for_itself_is_accepted_from_the_cache_too(checkpoint, load, target):
    folder, options = checkpoint("qwen3"), {"max_tokens": 30, "prefix_cache": True}
    model, prompt = load(folder, target, max_context=256, draft=folder), tiny.tokens(140)
    totals, _ = model.engine.scheduler.totals, always_draft(model, planner.LONGEST_DRAFT)
    (plain,) = together(model, [prompt], speculate=False, **options)  # leaves the draft's part of its pages empty
    for _ in range(2):
        assert together(model, [prompt], **options) == [plain]
    assert totals.cached_tokens > 256
    assert totals.accepted_tokens > 0.9 * totals.drafted_tokens > 40


def save_with_head(folder):
    """DeepSeek V3, with its last layer stored as the one for multi-token prediction. Gives both in transformers."""
    whole = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(folder, "deepseek_v3", num_hidden_layers=3))
    layers, config = whole.model.layers, whole.config
    head = MtpLayer(config, type(layers[2]), type(whole.model.norm), 2)
    for parameter in head.parameters():
        parameter.data.normal_(parameter.ndim == 1, parameter.shape[-1] ** -0.5)
    head.mtp_block = layers.pop(2)
    names = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "shared_head.norm": "post_norm"}
    extra = {f"model.layers.2.{name}.weight": getattr(head, part).weight.data for name, part in names.items()}
    extra["model.layers.2.shared_head.head.weight"] = whole.lm_head.weight.data.clone()
    edit_tensors(folder, lambda tensors: tensors | extra)
    config.num_hidden_layers = 2
    config.save_pretrained(folder)
    return whole, head


@pytest.mark.parametrize(("target", "tp"), ON_RANKS)
@torch.no_grad()
def test_a_checkpoints_own_head_guesses_as_in_transformers(tmp_path, load, target, tp, caplog):
    reference, head = save_with_head(tmp_path)
    model, emulated = (
        load(tmp_path, target, tp=tp, max_context=64 if target == "emulated" else 256),
        target == "emulated",
    )
    assert "Skipped" not in caplog.text
    prompts, count = ([tiny.tokens(3)], 5) if emulated else ([tiny.tokens(3), tiny.tokens(125, 1)], 10)
    plain, made = together(model, prompts, max_tokens=count, speculate=False), always_draft(model, 3)
    assert together(model, prompts, max_tokens=count) == plain
    assert max(len(guesses) for _, guesses in made) >= 2
    for tokens, guesses in made:
        hidden = reference.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for depth, guess in enumerate(guesses):
            embedded = reference.model.embed_tokens(torch.tensor([tokens[1:] + guesses[:depth]]))
            positions = torch.arange(1, hidden.shape[1] + 1)[None]
            last = head(embedded, hidden, reference.model.rotary_emb(hidden, positions), None, positions, None)[:, -1:]
            assert nearly_best(reference.lm_head(last)[0], [guess])
            hidden = torch.cat([hidden, last], 1)


def test_a_draft_with_other_tokens_is_refused(checkpoint, tmp_path):
    with pytest.raises(BuildError, match="does not have the model's tokenizer"):
        tscompile.build(
            checkpoint("qwen3"), tmp_path / "m.tsa", draft=checkpoint("qwen3", vocab_size=9001, num_hidden_layers=1)
        )


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory, smol):
    folder = tiny.save(tmp_path_factory.mktemp("chat"), "qwen3", vocab_size=49152, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(smol, name), folder / name)
    return folder


def transcript(number):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "北京"}'}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    messages = [{"role": "user", "content": "Is it warm?"}, reply, {"role": "tool", "content": f"{number} degrees"}]
    return json.dumps({"messages": messages}, ensure_ascii=False)


@torch.no_grad()
def test_a_trained_head_learns_and_runs_as_it_was_trained(chat_model, checkpoint, load, tmp_path):
    (tmp_path / "t.jsonl").write_text("\r\n".join(map(transcript, range(5))) + "\r\n\r\n", "utf-8-sig")
    with torch.enable_grad():
        trained = train_draft(chat_model, tmp_path / "t.jsonl", tmp_path / "head", epochs=30)
    assert (trained.transcripts, trained.held_out) == (4, 1)
    assert trained.acceptance == sorted(trained.acceptance, reverse=True) > [0.2]  # the reply is the same in all

    reference, head = transformers.AutoModelForCausalLM.from_pretrained(chat_model), Head(48)
    stored = load_file(trained.path / "model.safetensors")
    for parameter, name in zip(head.parameters(), head.tensors(), strict=True):
        parameter.copy_(stored[name])
    model = load(chat_model, max_context=64, draft=trained.path)
    made = always_draft(model, 3)
    together(model, [tiny.tokens(9)], max_tokens=8)
    assert made
    for tokens, guesses in made:
        ids = torch.tensor(tokens + guesses[:-1])
        hidden = reference.model(ids[None, :-1]).last_hidden_state[0]
        states = head(reference.model.embed_tokens(ids[1:]), hidden, torch.tensor([len(tokens) - 2]), len(guesses))
        assert nearly_best(reference.lm_head(torch.cat(states)), guesses)
    with pytest.raises(BuildError, match="was trained for"):
        tscompile.build(checkpoint("qwen3"), tmp_path / "m.tsa", draft=trained.path)


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_training_multiplies_a_bf16_model_in_f32_and_leaves_it_in_bf16(bias):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32, bias, dtype=torch.bfloat16), torch.randn(5, 64, dtype=torch.bfloat16)
    with _Products(torch.float32):
        found = layer(x)
    assert found.dtype == layer.weight.dtype == torch.bfloat16
    assert torch.equal(found, layer.float()(x.float()).bfloat16())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (transcript(0) + "\n" + transcript(0), "too few different"),
        (transcript(0) + '\n{"messages": [', "line 2 .* is not a transcript"),
        ('{"prompt": "a"}', "line 1 .* has no messages"),
        ('{"messages": [{"content": "a"}]}', "line 1 .* has no role"),
    ],
)
def test_bad_transcripts_are_refused(chat_model, tmp_path, text, message):
    (tmp_path / "t.jsonl").write_text(text, "utf-8")
    with pytest.raises(BuildError, match=message):
        train_draft(chat_model, tmp_path / "t.jsonl", tmp_path / "head")
    with pytest.raises(BuildError, match="cannot write"):
        train_draft(chat_model, tmp_path / "t.jsonl", chat_model)


def test_a_draft_that_cannot_pay_reads_nothing(checkpoint, load, monkeypatch):
    """A model is no cheaper than itself."""
    model, steps = load(checkpoint("qwen3"), draft=checkpoint("qwen3")), []
    submit = model.engine.device.submit
    monkeypatch.setattr(model.engine.device, "submit", lambda step: steps.append(step) or submit(step))
    model.generate(tiny.tokens(100), max_tokens=8, ignore_eos=True)
    assert len(steps) > 1 and not any(step.drafts for step in steps)
