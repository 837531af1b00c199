"""Where quantization settings are found, and the settings and tensors that are refused."""

import logging
import shutil

import published
import pytest
import torch
from quantized import DOWN, FIXTURES, Q, assert_tools_values, edited, logits, opened, scheme, values, write_json

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.tensors import Safetensors
from tscompile.errors import CheckpointError
from tscompile.quant.stored import unpack


@pytest.mark.parametrize("excluded", [["lm_head"], ["model.layers.*.self_attn"], ["re:.*mlp.*"], [DOWN]])
def test_tensors_and_not_exclusion_lists_decide_what_is_quantized(tmp_path, excluded):
    def unquantize(tensors):
        del tensors[f"{DOWN}.weight_scale_inv"]
        tensors[f"{DOWN}.weight"] = values(opened(FIXTURES / "fp8-block"), f"{DOWN}.weight")

    folder = edited(tmp_path, "fp8-block", unquantize, modules_to_not_convert=excluded)
    assert opened(folder).type(f"{DOWN}.weight", (128, 128)).quantization is None
    assert torch.equal(logits(folder, [3, 4]), logits(FIXTURES / "fp8-block", [3, 4]))


@pytest.mark.parametrize(
    ("fixture", "place"),
    [
        ("gptq-v2-int8", lambda settings: {}),  # quantize_config.json
        ("gptq-v2-int8", lambda settings: {"quantization_config": {"quant_method": "gptq", "bits": 8}}),
        ("modelopt", lambda settings: {}),  # hf_quant_config.json
        ("ct-int4", lambda settings: {"text_config": {"quantization_config": settings}}),
        ("ct-int4", lambda settings: {"compression_config": settings}),
    ],
)
def test_settings_are_found_wherever_tools_put_them(tmp_path, fixture, place):
    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    write_json(tmp_path / "config.json", place(read_json(tmp_path / "config.json")["quantization_config"]))
    assert_tools_values(tmp_path)


def test_files_that_disagree_are_reported(tmp_path):
    write_json(edited(tmp_path, "gptq-act-order") / "quantize_config.json", {"group_size": 64})
    with pytest.raises(CheckpointError, match=r"group_size is 32; quantize_config\.json says 64"):
        opened(tmp_path)


