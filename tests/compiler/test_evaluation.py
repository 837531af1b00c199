import math
import shutil
from pathlib import Path

import pytest
import tiny
import torch

import tscompile
from tscompile.evaluation import join_parts, unpack, verify_weights
from tscompile.ir.types import Panels, Quantization, Weight
from tscompile.ir.weights import pack, split_parts
from tscompile.quant.rounding import round_plainly
from tscompile.verify import verify
from tsrun.artifact import Artifact

slow = pytest.mark.slow


def kl(artifact, source):
    return verify_weights(artifact, source, None, 40, None).paths["stored weights"].mean_kl


@pytest.mark.parametrize("layout", [Panels(), Panels(1, 16), Panels(32, 4)])
@pytest.mark.parametrize("format", [Quantization("int4", 16, zeros=True), Quantization("int8"), Quantization("fp8")])
def test_unpacking_undoes_packing(layout, format):
    data = round_plainly(torch.randn(37, 48, generator=torch.Generator().manual_seed(0)), format)
    kind, arrays = Weight((37, 48), "bf16", layout, format), {}
    for suffix, array in split_parts(data).items():
        part = kind.parts[suffix]
        arrays[suffix] = unpack(bytearray(pack(array, part).view(torch.uint8).numpy()), part)
    assert torch.equal(join_parts(arrays, kind).dequantize(), data.dequantize())


@slow
@pytest.mark.parametrize("name", tiny.MODELS)
def test_every_family_evaluates_to_its_source(name, checkpoint, artifact):
    assert kl(artifact(checkpoint(name), max_context=40), checkpoint(name)) < 1e-5


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"quant": quant}) for name in ("llama", "deepseek_v3") for quant in ("int4", "fp8")]
    + [("llama", {"quant": "int4", "kv_dtype": "int8"})],
)
def test_a_gpu_target_loses_what_a_run_of_the_same_weights_loses(name, options, checkpoint, artifact):
    run = verify(artifact(checkpoint(name), max_context=40, **options), checkpoint(name), None, 40, False, None)
    found = kl(artifact(checkpoint(name), "h100", max_context=40, **options), checkpoint(name))
    assert found == pytest.approx(run.paths["decode"].mean_kl, rel=0.3)


def test_the_weights_come_from_the_artifact(checkpoint, artifact, tmp_path):
    path = Path(shutil.copy(artifact(checkpoint("llama")), tmp_path))
    assert kl(path, checkpoint("llama")) < 1e-9
    with Artifact(path) as opened:
        weights = opened.plan(opened.manifest["targets"][0])["weights"].values()
        offset, size = opened.span(next(weight["member"] for weight in weights if "down_proj.weight" in weight["name"]))
    with path.open("r+b") as file:
        for fill, least in ((b"\0", 0.01), (b"\xff", math.inf)):
            file.seek(offset)
            file.write(fill * size)
            file.flush()
            assert kl(path, checkpoint("llama")) >= least


def test_an_artifact_with_no_graph_is_refused(checkpoint):
    with pytest.raises(tscompile.BuildError, match="Build it again"):
        kl(Path(__file__).parents[1] / "fixtures/format-1/h100.tsa", checkpoint("llama"))
