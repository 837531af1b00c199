"""Checkpoints that are already quantized keep their values. `fixtures/quantized/make.py` tells how these were made."""

import hashlib
import json
import logging
import shutil
from pathlib import Path

import published
import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.tensors import Safetensors
from tscompile.errors import CheckpointError
from tscompile.frontend import read_source
from tscompile.ir.quantized import TORCH_DTYPES
from tscompile.ir.reference import Evaluator
from tscompile.quant.stored import unpack
from tscompile.verify import reference_logits
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantized"
SAMPLE_STRIDE = 67
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"

# The format of the MLP's down_proj, and those of other projections that differ from it.
FORMATS = {
    "awq": ("int4/64:f16+zeros", {}),
    "ct-fp8": ("fp8/64:bf16", dict.fromkeys(("q", "k", "v", "o", "gate", "up"), "fp8")),
    "ct-int4": (
        "int4/128:bf16",
        {"q": "int4/32:bf16+zeros", "k": "int4/32:bf16+zeros", "o": "int4/128:f16+zeros"}
        | dict.fromkeys(("v", "gate", "up"), "int4"),
    ),
    "ct-int8": ("int8", {"v": "int8/64:bf16+zeros", "o": "int8/128:f16+zeros"}),
    "ct-mxfp4": ("fp4/32:bf16+mx", {}),
    "ct-nvfp4": ("fp4/16:f16", {}),
    "fp8-block": ("fp8/64:f32", {}),
    "gptq-act-order": ("int4/32:f16", {}),
    "gptq-auto-round": ("int4/128:f16", dict.fromkeys(("q", "k", "v", "o", "gate", "up"), "int4")),
    "gptq-mixed": ("int4/64:f16+zeros", {"k": "None", "v": "int8/32:f16+zeros"}),
    "gptq-v2-int8": ("int8/64:f16+zeros", dict.fromkeys(("q", "k", "v", "o", "gate", "up"), "int8/128:f16+zeros")),
    "modelopt": ("fp4/16:f16", dict.fromkeys(("q", "k", "v", "o"), "fp8")),
}


def opened(folder):
    return unpack(Safetensors(folder), Config(read_json(folder / "config.json")), folder)


def values(tensors, name):
    """The dequantized weight, with its columns in the model's order."""
    weight, order = tensors.read(name).dequantize(), tensors.column_order(name)
    return weight if order is None else weight[:, torch.tensor(order).argsort()]


def logits(folder, ids):
    source, step = read_source(folder, None, False), Step(128)
    step.add(ids, 0, [0])
    step.outputs.extend(Output(row, 0, Sampling(), 0) for row in range(len(ids)))
    return Evaluator(source.graph, source.tensors.read)(step)


def assert_tools_values(folder):
    """Tools round a weight to the model's dtype. NVFP4 has two scales, and the order of multiplying shows."""
    tensors = opened(folder)
    with safe_open(folder / "expected.safetensors", "pt") as file:
        hashes = {name: digest for name, digest in file.metadata().items() if name != "tool"}
        assert len(hashes) >= 6
        for name, digest in hashes.items():
            sample, found = file.get_tensor(name), values(tensors, name)
            torch.testing.assert_close(
                found.flatten()[::SAMPLE_STRIDE], sample.float(), rtol=2 * torch.finfo(sample.dtype).eps, atol=1e-7
            )
            if str(tensors.read(name).format) != "fp4/16:f16":
                rounded = found.to(sample.dtype).float() + 0.0
                assert hashlib.sha256(rounded.contiguous().numpy()).hexdigest() == digest, name


def write_json(path, value):
    path.write_text(json.dumps(value), "utf-8")