def test_skips_and_unknown_settings_are_listed(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tscompile"):
        opened(edited(tmp_path, "ct-fp8", novelty=1))
    assert "k_scale" in caplog.text
    assert "input_scale" in caplog.text
    assert "have no effect: ['novelty']" in caplog.text


@pytest.mark.parametrize(
    "model",
    [
        *("DeepSeek-V3", "DeepSeek-V4-Flash", "Kimi-K2.5", "MiniMax-M2-AWQ", "MiniMax-M2.7", "Qwen2.5-Omni-7B-AWQ"),
        *("MythoMax-L2-13B-GPTQ-actorder", "Qwen3-30B-A3B-FP8", "Qwen3-8B-FP8", "Qwen3.6-27B-NVFP4"),
    ],
)
def test_published_settings_are_understood(checkpoint, caplog, model):
    tensors = Safetensors(checkpoint("llama"))
    caplog.clear()
    assert unpack(tensors, Config(published.config_of(model)), published.located(model)) is not tensors
    assert not caplog.messages


@pytest.mark.parametrize(
    ("fixture", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"'),
        ("awq", {"version": "GEMV"}, 'version is "GEMV"'),
        ("awq", {"format": "marlin"}, 'format is "marlin"'),
        ("awq", {"backend": "llm-awq"}, 'backend is "llm-awq"'),
        ("awq", {"bits": 8}, "bits is 8"),
        ("gptq-mixed", {"bits": 2}, "bits is 2"),
        ("gptq-mixed", {"bits": 3}, "bits is 3"),
        ("gptq-mixed", {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ("gptq-mixed", {"is_marlin_format": True}, "is_marlin_format is true"),
        ("gptq-mixed", {"format": "gptq_v2"}, "checkpoint_format says otherwise"),
        ("gptq-mixed", {"rotation": "hadamard"}, 'rotation is "hadamard"'),
        ("gptq-v2-int8", {"sym": True}, "asymmetric zero points"),
        ("ct-int4", {"format": "marlin-24"}, 'format is "marlin-24"'),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config is"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config is"),
        ("ct-int4", scheme(num_bits=3), "num_bits is 3"),
        ("ct-int4", scheme(strategy="attn_head"), 'strategy is "attn_head"'),
        ("ct-int4", scheme(group_size=64), "fits none of the block sizes"),
        ("ct-int8", scheme(symmetric=False), r"lacks .*weight_zero_point"),
        ("ct-int8", scheme(actorder="group"), r"lacks .*weight_g_idx"),
        ("ct-int4", {"config_groups": {"group_0": 4}}, "group_0 is 4"),
        ("fp8-block", {"fmt": "e5m2"}, 'fmt is "e5m2"'),
        ("fp8-block", {"weight_block_size": [128, 128]}, "fits none of the block sizes"),
        ("fp8-block", {"weight_block_size": [0, "a"]}, "weight_block_size is"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
        ("modelopt", {"quantized_layers": {Q: {"quant_algo": "NVFP4_AWQ"}}}, 'quant_algo is "NVFP4_AWQ"'),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, fixture, settings, message):
    with pytest.raises(CheckpointError, match=message):
        opened(edited(tmp_path, fixture, **settings))


@pytest.mark.parametrize(
    ("fixture", "part", "change", "message"),
    [
        ("awq", "qzeros", None, r"lacks .*q_proj\.qzeros"),
        ("awq", "qweight", lambda old: old.T, r"qweight of shape \[16, 128\]"),
        ("awq", "qweight", lambda old: old[:64], r"unpacks to shape \[128, 64\]"),
        ("awq", "scales", lambda old: old * torch.inf, "infinite or NaN"),
        ("awq", "weight", lambda _: torch.ones(128, 128), "both a plain and a packed weight"),
        ("gptq-act-order", "g_idx", None, "no g_idx"),
        ("gptq-act-order", "g_idx", lambda old: old + 1, "g_idx names others"),
        ("gptq-act-order", "g_idx", lambda old: (torch.arange(128) < 8).int(), "a group of 120 columns"),
        ("gptq-act-order", "qzeros", lambda old: old[:, :12], "has 3 bits"),
        ("gptq-act-order", "qweight", lambda old: old.short(), "qweight as I16"),
        ("ct-int4", "weight_shape", lambda old: old + 1, "weight_shape of"),
        ("ct-nvfp4", "weight_global_scale", None, r"lacks .*weight_global_scale"),
        ("ct-nvfp4", "weight_global_scale", lambda old: old * 0, "not one positive number"),
        ("ct-fp8", "weight_zero_point", lambda _: torch.ones(1), "floating-point codes with zero points"),
        ("fp8-block", "weight_scale_inv", None, r"lacks .*weight_scale_inv"),
        ("fp8-block", "weight", lambda old: old.float().to(torch.float8_e5m2), "weight as F8_E5M2"),
        ("fp8-block", "weight", lambda old: (old.float() * torch.nan).to(old.dtype), "infinite or NaN"),
        ("fp8-block", "weight", lambda old: old.bfloat16(), r"does not use, such as .*weight_scale_inv"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(128), r"does not use, such as .*pre_quant_scale"),
    ],
)
def test_missing_damaged_and_unexplained_tensors_are_refused(tmp_path, fixture, part, change, message):
    def apply(tensors):
        old = tensors.pop(f"{Q}.{part}", None)
        if change:
            tensors[f"{Q}.{part}"] = change(old).contiguous()

    with pytest.raises(CheckpointError, match=message):
        logits(edited(tmp_path, fixture, apply), [3])
