"""An artifact of format 2, with recurrent state, a stored graph and reference logits, must keep opening whole."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import tsrun
from tscompile.evaluation import stored_model
from tscompile.quant.samples import Walk
from tsrun.artifact import Artifact

PATH = Path(__file__).parents[1] / "fixtures/format-2/avx2.tsa"
IDS, EXPECTED = tiny.tokens(60), torch.from_numpy(np.load(PATH.with_suffix(".npy")))


@pytest.mark.parametrize("stepwise", [False, True])
def test_it_gives_the_same_logits(stepwise):
    with tsrun.load(PATH) as model:
        assert tiny.error(model.logits(IDS, range(56, 60), stepwise=stepwise), EXPECTED) < 0.02


def test_its_stored_graph_still_evaluates():
    with Artifact(PATH) as artifact:
        assert artifact.manifest["format"] == 2
        walk = Walk(*stored_model(artifact, artifact.manifest["targets"][0]), [IDS])
        for node in walk.graph.nodes:
            walk.advance(node)
    assert tiny.error(walk.values[walk.graph.result][-4:].cpu(), EXPECTED) < 0.02