def edited(tmp_path, fixture, change=None, **settings):
    """A copy, with `change` applied to its tensors, and these quantization settings in config.json alone."""
    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*quant*.json"))
    config, tensors = read_json(tmp_path / "config.json"), load_file(FIXTURES / fixture / "model.safetensors")
    config["quantization_config"] |= settings
    write_json(tmp_path / "config.json", config)
    if change:
        change(tensors)
        save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def module(tmp_path, settings, **parts):
    """A checkpoint of one module, `m`."""
    write_json(tmp_path / "config.json", {"quantization_config": settings})
    save_file({f"m.{part}": tensor.contiguous() for part, tensor in parts.items()}, tmp_path / "model.safetensors")
    return opened(tmp_path)


def words(fields):
    """Each row's nibbles in int32s, lowest first."""
    return (fields.long().unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(2).int()


def random(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


@pytest.mark.parametrize("fixture", FORMATS)
def test_weights_are_those_that_the_tool_dequantizes(fixture):
    assert_tools_values(FIXTURES / fixture)


@pytest.mark.parametrize("fixture", FORMATS)
def test_each_weight_takes_its_cheapest_exact_format(fixture):
    tensors, (usual, others) = opened(FIXTURES / fixture), FORMATS[fixture]
    names = [name for name in tensors.names if name.endswith("_proj.weight")]
    assert len(names) == 7
    for name in names:
        data = tensors.read(name)
        kind = tensors.type(name, tuple(getattr(data, "codes", data).shape))
        assert str(kind.quantization) == others.get(name.split(".")[-2].removesuffix("_proj"), usual), name
        assert TORCH_DTYPES[kind.dtype] == tensors.read("model.norm.weight").dtype
        if form := kind.quantization:
            assert (data.format, data.codes.dtype, data.row_scales.dtype) == (form, torch.uint8, torch.float32)
            assert (data.scales is not None, data.zeros is not None) == (form.group > 0, form.zeros)
            assert not form.group or data.scales.dtype == TORCH_DTYPES[form.scale]


@pytest.mark.parametrize("fixture", FORMATS)
def test_the_graph_gives_the_reference_logits(fixture, caplog):
    expected = load_file(FIXTURES / fixture / "expected.safetensors")
    found = logits(FIXTURES / fixture, expected["tokens"].tolist())
    assert tiny.error(found, expected["logits"]) < 0.01  # the reference's weights are rounded to 16 bits
    assert "no effect" not in caplog.text


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("fixture", FORMATS)
def test_a_built_model_gives_the_reference_logits(load, fixture, target):
    expected, model = load_file(FIXTURES / fixture / "expected.safetensors"), load(FIXTURES / fixture, target)
    for stepwise in (False, True):
        assert tiny.error(model.logits(expected["tokens"].tolist(), stepwise=stepwise), expected["logits"]) < 0.03


def test_a_plain_checkpoint_is_left_alone(checkpoint):
    folder = checkpoint("llama")
    tensors = Safetensors(folder)
    assert unpack(tensors, Config(read_json(folder / "config.json")), folder) is tensors


@pytest.mark.parametrize("fixture", FORMATS)
def test_types_need_no_codes(fixture, monkeypatch):
    def read(self, name, original=Safetensors.read):
        assert not name.endswith(("qweight", ".weight", "weight_packed"))
        return original(self, name)

    monkeypatch.setattr(Safetensors, "read", read)
    inner = read_json(FIXTURES / fixture / "config.json")["intermediate_size"]
    assert opened(FIXTURES / fixture).type(f"{DOWN}.weight", (128, inner)).quantization


# GPTQ and AWQ


def test_act_order_is_shuffled_and_shared_by_projections_of_one_input():
    tensors = opened(FIXTURES / "gptq-act-order")
    q, k = (tensors.column_order(f"model.layers.0.self_attn.{part}_proj.weight") for part in "qk")
    assert q == k
    assert list(q) != sorted(q) == list(range(128))
    assert opened(FIXTURES / "gptq-mixed").column_order(f"{Q}.weight") is None


def test_the_gptqmodel_fixture_has_a_wrapped_zero_point():
    assert (opened(FIXTURES / "gptq-mixed").read(f"{Q}.weight").zeros[2] == -8).any()


@pytest.mark.parametrize(
    ("settings", "store"),
    [
        ({}, lambda zeros: words((zeros - 1) % 16)),  # as AutoGPTQ reads it
        ({"meta": {"quantizer": ["gptqmodel:2.0"]}}, lambda zeros: words(zeros) - 0x11111111),
        ({"checkpoint_format": "gptq_v2"}, words),
    ],
)
def test_gptq_zero_points_with_shuffled_groups_and_a_partial_one(tmp_path, settings, store):
    codes, scales, zeros = random(16, 80, 16), (random(99, 3, 16) / 64).half(), torch.arange(48).view(3, 16) * 7 % 16
    groups = (torch.arange(80) * 37 % 80 // 32).int()
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True} | settings
    tensors = module(tmp_path, settings, qweight=words(codes.T).T, qzeros=store(zeros), scales=scales, g_idx=groups)
    assert torch.equal(values(tensors, "m.weight"), ((codes - zeros[groups]) * scales[groups].float()).T)


@pytest.mark.parametrize(("label", "stored", "actual"), [("gptq", 8, "gptq_v2"), ("gptq_v2", 7, "gptq")])
def test_a_gptq_label_that_disagrees_with_the_zero_points_is_reported(tmp_path, label, stored, actual):
    def read(label):
        settings = {"quant_method": "gptq", "group_size": -1, "sym": True, "checkpoint_format": label}
        zeros = words(torch.full((1, 8), stored))
        return module(tmp_path, settings, qweight=words(codes).T, qzeros=zeros, scales=torch.ones(1, 8))

    codes = random(16, 8, 24)
    assert torch.equal(values(read(actual), "m.weight"), codes - 8.0)
    with pytest.raises(CheckpointError, match=f'labelled {label}. Set checkpoint_format to "{actual}"'):
        read(label)


def test_awq_nibbles_are_unsigned_and_interleaved(tmp_path):
    word = torch.full((16, 1), 0x75316420, dtype=torch.int32)  # outputs 0 to 7 hold 0 to 7
    for codes, zeros, sign in ((word, 0 * word[:1], 1), (0 * word, word[:1].clone(), -1)):
        tensors = module(tmp_path, {"quant_method": "awq"}, qweight=codes, qzeros=zeros, scales=torch.ones(1, 8))
        assert torch.equal(values(tensors, "m.weight"), sign * torch.arange(8.0)[:, None].expand(8, 16))


def test_a_bias_that_the_model_lacks_passes_only_if_it_is_zero(tmp_path):
    def with_bias(value):
        return edited(tmp_path, "awq", lambda tensors: tensors.update({f"{Q}.bias": torch.full((128,), value)}))

    assert torch.equal(logits(with_bias(0.0), [3, 4]), logits(FIXTURES / "awq", [3, 4]))
    assert opened(tmp_path).type(f"{Q}.bias", (128,)).shape == (128,)
    with pytest.raises(CheckpointError, match=r"does not use, such as .*q_proj\.bias"):
        logits(with_bias(0.5), [3])


def test_gptq_of_gpt2_whose_plain_weights_are_transposed(tmp_path):
    plain, packed = tiny.save(tmp_path / "plain", "gpt2", n_inner=64), tmp_path / "packed"
    tensors, quantized = load_file(plain / "model.safetensors"), {}
    for name in [name for name in tensors if ".c_" in name and name.endswith("weight")]:
        codes, stem = random(16, *tensors[name].shape), name.removesuffix("weight")
        tensors[name], outputs = (codes - 8) / 32, codes.shape[1]
        quantized[f"{stem}qweight"] = words(codes.T).T.contiguous()
        quantized[f"{stem}qzeros"] = words(torch.full((1, outputs), 7))
        quantized[f"{stem}scales"] = torch.full((1, outputs), 1 / 32)
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    shutil.copytree(plain, packed)
    kept = {name: tensor for name, tensor in tensors.items() if name.replace("weight", "scales") not in quantized}
    save_file(kept | quantized, packed / "model.safetensors")
    write_json(packed / "quantize_config.json", {"bits": 4, "group_size": -1})
    assert tiny.error(logits(packed, tiny.tokens(9)), reference_logits(plain, tiny.tokens(9))) < 1e-5


# FP8 and compressed-tensors


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
def test_fp8_blocks_of_which_the_last_are_partial(tmp_path, scale_dtype):
    weight, exponents = (random(200, 576, 320) - 100.0).to(torch.float8_e4m3fn), random(20, 5, 3) - 15
    scales = (exponents + 127 if scale_dtype == torch.uint8 else 2.0**exponents).to(scale_dtype)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tensors = module(tmp_path, settings, weight=weight, weight_scale_inv=scales)
    expected = weight.float() * torch.kron(2.0**exponents, torch.ones(128, 128))[:576, :320]
    assert torch.equal(values(tensors, "m.weight"), expected)
    assert tensors.type("m.weight", (576, 320)).quantization.group == 64


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (5, 1), (5,)])
def test_fp8_scales_for_the_tensor_or_for_rows(tmp_path, part, shape):
    weight, scales = random(9, 5, 7).to(torch.float8_e4m3fn), random(50, *shape) / 7 + 1
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    tensors = module(tmp_path, settings, weight=weight, input_scale=torch.ones(()), **{part: scales})
    assert (tensors.names, str(tensors.type("m.weight", (5, 7)).quantization)) == (["m.weight"], "fp8")
    assert torch.equal(values(tensors, "m.weight"), weight.float() * scales.view(-1, 1))


