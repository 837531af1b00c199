"""The reference logits that a build stores, and `tsrun check`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import tscompile
import tsrun
from tscompile.expectation import expect_logits
from tscompile.frontend import read_source
from tscompile.quant.options import Prepared
from tscompile.source_model import reference_logits
from tsrun.artifact import Artifact
from tsrun.check import check

WITHOUT_TORCH = "import sys; sys.modules['torch'] = sys.modules['tscompile'] = None; from tsrun.cli import main; main()"


def command(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "check", *arguments], capture_output=True, text=True)


def checked(model, path):
    with Artifact(path) as opened:
        return check(model, opened)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_reference_is_that_of_transformers(checkpoint, name):
    source = read_source(checkpoint(name), None, False)
    stored = expect_logits(source, Prepared(source.graph, source.tensors.read, None, False), lambda *_: None)
    expected = reference_logits(checkpoint(name), stored["tokens"])[stored["positions"]]
    assert stored["positions"][-1] > 128
    assert tiny.error(stored["logits"], expected.gather(1, torch.tensor(stored["ids"]))) < 2e-4


@pytest.mark.parametrize("target", ["host", "h100"])
def test_every_bucket_is_replayed(checkpoint, artifact, load, monkeypatch, target):
    model, used = load(checkpoint("llama"), target), set()
    device, choose = model.engine.device, model.engine.device.bucket_for
    monkeypatch.setattr(device, "bucket_for", lambda step: used.add(choose(step)["tokens"]) or choose(step))
    report = checked(model, artifact(checkpoint("llama"), model.target if target == "h100" else target))
    assert report.passed and report.independent and max(report.errors.values()) < 0.03
    assert used == set(report.errors) == {bucket["tokens"] for bucket in device.plan["buckets"]}


def test_one_wrong_bucket_or_a_wrong_sampler_is_named(checkpoint, artifact, load, monkeypatch):
    model, path = load(checkpoint("llama")), artifact(checkpoint("llama"), "host")
    device, logits = model.engine.device, model.engine.device.logits
    with monkeypatch.context() as patch:
        patch.setattr(device, "logits", lambda step: logits(step) * (1 + (device.bucket_for(step)["tokens"] == 64) / 4))
        wrong = [line.split()[2] for line in str(checked(model, path)).splitlines() if "WRONG" in line]
    assert wrong == ["64"]
    submit = device.submit
    monkeypatch.setattr(device, "submit", lambda step: lambda wait=submit(step): [token ^ 1 for token in wait()])  # noqa: B008
    assert not checked(model, path).sampler


def test_the_command_needs_no_torch_and_tells_damage_apart(checkpoint, artifact, tmp_path):
    path = artifact(checkpoint("llama"), "host")
    assert json.loads(command(path, "--json").stdout)["passed"]
    with Artifact(path) as opened:
        offset, size = opened.span("weights/0")
    data = bytearray(path.read_bytes())
    data[offset : offset + size] = b"\xff" * size
    (tmp_path / "m.tsa").write_bytes(data)
    failed = command(tmp_path / "m.tsa")
    assert (failed.returncode, "WRONG" in failed.stdout, "does not match its hash" in failed.stderr) == (1, True, True)


@pytest.mark.parametrize("options", [{"random_weights": True}, {"reference": False}, None])
def test_with_no_reference_the_buckets_are_compared(checkpoint, tmp_path, options):
    path = Path(__file__).parents[1] / "fixtures/format-1/avx2-int4.tsa"
    path = tscompile.build(checkpoint("llama"), tmp_path / "m.tsa", **options) if options else path
    with tsrun.load(path) as model:
        report = checked(model, path)
    assert report.passed and "stores no reference" in str(report)
