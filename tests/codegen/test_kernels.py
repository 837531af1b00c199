"""Whole tiny models on each back end, against transformers."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import tsrun
from tscompile.source_model import reference_logits
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

CPUS = ["x86-64-avx512-bf16", "x86-64-avx512", "x86-64-avx2"]
VARIED = ("llama", "mistral", "deepseek_v3", "gpt2")  # between them, every dtype and most kernels
EMULATED = ("llama", "deepseek_v3")  # in the quick tests, as each takes most of a minute


def case(name, *rest, quick=False):
    return pytest.param(name, *rest, marks=[] if quick or name in VARIED else pytest.mark.slow)


def tolerance(name, target):
    """Relative error: that of the cache's dtype, or of tf32 products on a GPU."""
    by_dtype = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 2e-5}[tiny.MODELS[name][1]]
    return max(by_dtype, 6e-3) if target == "h100" else by_dtype


def error_of_most(found, expected):
    """Rounding gives a few tokens other experts. Of the rest, the worst has about twice the average's error."""
    return float(tiny.row_errors(found, expected).quantile(0.95, interpolation="higher")) / 2


@pytest.mark.parametrize(
    ("name", "target"),
    [case(name, target, quick=target in (CPUS[0], "h100")) for name in tiny.MODELS for target in (*CPUS, "h100")],
)
def test_every_bucket_and_page_boundary(checkpoint, load, name, target):
    model, ids = load(checkpoint(name), target), tiny.tokens(4200)
    expected = reference_logits(checkpoint(name), ids)
    error = error_of_most if target == "h100" and "num_experts_per_tok" in tiny.MODELS[name][2] else tiny.error
    for length in (1, 2, 8, 9, 16, 17, 64, 65, 129, 256, 257, 513, 1025, 4096, 4097, 4200):
        positions = sorted({0, length // 2, length - 1})
        assert error(model.logits(ids[:length], positions), expected[positions]) < tolerance(name, target), length
    assert error(model.logits(ids[:300]), expected[:300]) < tolerance(name, target)
    for positions in (range(140), range(4090, 4200)):
        assert error(model.logits(ids, positions, stepwise=True), expected[positions]) < tolerance(name, target)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in EMULATED else pytest.mark.slow) for name in tiny.MODELS]
)
def test_gpu_kernels_in_the_interpreter(checkpoint, load, name):
    model, ids = load(checkpoint(name), "emulated", max_context=256), tiny.tokens(140)
    expected = reference_logits(checkpoint(name), ids)
    assert tiny.error(model.logits(ids, [3, 139]), expected[[3, 139]]) < tolerance(name, "emulated")
    assert tiny.error(model.logits(ids[:20]), expected[:20]) < tolerance(name, "emulated")
    assert tiny.error(model.logits(ids, [127, 128], stepwise=True), expected[127:129]) < tolerance(name, "emulated")


@pytest.mark.parametrize("target", ["host", "emulated", "h100"])
@pytest.mark.parametrize("lengths", [(1, 5, 1, 3), (70, 1, 66)])
def test_ragged_steps_over_scattered_pages(checkpoint, load, target, lengths):
    model = load(checkpoint("llama"), target, max_context=256)
    device = model.engine.device
    size, prompts = device.plan["page_tokens"], [tiny.tokens(2 * length, seed) for seed, length in enumerate(lengths)]
    pages = np.random.default_rng(0).permutation(4 * len(lengths)).reshape(-1, 4).tolist()
    device.commit_pages(4 * len(lengths))
    for half in (0, 1):
        step = Step(size)
        for prompt, length, own in zip(prompts, lengths, pages, strict=True):
            row = step.add(prompt[half * length :][:length], half * length, own)
            step.outputs.append(Output(row + length - 1, 0, Sampling(), 0))
        found = device.logits(step).copy()
    expected = torch.stack([reference_logits(checkpoint("llama"), prompt)[-1] for prompt in prompts])
    assert tiny.error(found, expected) < tolerance("llama", target)


@pytest.mark.parametrize(("target", "depth"), [("host", 0), ("host", 1), ("emulated", 0), ("h100", 0), ("h100", 1)])
def test_fusion_depth_keeps_the_result(checkpoint, load, target, depth):
    model, ids = load(checkpoint("qwen3"), target, fusion_depth=depth, max_context=16), tiny.tokens(9)
    expected = reference_logits(checkpoint("qwen3"), ids)
    assert tiny.error(model.logits(ids, [8], stepwise=True), expected[8:]) < tolerance("qwen3", target)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads(checkpoint, artifact, threads):
    ids = tiny.tokens(400)
    expected, limit = reference_logits(checkpoint("qwen3"), ids), tolerance("qwen3", "host")
    with tsrun.load(artifact(checkpoint("qwen3")), threads=threads) as model:
        assert tiny.error(model.logits(ids, range(395, 400), stepwise=True), expected[395:]) < limit
        for count in (2, 5, 13, 29):  # whose tiles are cut to suit the threads
            assert tiny.error(model.logits(ids[:count]), expected[:count]) < limit


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "qwen3_5"])
def test_a_result_does_not_depend_on_which_threads_get_to_run(checkpoint, artifact, monkeypatch, name):
    def logits():
        with tsrun.load(artifact(checkpoint(name), "x86-64-avx2" if name == "llama" else "host"), threads=9) as model:
            return [model.logits(tiny.tokens(150), range(100, 150), stepwise=alone) for alone in (False, True)]

    crowded = logits()
    monkeypatch.setattr("tsrun.devices.cpu.threading", SimpleNamespace(Thread=Mock()))  # no worker ever starts
    np.testing.assert_array_equal(logits(), crowded)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_scores_that_rise_far_above_earlier_pages(tmp_path, load, name):
    tensors = load_file(path := tiny.save(tmp_path, name, num_hidden_layers=1) / "model.safetensors")
    for key in tensors:
        tensors[key] *= 6 if "q_proj" in key or "q_norm" in key else 1
    save_file(tensors, path, {"format": "pt"})
    ids = [7] * 130 + tiny.tokens(400)
    assert tiny.error(load(tmp_path).logits(ids), reference_logits(tmp_path, ids)) < 3 * tolerance(name, "host")


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_activations_past_the_range_of_f16(tmp_path, load, name, target):
    tensors = load_file(path := tiny.save(tmp_path, name) / "model.safetensors")
    for key in tensors:
        if any(part in key for part in ("gate_proj", "up_proj", "c_fc")):
            tensors[key] *= 1000
    save_file(tensors, path, {"format": "pt"})
    ids = tiny.tokens(20)
    assert tiny.error(load(tmp_path, target).logits(ids), reference_logits(tmp_path, ids)) < 1e-2
