"""Settings and tensors: each is honoured as transformers does, or refused by name."""

import json
import random

import published
import pytest
import tiny
import torch
import transformers
from checkpoints import assert_matches, edit_tensors, edited, last_logits

from tscompile import BuildError
from tscompile.frontend import read_source
from tscompile.source_model import reference_logits

FACTORS = {"short_factor": [1 + i / 9 for i in range(16)], "long_factor": [2 + i for i in range(16)]}
LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 2.0},
        YARN,
        YARN | {"attention_factor": 1.3, "beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.5},
        {"rope_type": "longrope", "original_max_position_embeddings": 128, **FACTORS},
    ],
)
def test_rope_scalings_in_the_older_spelling(checkpoint, tmp_path, scaling):
    assert_matches(edited(checkpoint, tmp_path, "llama", ["rope_parameters"], rope_theta=777.0, rope_scaling=scaling))


def test_a_long_context_selects_the_long_factors(checkpoint, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, **FACTORS}
    folder = edited(checkpoint, tmp_path, "llama", rope_parameters=rope)
    assert read_source(folder, None, False).info["max_context"] == 64
    assert_matches(folder, max_context=200)


@pytest.mark.parametrize(
    ("name", "drop", "changes"),
    [
        ("qwen2", ["layer_types"], {}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("qwen2", [], {"layer_types": ["sliding_attention", "full_attention"]}),
        ("mistral", [], {"sliding_window": None}),
        ("gemma3", ["tie_word_embeddings", "query_pre_attn_scalar", "hidden_activation"], {}),
        ("gemma3", ["layer_types", "rope_parameters"], {"sliding_window_pattern": 2}),
        ("gemma3", ["rope_parameters"], {"rope_theta": 5e3, "rope_local_base_freq": 50, "rope_scaling": LINEAR}),
        ("phi3", ["sliding_window", "rms_norm_eps"], {}),
        ("gpt2", ["tie_word_embeddings"], {"scale_attn_weights": False, "activation_function": "gelu"}),
    ],
)
def test_windows_and_defaults(checkpoint, tmp_path, name, drop, changes):
    assert_matches(edited(checkpoint, tmp_path, name, drop, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, 'model_type is "bert"'),
        ({"architectures": ["MiniMaxM2ForCausalLM"]}, "architectures"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "48"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}}, "alpha"),
        ({"rope_parameters": None, "rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"mlp_bias": False}, "does not use, such as model.layers.0.mlp.down_proj.bias"),
        ({"intermediate_size": 76}, r"gate_proj.weight has shape \[75, 48\]"),
    ],
)
def test_refusals_name_the_cause(checkpoint, tmp_path, changes, message):
    with pytest.raises(BuildError, match=message):
        read_source(edited(checkpoint, tmp_path, "llama", **changes), None, False)


def test_a_tied_head_may_be_stored_only_if_equal(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path, "llama")
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert_matches(folder)
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"] * 2})
    with pytest.raises(BuildError, match="different values"):
        read_source(folder, None, False)


def test_shards(checkpoint, tmp_path):
    folder, ids = tiny.save(tmp_path, "qwen3", shard_size="100KB"), tiny.tokens(9)
    assert torch.equal(last_logits(folder, ids), last_logits(checkpoint("qwen3"), ids))
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(BuildError, match=f"{shard.name} is truncated"):
        read_source(folder, None, False)


@pytest.mark.parametrize("name", ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"])
def test_gemma_settings_that_are_not_implemented(checkpoint, tmp_path, name):
    with pytest.raises(BuildError, match=name):
        read_source(edited(checkpoint, tmp_path, "gemma3", **{name: 30.0}), None, False)


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_phi3_has_one_rope_table_and_says_which(checkpoint, tmp_path, caplog, kind):
    scaling = {"type": kind, **{name: factors[:6] for name, factors in FACTORS.items()}}
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    changes = {"rope_scaling": scaling, "original_max_position_embeddings": 64, "auto_map": code}
    folder, ids = edited(checkpoint, tmp_path, "phi3", ["rope_parameters"], **changes), tiny.tokens(100)
    short, long = last_logits(folder, ids[:60]), last_logits(folder, ids, 200)
    assert ["uses short_factor" in message for message in caplog.messages if "RoPE" in message] == [True, False]
    changes["rope_scaling"] = scaling | {"type": "longrope"}
    edited(checkpoint, tmp_path, "phi3", ["rope_parameters"], **changes)
    assert tiny.error(short, reference_logits(folder, ids[:60])[-1]) < 1e-5
    assert tiny.error(long, reference_logits(folder, ids)[-1]) < 1e-5


def test_gemma_with_a_vision_model_nests_its_settings_and_tensors(tmp_path, caplog):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=tiny.MODELS["gemma3"][2], vision_config=vision, eos_token_id=[1, 9])
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_matches(tmp_path)
    assert "tensors of the vision model" in caplog.text
    assert 9 in read_source(tmp_path, None, False).info["eos_ids"]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Gemma-3-1B-it", 999_885_952), ("Phi-3-mini-128k-instruct", 3_821_079_552), ("Qwen3-0.6B", 596_049_920)],
)
def test_real_configurations(name, parameters, caplog):
    assert read_source(published.located(name), None, True).info["parameters"] == parameters
    assert "have no effect" not in caplog.text


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31 - 1, 10**400, 0.5, 1e-300, 1e30, float("nan"), float("inf"), "", "7"]
ODD_VALUES += ["yarn", "longrope", "llama3", [], [[]], [None], ["x", 1], {}, {"type": []}, {"factor": "x"}]


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_mangled_config_gives_a_model_or_a_message(checkpoint, tmp_path, name):
    rng, original, refused = random.Random(0), (checkpoint(name) / "config.json").read_bytes(), 0
    extra = ["rope_scaling", "rope_theta", "text_config", "auto_map", "layer_types", "top_k", "quantization_config"]
    for _ in range(400):
        part = config = json.loads(original)
        while rng.random() < 0.4 and (inner := [value for value in part.values() if isinstance(value, dict)]):
            part = rng.choice(inner)
        part[rng.choice([*part, *extra])] = rng.choice(ODD_VALUES)
        data = bytearray(json.dumps(config).encode())
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / "config.json").write_bytes(data)
        try:
            read_source(tmp_path, None, True)
        except BuildError:
            refused += 1
    assert 100 < refused < 400
