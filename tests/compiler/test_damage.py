"""Damaged artifacts, interrupted builds, and checkpoints with hostile strings or extreme values."""

import json
import random
import resource
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import tiny
from checkpoints import edit_tensors, edited

import tscompile
import tsrun
from tscompile.source_model import reference_logits
from tscompile.writer import ArtifactWriter
from tsrun.artifact import Artifact

PAUSED_BUILD = """
import select, sys
from tscompile import cli, writer
def finish(*arguments, original=writer.ArtifactWriter.finish):
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:  # a signal just ahead of a blocking read would not end it
        pass
    original(*arguments)
writer.ArtifactWriter.finish = finish
cli.main()
"""


@pytest.fixture
def good(checkpoint, artifact):
    return artifact(checkpoint("gpt2"), max_context=2)


def contents(path):
    with Artifact(path) as opened:
        opened.check()
        return opened.manifest, {member: opened.read(member) for member in opened.manifest["sha256"]}


def test_a_mangled_artifact_is_refused_or_unchanged(good, tmp_path):
    rng, whole, expected, path = random.Random(0), good.read_bytes(), contents(good), tmp_path / "m.tsa"
    members = zipfile.ZipFile(good).infolist()
    headers = [member.header_offset + offset for member in members for offset in range(40)]
    places = [range(len(whole)), headers, range(len(whole) - 80 * len(members), len(whole))]
    refused = 0
    for _ in range(600):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.choice(rng.choice(places))] = rng.choice([0, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            assert contents(path) == expected
        except tsrun.ArtifactError:
            refused += 1
    assert refused > 200
    for length in (0, len(whole) - 1, *rng.sample(range(len(whole)), 50)):
        path.write_bytes(whole[:length])
        with pytest.raises(tsrun.ArtifactError, match="truncated"):
            tsrun.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "version 99.*Upgrade tsrun"), ({"targets": [{}]}, "incomplete"), ({"model": 1}, "incomplete")],
)
def test_a_manifest_of_another_form(good, tmp_path, change, message):
    with (tmp_path / "m.tsa").open("wb") as file, ArtifactWriter(file) as writer:
        writer.finish(contents(good)[0] | change)
    with pytest.raises(tsrun.ArtifactError, match=message):
        tsrun.load(tmp_path / "m.tsa")


def flipped(good, member, path):
    with Artifact(good) as opened:
        data, (offset, size) = bytearray(opened.mapping), opened.span(member)
    data[offset + size // 2] ^= 1
    path.write_bytes(data)
    return path


def test_damaged_code_is_not_loaded_and_inspect_finds_damaged_weights(good, tmp_path):
    with Artifact(good) as opened:
        code = next(iter(opened.plan(opened.manifest["targets"][0])["kernels"].values()))["code"]
    with pytest.raises(tsrun.ArtifactError, match="does not match its hash"):
        tsrun.load(flipped(good, code, tmp_path / "code.tsa"))
    for path, status, message in (
        (good, 0, "match their"),
        (flipped(good, "weights/0", tmp_path / "w"), 1, "weights/0"),
    ):
        result = subprocess.run([sys.executable, "-m", "tscompile", "inspect", "--check", path], capture_output=True)
        assert (result.returncode, message in result.stderr.decode()) == (status, True)


def test_a_disk_that_fills_up(checkpoint, good, tmp_path):
    (output := tmp_path / "m.tsa").write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (good.stat().st_size - 9000, limits[1]))
    try:
        with pytest.raises(tscompile.BuildError, match=r"m.tsa.*free space"):
            tscompile.build(checkpoint("gpt2"), output, max_context=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {output: b"earlier"}


def test_builds_that_overlap_or_are_killed(checkpoint, good, tmp_path):
    (output := tmp_path / "模型 1.tsa").write_bytes(b"earlier")
    command = [sys.executable, "-c", PAUSED_BUILD, "build", checkpoint("gpt2"), "--max-context", "2", "-o", output]
    builds = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    assert [build.stdout.readline() for build in builds] == [b"\n"] * 3
    drafts = len(list(tmp_path.glob(".*")))
    for build, number in zip(builds, (signal.SIGTERM, signal.SIGKILL), strict=False):
        build.send_signal(number)
        build.wait()
        assert output.read_bytes() == b"earlier"
        assert 0 < len(list(tmp_path.glob(".*"))) < drafts  # the build that was asked to stop has tidied up
    tscompile.build(checkpoint("gpt2"), output, max_context=2)
    assert contents(output) == contents(good)
    builds[2].communicate(b"\n")
    assert builds[2].returncode == 0
    assert contents(output) == contents(good)


def test_no_string_of_a_checkpoint_reaches_code_or_a_member_name(checkpoint, good, tmp_path):
    hostile = "../\"'; import os #"
    folder = edited(checkpoint, tmp_path / "x'\"; import os", "gpt2", _name_or_path=hostile, **{hostile: 1})
    edit_tensors(folder, lambda tensors: tensors | {f"{hostile}.attn.bias": tensors["transformer.ln_f.bias"].clone()})
    assert contents(tscompile.build(folder, tmp_path / "m.tsa", max_context=2))[1] == contents(good)[1]
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "activation_function": hostile}))
    with pytest.raises(tscompile.BuildError, match="activation_function"):
        tscompile.build(folder, tmp_path / "m.tsa")


def test_fp16_weights_with_activations_past_its_range(checkpoint, tmp_path, load):
    """The MLP's GELU sees inputs in the hundreds, and its output passes 65,504."""
    folder, ids = edited(checkpoint, tmp_path, "mistral", hidden_act="gelu_pytorch_tanh"), tiny.tokens(2)
    edit_tensors(folder, lambda tensors: {k: v * (300 if ".mlp." in k else 1) for k, v in tensors.items()})
    found = load(folder, max_context=2).logits(ids)
    assert np.isfinite(found).all()
    assert tiny.error(found, reference_logits(folder, ids)) < 2e-3