def test_a_checkpoint_that_says_fp8_may_hold_fp4(tmp_path):
    weight = torch.full((2, 32), 0xF1, dtype=torch.uint8).view(torch.int8)  # 0.5, then -6
    scales = torch.tensor([[1.0, 2.0], [4.0, 0.5]])
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    tensors = module(tmp_path, settings, weight=weight, scale=scales.to(torch.float8_e8m0fnu))
    assert str(tensors.type("m.weight", (2, 64)).quantization) == "fp4/32:bf16+mx"
    expected = torch.tensor([0.5, -6]).repeat(32) * scales.repeat_interleave(32, 1)
    assert torch.equal(values(tensors, "m.weight"), expected)


def scheme(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


def test_compressed_tensors_with_act_order_and_unpacked_zero_points(tmp_path):
    """Older releases wrote both."""
    codes, scales, zeros = random(16, 5, 64), random(99, 5, 2) / 64, (random(15, 5, 2) - 8).to(torch.int8)
    groups = (torch.arange(64) * 37 % 64 // 32).int()
    settings = {"quant_method": "compressed-tensors"} | scheme(num_bits=4, group_size=32, symmetric=False)
    parts = {"weight_scale": scales, "weight_zero_point": zeros, "weight_g_idx": groups}
    tensors = module(tmp_path, settings, weight_packed=words(codes), weight_shape=torch.tensor([5, 64]), **parts)
    assert torch.equal(values(tensors, "m.weight"), (codes - 8 - zeros[:, groups]) * scales[:, groups])


def test_four_bit_integers_in_bytes_stay_four_bits(tmp_path):
    weight, scales = (random(16, 4, 512) - 8).to(torch.int8), random(99, 4, 2) / 64
    settings = {"quant_method": "compressed-tensors"} | scheme(num_bits=4, group_size=256)
    tensors = module(tmp_path, settings, weight=weight, weight_scale=scales)
    assert str(tensors.type("m.weight", (4, 512)).quantization) == "int4/128:f32"
    assert torch.equal(values(tensors, "m.weight"), weight * scales.repeat_interleave(256, 1))
    with pytest.raises(CheckpointError, match="beyond the 4 bits"):
        module(tmp_path, settings, weight=weight * 2, weight_scale=scales).read("m.weight")


# Settings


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
