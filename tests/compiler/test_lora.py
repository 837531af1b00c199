"""Adapters saved by PEFT give the logits that PEFT does."""

import json

import peft
import pytest
import tiny
import torch
import transformers
from checkpoints import assert_matches, last_logits

from tscompile import BuildError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, safe=True, **settings):
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe)
    return folder


@pytest.mark.parametrize(
    ("name", "tied", "settings"),
    [
        ("qwen3", False, {"target_modules": "all-linear", "safe": False}),
        ("qwen3", False, {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 20}}),
        ("qwen3", False, {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        ("qwen3", True, {"target_modules": ["embed_tokens", "o_proj"]}),
        ("qwen3", True, {"target_modules": ["lm_head"]}),
        ("gpt2", True, {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
        ("gpt2", True, {"target_modules": ["c_fc"], "lora_bias": True}),
    ],
)
def test_merging(checkpoint, tmp_path, name, tied, settings):
    base, ids = checkpoint(name, tie_word_embeddings=tied), tiny.tokens(9)
    assert_matches(base, lora=save_adapter(base, tmp_path, **settings))
    assert tiny.error(last_logits(base, ids, lora=tmp_path), last_logits(base, ids)) > 0.01


@pytest.mark.parametrize(
    "change", [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"layer_replication": [[0, 2], [0, 2]]}]
)
def test_other_methods_are_refused(checkpoint, tmp_path, change):
    path = save_adapter(checkpoint("qwen3"), tmp_path) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(BuildError, match=next(iter(change))):
        last_logits(checkpoint("qwen3"), [1], lora=tmp_path)


def test_an_adapter_needs_its_own_base(checkpoint, tmp_path):
    save_adapter(checkpoint("qwen3"), tmp_path)
    for base, message in (("llama", "does not fit"), ("gpt2", "fits no tensor")):
        with pytest.raises(BuildError, match=message):
            last_logits(checkpoint(base), [1], lora=tmp_path)
    with pytest.raises(BuildError, match=r"is an adapter.*--lora"):
        last_logits(tmp_path, [1])
