"""The families with experts or latent attention, against transformers."""

import shutil
from contextlib import closing
from pathlib import Path

import published
import pytest
import tiny
import torch
from checkpoints import assert_matches, edit_tensors, edited, last_logits

import tscompile
import tsrun
from tscompile import BuildError, passes
from tscompile.forecast import forecast
from tscompile.frontend import read_source
from tscompile.quant.options import Lossy
from tscompile.quant.samples import Walk, read_sequences
from tscompile.quant.store import Store
from tscompile.source_model import reference_logits
from tscompile.targets import TARGETS

slow = pytest.mark.slow
LARGER = ("DeepSeek-V3", "Kimi-K2.5", "MiniMax-M2.7", "MiniMax-M2-AWQ", "Qwen3-30B-A3B", "Qwen3-30B-A3B-FP8")
PUBLISHED = ["DeepSeek-V2-Lite", *(pytest.param(name, marks=slow) for name in LARGER)]
FEW_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
NARROW = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "q_lora_rank": 128}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 4}


def evaluate(source, lossy, ids):
    with closing(Store()) as store:
        rounded = lossy.apply(source, store, progress=False)
        walk = Walk(rounded.graph, rounded.read, [ids])
        for node in rounded.graph.nodes:
            walk.advance(node)
    return walk.values[source.graph.result].cpu()


def assert_agrees(model, folder, length, stepwise):
    ids = tiny.tokens(length)
    expected = reference_logits(folder, ids)
    for positions, alone in (
        (range(length - 1, 0, -(length // 40))[::-1], False),
        (range(140), False),
        (stepwise, True),
    ):
        found = model.logits(ids[: positions[-1] + 1], positions, stepwise=alone)
        print(folder.name, positions, error := tiny.usual_error(found, expected[positions]))
        assert error < 0.035
    return expected


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configurations_with_narrow_layers(tmp_path, load, caplog, name):
    folder = published.save(tmp_path, name, **FEW_LAYERS, **NARROW)
    expected = assert_agrees(load(folder), folder, 600, range(570, 580))
    assert tiny.error(last_logits(folder, tiny.tokens(600)[:100]), expected[99]) < 1e-4
    assert "no effect" not in caplog.text
    assert ("the vision model" in caplog.text) == (name == "Kimi-K2.5")


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configurations_at_full_width_on_an_h100(tmp_path, load, name):
    if not torch.cuda.is_available():
        pytest.skip("needs a Hopper GPU")
    fewer = {} if "Lite" in name or "Qwen" in name else {"n_routed_experts": 24, "num_local_experts": 24}
    folder = published.save(tmp_path, name, **FEW_LAYERS, **fewer)
    assert_agrees(load(folder, "h100"), folder, 1400 if "V3" in name or "Kimi" in name else 5300, range(1270, 1290))


@pytest.mark.parametrize(
    ("name", "parameters", "gigabytes", "kv_values", "fits"),
    [
        ("DeepSeek-V2-Lite", 15.7, 31.5, 27 * 576, True),
        ("DeepSeek-V3", 671.0, 696, 61 * 576, False),
        ("Kimi-K2.5", 1026.4, 596, 61 * 576, False),
        ("Qwen3-30B-A3B-FP8", 30.5, 32.2, 48 * 1024, True),
    ],
)
def test_a_dry_run_of_the_full_configuration(name, parameters, gigabytes, kv_values, fits):
    (plan,) = forecast(published.located(name), ["h100"], draft="none")
    assert (round(plan.parameters / 1e9, 1), plan.kv_per_token, plan.cached_tokens > 0) == (
        parameters,
        2 * kv_values,
        fits,
    )
    assert plan.weights / 1e9 == pytest.approx(gigabytes, rel=0.01)
    assert 0 < plan.decode_seconds < plan.weights / TARGETS["h100"].rates.bandwidth / 4  # only the chosen experts


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_interleave": False, "q_lora_rank": None, "norm_topk_prob": False},
        {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "rms_norm_eps": 0.1},
    ],
)
def test_settings_of_deepseek_v3(checkpoint, changes):
    assert_matches(folder := checkpoint("deepseek_v3", **changes))
    passes.run(
        read_source(folder, None, False).graph,
        passes.target_passes(TARGETS["h100"]) + passes.bucket_passes(TARGETS["h100"], 1, None),
    )


def test_groups_of_deepseek_v2(tmp_path, load):
    changes = {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0, "norm_topk_prob": False}
    model = load(folder := tiny.save(tmp_path, "deepseek_v3", model_type="deepseek_v2", **changes), max_context=64)
    assert tiny.error(model.logits(tiny.tokens(40)), reference_logits(folder, tiny.tokens(40))) < 2e-5


def test_experts_stored_in_one_tensor(checkpoint, tmp_path):
    def join(tensors):
        def stack(part):
            return torch.stack([tensors.pop(f"model.layers.0.mlp.experts.{e}.{part}_proj.weight") for e in range(7)])

        joined = {"gate_up_proj": torch.cat([stack("gate"), stack("up")], 1), "down_proj": stack("down")}
        return tensors | {f"model.layers.0.mlp.experts.{name}": tensor for name, tensor in joined.items()}

    edit_tensors(edited(checkpoint, tmp_path, "qwen3_moe"), join)
    assert tiny.error(last_logits(tmp_path, [5, 6, 7]), last_logits(checkpoint("qwen3_moe"), [5, 6, 7])) < 1e-5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"moe_intermediate_size": 40}, "moe_intermediate_size is 40.*multiple of 32"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok"),
        ({"n_group": 5}, "n_group"),
        ({"num_experts_per_tok": 7}, "topk_group"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"attention_bias": True}, "attention_bias"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank"),
        ({"n_routed_experts": 16}, r"lacks model.layers.1.mlp.experts.12"),
        ({"n_shared_experts": 0}, "does not use.*shared_experts"),
    ],
)
def test_settings_that_are_refused(checkpoint, tmp_path, changes, cause):
    with pytest.raises(BuildError, match=cause):
        read_source(edited(checkpoint, tmp_path, "deepseek_v3", **changes), None, False)


