"""How each format packs its codes, scales and zero points."""

import shutil

import pytest
import tiny
import torch
from quantized import DOWN, FIXTURES, Q, edited, logits, module, opened, random, scheme, values, words, write_json
from safetensors.torch import load_file, save_file

from tscompile.errors import CheckpointError
from tscompile.source_model import reference_logits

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


def test_matrices_of_one_width_share_their_map_of_groups():
    q, down = (opened(FIXTURES / "fp8-block")._matrices[f"{name}.weight"] for name in (Q, DOWN))
    assert q.groups is down.groups
