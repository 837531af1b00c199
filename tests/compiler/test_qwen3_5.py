"""Qwen 3.5 and 3.6: the published configurations, cut to four layers, with every parameter random."""

import json
import logging
import re
import shutil

import pytest
import tiny
import torch
import transformers
from checkpoints import edit_tensors, edited
from published import config_of, located
from safetensors.torch import load_file

import tsrun
from tscompile import BuildError
from tscompile.frontend import read_source
from tscompile.ir.types import Weight
from tscompile.source_model import reference_logits
from tscompile.verify import agreement, compare, kl_limit, verify

NAMES = ["Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B"]
NARROW = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128}
NARROW |= {"shared_expert_intermediate_size": 128}
EXACT = 1e-8  # mean KL
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def with_mtp(tensors):
    layer, gain = "model.language_model.layers.3.", tensors["model.language_model.norm.weight"]
    copies = {key.replace(layer, "mtp.layers.0."): value for key, value in tensors.items() if key.startswith(layer)}
    copies |= {f"mtp.{norm}.weight": gain for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    copies["mtp.fc.weight"] = torch.eye(len(gain), dtype=gain.dtype).repeat(1, 2)
    return tensors | {key: value.clone() for key, value in copies.items()}


def shrunk(folder, name, dtype=torch.bfloat16, full_width=False, changes=None, **saving):
    """With a vision tower and a layer for multi-token prediction, as published."""
    settings = config_of(name)
    settings.pop("quantization_config", None)
    text = settings["text_config"]
    text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4], "vocab_size": 2048}
    text |= {key: size for key, size in NARROW.items() if key in text and not full_width}
    text |= {key: value for key, value in (changes or {}).items() if key in text}
    settings["vision_config"] |= {"depth": 1, "hidden_size": 48, "intermediate_size": 16, "out_hidden_size": 16}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    with torch.device("cuda" if full_width else "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    torch.manual_seed(0)
    tiny.randomised(model, adds_one=True)
    model.to(dtype).save_pretrained(folder, **saving)
    (folder / "config.json").write_text(json.dumps(settings))
    edit_tensors(folder, with_mtp)
    return folder


def assert_agrees(model, folder, limit, length=700):
    """Past the limit of f32, transformers in bf16 is the measure, as rounding swaps experts.

    Which experts it swaps is chance: from one prompt to the next, the ratio of the two errors goes from 0.4 to 1.2.
    """
    ids = tiny.tokens(length)
    expected = reference_logits(folder, ids)
    if limit > EXACT:
        limit = max(limit, 1.5 * agreement(expected, reference_logits(folder, ids, torch.bfloat16)).mean_kl)
    for path, result in compare(model, ids, expected).items():
        print(path, result, "limit", limit)
        assert result.mean_kl < limit, path


@pytest.mark.parametrize(
    ("name", "parameters"), [*zip(NAMES, [752_393_024, 26_895_998_464, 26_895_998_464, 34_660_610_688], strict=True)]
)
def test_published_configurations_are_read_in_full(name, parameters, caplog):
    assert read_source(located(name), None, True).info["parameters"] == parameters
    assert "have no effect" not in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"hidden_act": "gelu"},
        {"linear_num_key_heads": 3},
        {"linear_value_head_dim": 256},
        {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
    ],
)
def test_other_settings_are_refused_by_name(checkpoint, tmp_path, change):
    with pytest.raises(BuildError, match=f"config.json, {next(iter(change))} is"):
        read_source(edited(checkpoint, tmp_path, "qwen3_5", **change), None, False)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype"), [("host", "float32"), ("host", "bfloat16"), ("h100", "bfloat16")])