def test_a_quantized_latent_cache_is_refused(checkpoint, tmp_path):
    with pytest.raises(BuildError, match=r"--kv-dtype.*latent"):
        tscompile.build(checkpoint("deepseek_v3"), tmp_path / "m.tsa", kv_dtype="int8", random_weights=True)


@pytest.mark.parametrize("target", ["host", "h100"])
def test_biases_that_bf16_would_merge_still_choose(checkpoint, tmp_path, load, target):
    def change(tensors):
        tensors["model.layers.1.mlp.gate.weight"].zero_()
        return tensors | {"model.layers.1.mlp.gate.e_score_correction_bias": 7 + 0.001 * (torch.arange(12.0) * 5 % 12)}

    edit_tensors(edited(checkpoint, tmp_path, "deepseek_v3"), change)
    found = load(tmp_path, target).logits(tiny.tokens(20))
    assert tiny.error(found, reference_logits(tmp_path, tiny.tokens(20))) < 6e-3


@pytest.mark.parametrize("target", ["host", "h100"])
def test_a_router_that_gives_nan_fails_the_request(checkpoint, tmp_path, load, target):
    edit_tensors(
        edited(checkpoint, tmp_path, "deepseek_v3"),
        lambda tensors: tensors | {"model.layers.1.mlp.gate.weight": torch.full((12, 96), torch.nan)},
    )
    with pytest.raises(tsrun.Error):
        load(tmp_path, target).generate([1, 2, 3], max_tokens=2)


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("quant", [pytest.param("int8", marks=slow), pytest.param("fp8", marks=slow), "int4"])
def test_quantized_experts_and_latents_with_exact_routers(checkpoint, load, target, quant):
    source, ids = read_source(checkpoint("deepseek_v3"), 64, False), tiny.tokens(30)
    model, expected = (
        load(checkpoint("deepseek_v3"), target, quant=quant, max_context=64),
        evaluate(source, Lossy(quant), ids),
    )
    assert tiny.usual_error(model.logits(ids), expected) < 0.04
    assert tiny.usual_error(model.logits(ids, range(27, 30), stepwise=True), expected[27:]) < 0.04
    types = {weight["name"]: weight["type"] for weight in model.engine.device.plan["weights"].values()}
    assert types["'model.layers.1.mlp.gate.weight'"].startswith("f32[12, 96]")


def test_calibration_improves_on_plain_rounding(checkpoint, smol, tmp_path):
    shutil.copy(Path(smol, "tokenizer.json"), edited(checkpoint, tmp_path, "deepseek_v3"))
    source, errors = read_source(tmp_path, 64, False), []
    ids = read_sequences(None, source.tokenizer, 64, 301)[0]
    for calibrate in (True, False):
        found = evaluate(source, Lossy("int4", calibrate=calibrate), ids)
        errors.append(tiny.usual_error(found, reference_logits(tmp_path, ids)))
    assert errors[0] < 0.9 * errors[1]
