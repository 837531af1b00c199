"""Artifacts that release 0.1.0 built must keep opening and running."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import tsrun
from tscompile import summary
from tscompile.verify import load_emulated
from tsrun.artifact import Artifact

FOLDER = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes())
IDS, POSITIONS = EXPECTED["ids"], EXPECTED["positions"]


def logits(name):
    return torch.from_numpy(np.load(FOLDER / f"{name}.npy"))


def load(name, **options):
    if name == "h100" and not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
        pytest.skip("needs a Hopper GPU")
    return tsrun.load(FOLDER / f"{name}.tsa", **options)


@pytest.mark.parametrize("name", ["avx2", "avx2-int4", "h100"])
def test_it_opens_anywhere(name):
    with Artifact(FOLDER / f"{name}.tsa") as artifact:
        artifact.check()
        assert artifact.manifest["format"] == 1
    assert "flash_attention" in summary.as_text(summary.summarise(FOLDER / f"{name}.tsa"))


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize(
    ("name", "source", "limit"), [("avx2", "avx2", 0.01), ("avx2-int4", "avx2-int4", 0.03), ("h100", "avx2", 0.03)]
)
def test_it_gives_the_same_logits(name, source, limit, stepwise):
    with load(name) as model:
        assert tiny.error(model.logits(IDS, POSITIONS, stepwise=stepwise), logits(source)) < limit


@pytest.mark.parametrize("name", ["avx2", "avx2-int4"])
def test_it_gives_the_same_reply(name):
    with load(name, threads=2) as model:
        assert model.tokenize(EXPECTED["messages"]) == EXPECTED[name]["prompt"]
        for _ in range(2):  # the second from the prefix cache
            reply = model.generate(EXPECTED["messages"], max_tokens=8, temperature=0)
            assert (reply.token_ids, reply.text) == (EXPECTED[name]["reply"], EXPECTED[name]["text"])


@pytest.mark.parametrize("emulated", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_gpu_sampler_takes_the_step_layout(emulated):
    with load_emulated(FOLDER / "h100.tsa") if emulated else load("h100") as model:
        reply = model.generate(IDS[:2], max_tokens=3, temperature=0, ignore_eos=True).token_ids
        assert reply[0] == logits("avx2")[1].argmax()
        assert reply == model.logits(IDS[:2] + reply[:-1])[1:].argmax(1).tolist()