@pytest.mark.parametrize("name", NAMES)
def test_alone_batched_preempted_and_cached(tmp_path, artifact, load, caplog, name, target, dtype):
    if target == "h100" and not torch.cuda.is_available():
        pytest.skip("needs a Hopper GPU")
    folder = shrunk(tmp_path, name, getattr(torch, dtype), full_width=target == "h100")
    with caplog.at_level(logging.WARNING), load(folder, target) as model:
        assert_agrees(model, folder, EXACT if dtype == "float32" else 0.001, 4200 if target == "h100" else 700)
        device, page = model.engine.device, model.engine.pool.page_tokens
    assert "tensors of the vision model" in caplog.text

    def answer(prompts, count):
        sequences = [model.request(p, {"max_tokens": count, "ignore_eos": True}).sequence for p in prompts]
        for sequence in sequences:
            model.engine.add(sequence)
        for sequence in sequences:
            assert len(list(model.engine.tokens(sequence))) == count
        return sequences

    pages = 3 * device.state_pages + 8
    memory = device.weight_bytes + device.arena_bytes + pages * device.plan["page_bytes"]
    with tsrun.load(artifact(folder, target), max_memory=memory) as model:
        sequences = answer([tiny.tokens(page - 10 * seed, seed) for seed in range(3)], 2 * page + 9)
        assert model.engine.scheduler.totals.preemptions > 0
        swaps = "A3B" in name and dtype != "float32"  # which change a fifth of the choices, so a mean needs many
        sequences += answer([[*sequences[-1].tokens, 5, 6]], 2 * page + 9 if swaps else 9)
        assert sequences[-1].cached >= len(sequences[-1].prompt) - 3
        assert model.engine.scheduler.totals.drafted_tokens > 0  # by the layer for multi-token prediction
    kinds = torch.float32, getattr(torch, dtype)
    for sequence in sequences:
        span = slice(len(sequence.prompt) - 1, -1)
        logits, rounded = (reference_logits(folder, sequence.tokens, kind)[span] for kind in kinds)
        ours, theirs = (
            logits.amax(1) - logits[range(len(logits)), ids] for ids in (sequence.generated, rounded.argmax(1))
        )
        print("shortfall from the best logit", ours.mean(), "in transformers", theirs.mean())
        assert ours.mean() < max(1e-3 if dtype == "float32" else 0.03, 1.5 * theirs.mean())  # rounding swaps experts


def fp8_blocks(weight):
    blocks = weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    return {"weight": codes.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}, codes.float() * scales


def fp8_whole(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def nvfp4(weight):
    groups, outer = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * outer)).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * outer
    codes = ((groups / steps)[..., None] - FP4_VALUES).abs().argmin(3)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": outer}, FP4_VALUES[codes] * steps


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("name", NAMES[1:])
def test_the_formats_that_they_ship_in(tmp_path, load, name, target):
    """The reference is a plain checkpoint with the values that the codes stand for."""
    plain, folder = shrunk(tmp_path / "plain", name), shrunk(tmp_path / "coded", name)
    settings = config_of(name).get("quantization_config", FP8_BLOCKS)
    stored, values = {}, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        module, encode = key.removesuffix(".weight"), None
        if scheme := settings.get("quantized_layers", {}).get(module):
            encode = fp8_whole if scheme["quant_algo"] == "FP8" else nvfp4
        elif settings is FP8_BLOCKS and re.fullmatch(r".*language_model.*(_proj|in_proj_qkv|in_proj_z)", module):
            encode = fp8_blocks
        if encode:
            parts, decoded = encode(weight.float())
            stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
            values[key] = decoded.view(weight.shape)
    edit_tensors(plain, lambda tensors: tensors | values)
    edit_tensors(folder, lambda tensors: tensors | stored)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    graph = read_source(folder, None, False).graph
    formats = {str(kind.quantization) for kind in graph.types.values() if isinstance(kind, Weight)}
    assert formats >= ({"fp8/128:f32"} if settings is FP8_BLOCKS else {"fp8", "fp4/16:f16"})
    assert_agrees(
        load(folder, target, max_context=256, draft="none"), plain, kl_limit("cpu", {}, quantized_source=True), 256
    )
    ids = tiny.tokens(40)
    assert agreement(reference_logits(plain, ids), reference_logits(folder, ids)).max_kl < 1e-6


@pytest.mark.slow
def test_experts_saved_in_one_tensor(tmp_path, load):
    folder = shrunk(tmp_path, "Qwen3.6-35B-A3B", torch.float32, save_original_format=False)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")
    assert_agrees(load(folder, max_context=64, draft="none"), folder, EXACT, 64)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quant": "int8"}, {"quant": "int4"}, {"quant": "fp8"}, {"kv_dtype": "int8"}])
@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.6-35B-A3B"])
def test_lossy_builds_pass_verify(tmp_path, artifact, smol, name, options):
    """Every token takes all eight experts, since rounding would keep swapping those of a random router."""
    folder = shrunk(tmp_path, name, changes={"num_experts": 8, "vocab_size": 49152})
    shutil.copy(f"{smol}/tokenizer.json", folder)  # for calibration
    verdict = verify(artifact(folder, max_context=128, draft="none", **options), str(folder), None, 128, False, None)
    print(verdict)
    assert max(result.mean_kl for result in verdict.paths.values()) < verdict.max_kl
