import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from drafting import nearly_best, together
from safetensors.torch import load_file, save_file

import tsrun
from tsrun import devices
from tsrun.devices import quota

QUESTION = "What is the capital of France?"


def command(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "tsrun", *arguments], capture_output=True, text=True, **options)


def test_the_commands(smol, artifact):
    path = artifact(smol)
    assert command("generate", path, QUESTION).stdout == "The capital of France is Paris.\n"
    assert command("generate", path, "-", "--raw", "--stop", "7", input="1, 2, 3, 4,").stdout == " 5, 6, \n"
    answers = command("chat", path, "--max-tokens", "20", input=f"{QUESTION}\nAnd of Italy?\n").stdout
    assert "Paris" in answers
    assert "Rome" in answers
    assert json.loads(command("bench", path, "--prompt-tokens", "8", "--batch", "2", "--json").stdout)["batch"] == 2
    refused = command("generate", path, QUESTION, "--top-p", "2")
    assert (refused.returncode, refused.stderr) == (1, "error: top_p is 2.0; give a number from 0 to 1.\n")


def test_running_imports_nothing_of_the_compiler(smol, artifact):
    program = "import sys, tsrun; tsrun.load(sys.argv[1]).generate('a', max_tokens=1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, artifact(smol)], text=True).split()
    assert not {"torch", "tvm", "triton", "tscompile"} & set(modules)


def test_finish_reasons_and_seeds(smol, load):
    model, chat = load(smol), [{"role": "user", "content": QUESTION}]
    whole = model.generate(chat)
    assert (whole.finish_reason, whole.token_ids[-1]) == ("stop", 2)
    assert "".join(piece.text for piece in model.stream(chat)) == whole.text
    longer = model.generate(chat, max_tokens=20, ignore_eos=True)
    assert (longer.finish_reason, len(longer.token_ids)) == ("length", 20)
    one, again, other = (model.generate("你好", max_tokens=12, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert one == again != other


@pytest.mark.parametrize("target", ["host", "h100"])
def test_concurrent_requests_are_each_greedy(checkpoint, load, target):
    model, prompts = load(checkpoint("qwen3"), target), [tiny.tokens(1 + 13 * seed, seed) for seed in range(70)]
    with ThreadPoolExecutor(70) as pool:
        results = list(pool.map(lambda prompt: model.generate(prompt, max_tokens=9, ignore_eos=True), prompts))
    for prompt, result in zip(prompts, results, strict=True):
        logits = model.logits(prompt + result.token_ids, range(len(prompt) - 1, len(prompt) + 8))
        assert (logits.max(1) - logits[range(9), result.token_ids]).max() < 0.02


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("qwen3", "host", {}),
        *((name, "h100", {}) for name in ("qwen3", "deepseek_v3", "qwen3_5")),
        ("qwen3", "h100", {"quant": "int4", "calibrate": False}),
        *(pytest.param(name, "host", {}, marks=pytest.mark.slow) for name in ("deepseek_v3", "qwen3_5")),
        pytest.param("qwen3", "host", {"tp": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_build_for_more_sequences_runs_them_in_one_step(checkpoint, load, monkeypatch, name, target, options):
    model = load(checkpoint(name), target, max_sequences=256, max_context=256, **options)
    prompts, plan, batches = [tiny.tokens(1 + seed % 7, seed) for seed in range(300)], model.engine.scheduler.plan, []
    monkeypatch.setattr(model.engine.scheduler, "plan", lambda settled: batches.append(plan(settled)) or batches[-1])
    # A GPU's largest step here has 256 tokens, so seats fill slowly and replies must last.
    replies = together(model, prompts, max_tokens=40 if target == "h100" else 6)
    assert max(len(batch.step.outputs) for batch in batches) == 256
    right = [
        nearly_best(torch.tensor(model.logits(prompt + reply[:-1])[-6:]), reply[-6:])
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    assert sum(right) >= (285 if target == "h100" else 300)  # rounding gives a few tokens other experts


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([301], {}, "outside the model's range"),
        ([1.5], {}, "a prompt is"),
        ([1] * 4201, {}, "4201 tokens"),
        ([1] * 4200, {}, "fills the context"),
        ("text", {}, "no tokenizer"),
        ([{"role": "user", "content": "hi"}], {}, "no chat template"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"max_new_tokens": 3}, "max_new_tokens is not an option"),
    ],
)
def test_bad_requests_are_refused_at_once(checkpoint, load, prompt, options, message):
    with pytest.raises(tsrun.RequestError, match=message):
        load(checkpoint("llama")).stream(prompt, **options)


def test_generation_ends_with_the_context(checkpoint, load):
    result = load(checkpoint("llama")).generate(tiny.tokens(4195), max_tokens=99, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (5, "length")


@pytest.mark.parametrize("target", ["host", "h100"])
def test_nan_fails_its_request_and_no_later_one(tmp_path, load, target):
    tensors = load_file(path := tiny.save(tmp_path, "qwen3") / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = float("nan")
    save_file(tensors, path)
    model = load(tmp_path, target)
    clean = model.generate([1] * 70, max_tokens=4)
    with pytest.raises(tsrun.Error, match="not finite"):
        model.generate([1] * 100 + [7], max_tokens=4)
    assert model.generate([1] * 70, max_tokens=4) == clean


def test_missing_hardware_is_named(checkpoint, artifact, monkeypatch):
    assert "needs amx_imagined," in devices.cpu_shortfall({"machine": "x86_64", "features": ["sse2", "amx_imagined"]})
    path = artifact(checkpoint("llama"), "h100", max_context=256)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refused = command("generate", path, "hi")
    assert refused.returncode == 1
    assert "cannot run on this machine: target h100" in refused.stderr


def test_a_damaged_artifact_is_refused(checkpoint, artifact, tmp_path):
    data = artifact(checkpoint("llama")).read_bytes()
    for damaged, message in (
        (data[:-100], "truncated"),
        (data.replace(b"\x7fELF", b"\x7fELG"), "does not match its hash"),
    ):
        (tmp_path / "m.tsa").write_bytes(damaged)
        with pytest.raises(tsrun.ArtifactError, match=message):
            tsrun.load(tmp_path / "m.tsa")


def test_a_program_may_end_without_closing_its_model(checkpoint, artifact):
    program = "import sys, tsrun; model = tsrun.load(sys.argv[1], threads=8); model.generate([1], max_tokens=1)"
    for code in (program, program.rpartition(";")[0]):
        assert subprocess.run([sys.executable, "-c", code, artifact(checkpoint("qwen3"))]).returncode == 0


@pytest.mark.parametrize(("cpu", "memory"), [("50000 100000", 2**24), ("max 100000", "max")])
def test_the_limits_of_a_container(checkpoint, artifact, monkeypatch, tmp_path, cpu, memory):
    monkeypatch.setattr(quota, "CGROUP", tmp_path)
    unlimited = quota.default_threads(), quota.memory_bytes()
    for name, value in (("cpu.max", cpu), ("memory.max", memory)):
        (tmp_path / name).write_text(f"{value}\n")
    threads, most = unlimited if memory == "max" else (1, memory)
    with tsrun.load(artifact(checkpoint("qwen3"))) as model:
        device = model.engine.device
        assert device.threads == threads
        assert device.page_capacity * device.plan["page_bytes"] < most
        assert device.idle_pages == most // 10 // device.plan["page_bytes"]
