"""Settings and tensors: each is honoured as transformers does, or refused by name."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from tscompile import BuildError
from tscompile.frontend import read_source
from tscompile.ir.reference import Evaluator
from tscompile.verify import reference_logits
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

FACTORS = {"short_factor": [1 + i / 9 for i in range(16)], "long_factor": [2 + i for i in range(16)]}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def edited(checkpoint, tmp_path, name, drop=(), **changes):
    shutil.copytree(checkpoint(name), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))
    return tmp_path


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def last_logits(folder, ids, max_context=None):
    source, step = read_source(folder, max_context, False), Step(128)
    step.add(ids, 0, [0])
    step.outputs.append(Output(len(ids) - 1, 0, Sampling(), 0))
    return Evaluator(source.graph, source.tensors.read)(step)[0]


def assert_matches(folder, max_context=None):
    ids = tiny.tokens(100)
    assert tiny.error(last_logits(folder, ids, max_context), reference_logits(folder, ids)[-1]) < 1e-5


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
