"""A GPU target's ranks in turn, in the interpreter and on an H100, and NCCL with one rank on an H100."""

import pytest
import torch
from ranked import assert_match, folder_of, options

import tscompile
import tsrun
from tscompile.parallel import Parallel
from tscompile.turns import in_turn
from tsrun.artifact import Artifact
from tsrun.devices.cuda import CudaDriver
from tsrun.model import Model
from tsrun.text.tokenizer import Tokenizer

hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)), reason="needs a Hopper GPU"
)
CASES = [("llama", None), ("deepseek_v3", None), ("deepseek_v3", "int4"), ("qwen3_moe", "fp8"), ("qwen3_5", None)]
CASES += [("deepseek_v4", None)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "quant"), [("llama", None), ("deepseek_v3", "int4")])
def test_two_ranks_in_the_interpreter(checkpoint, load, name, quant):
    folder = checkpoint(name, num_hidden_layers=1, **{"first_k_dense_replace": 0} if quant else {})
    many, one = (load(folder, "emulated", **more, **options(quant, 16)) for more in ({"tp": 2}, {}))
    assert_match(many, one, folder, quant, 6, decoded=1)


@hopper
@pytest.mark.parametrize(("name", "quant"), CASES)
def test_two_ranks_in_turn_on_an_h100(checkpoint, artifact, load, tmp_path, name, quant):
    folder = folder_of(name, checkpoint, tmp_path)
    opened = Artifact(artifact(folder, "h100", tp=2, **options(quant, 256)))
    (target,) = opened.manifest["targets"]
    device = in_turn(opened, target, lambda: CudaDriver(0, target["requires"]))
    with Model(opened, Tokenizer(opened), "h100", device) as many:
        assert_match(many, load(folder, "h100", **options(quant, 256)), folder, quant, 200, decoded=8)


@hopper
@pytest.mark.parametrize(("name", "quant"), CASES[:2])
def test_nccl_with_one_rank(checkpoint, load, tmp_path, monkeypatch, name, quant):
    one, alone = load(checkpoint(name), "h100", **options(quant, 256)), Parallel()
    alone.ranks = 1  # which `--tp 1` is not: this keeps the collectives
    monkeypatch.setattr("tscompile.planning.Parallel", lambda *_: alone)
    path = tscompile.build(checkpoint(name), tmp_path / "model.tsa", targets=["h100"], **options(quant, 256))
    with tsrun.load(path) as many:
        assert all(bucket["sums"] for bucket in many.engine.device.plan["buckets"])
        assert_match(many, one, checkpoint(name), quant, 200, decoded=8)
