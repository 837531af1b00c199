"""The ONNX back end, on onnxruntime's CPU provider."""

import json
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
from onnx.reference import ReferenceEvaluator
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import tscompile
import tsrun
from tscompile.cli import app
from tscompile.errors import BuildError
from tscompile.source_model import reference_logits
from tsrun.artifact import Artifact
from tsrun.devices.onnx import CANN, CPU, UPDATED, OnnxDevice

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma3", "phi3", "gpt2"]
# Each is in the graph-mode list of onnxruntime/core/providers/cann/cann_graph.cc.
CANN_OPERATORS = {
    *("Add", "And", "Cast", "Cos", "Div", "Erf", "Gather", "Gemm", "Greater", "Identity", "Less", "MatMul", "Mul"),
    *("Not", "ReduceMean", "ReduceSum", "Relu", "Reshape", "ScatterND", "Sigmoid", "Sin", "Slice", "Softmax", "Sqrt"),
    *("Sub", "Transpose", "Unsqueeze", "Where"),
}


def scaled(folder, name, factors):
    """A tiny checkpoint in which the tensors whose names contain a key are that many times larger."""
    tensors = load_file(path := tiny.save(folder, name) / "model.safetensors")
    for part, factor in factors.items():
        for key in (key for key in tensors if part in key):
            tensors[key] *= factor
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture
def in_real_f16(monkeypatch):
    """ONNX's own evaluator, which rounds to f16 wherever a graph says so. The CPU provider skips much of that."""

    def run(device, kernel, context, inputs, outputs):
        session, _ = device._session(kernel, context)
        lasting = {name: value.numpy() for name, value in device._bound.items()}
        feeds = {argument.name: (lasting | inputs)[argument.name] for argument in session.get_inputs()}
        evaluator = ReferenceEvaluator(device._artifact.read(device.plan["kernels"][kernel]["code"]))
        with np.errstate(over="ignore"):
            results = dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))
        for name, result in results.items():
            if name in outputs:
                outputs[name][:] = result
            else:
                device._bound[name.removesuffix(UPDATED)].update_inplace(result)

    monkeypatch.setattr(OnnxDevice, "_run", run)


@pytest.mark.parametrize("name", DENSE)
def test_families(checkpoint, load, name):
    model, ids = load(checkpoint(name), "onnx"), tiny.tokens(1100 if name == "llama" else 270)
    expected, last = reference_logits(checkpoint(name), ids), len(ids) - 1
    assert tiny.error(model.logits(ids, [3, 256, last]), expected[[3, 256, last]]) < 3e-3
    assert tiny.error(model.logits(ids[:14]), expected[:14]) < 3e-3
    assert tiny.error(model.logits(ids, [127, 128], stepwise=True), expected[127:129]) < 3e-3


@pytest.mark.parametrize("name", DENSE)
def test_graphs_suit_the_cann_provider(checkpoint, artifact, tmp_path, name):
    """It leaves to the host any other operator, and any whose inputs are all constant."""
    archive = zipfile.ZipFile(artifact(checkpoint(name), "ascend910b"))
    members = [member for member in archive.namelist() if member.endswith(".onnx")]
    assert len(members) == 4
    for member in members:
        onnx.checker.check_model(archive.read(member), full_check=True)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        for size in ("capacity", "context"):
            options.add_free_dimension_override_by_name(size, 8)
        onnxruntime.InferenceSession(archive.read(member), options)
        optimised = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "optimised.onnx"), strict_mode=True)
        for graph in (onnx.load_from_string(archive.read(member)).graph, optimised.graph):
            constants = {tensor.name for tensor in graph.initializer}
            assert {node.op_type for node in graph.node if not node.domain} <= CANN_OPERATORS
            assert not any(node.domain or constants.issuperset(node.input) for node in graph.node)
        assert all(size.dim_value for value in graph.value_info for size in value.type.tensor_type.shape.dim)


def test_batches_and_the_prefix_cache_keep_the_tokens(checkpoint, load):
    model, options = load(checkpoint("mistral"), "onnx"), {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    prompts = [tiny.tokens(150) + tiny.tokens(length, length) for length in (1, 7, 130, 40)] + [[5, 6]]
    model.generate(prompts[0], **options)
    sequences = [model.request(prompt, options).sequence for prompt in prompts]
    for sequence in sequences:
        model.engine.add(sequence)
    for prompt, sequence in zip(prompts, sequences, strict=True):
        tokens = list(model.engine.tokens(sequence))
        expected = reference_logits(checkpoint("mistral"), prompt + tokens)[len(prompt) - 1 : -1]
        assert (expected.max(1).values - expected[range(6), tokens]).max() < 0.01  # the best, but for near ties
    assert model.engine.scheduler.totals.cached_tokens >= 4 * 150  # a whole page, and a copied part of one


def test_the_cache_is_as_large_as_the_memory_limit_allows(checkpoint, artifact):
    path, ids = artifact(checkpoint("llama"), "onnx"), tiny.tokens(200)
    with tsrun.load(path, max_memory=12 << 20) as model:
        assert 200 <= model.context <= 512
        assert tiny.error(model.logits(ids, [199]), reference_logits(checkpoint("llama"), ids)[199:]) < 3e-3
    with tsrun.load(path) as usual, tsrun.load(path, max_memory=4 << 30) as large:
        assert large.engine.device.page_capacity > usual.engine.device.page_capacity == 256


def test_activations_past_the_range_of_f16(tmp_path, load, in_real_f16):
    folder, ids = scaled(tmp_path, "qwen3", {"gate_proj": 1000, "up_proj": 1000}), tiny.tokens(12)
    model, expected = load(folder, "onnx", max_context=16), reference_logits(folder, ids)
    assert tiny.error(model.logits(ids), expected) < 5e-3
    assert tiny.error(model.logits(ids, [11], stepwise=True), expected[11:]) < 5e-3


def test_a_key_past_the_range_of_f16_fails_only_its_own_request(tmp_path, load):
    tensors = load_file(path := tiny.save(tmp_path, "qwen3") / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][7, 0] = 100  # only token 7 meets the large gain
    tensors["model.layers.0.input_layernorm.weight"][0] = 1e6
    save_file(tensors, path, {"format": "pt"})
    model, options = load(tmp_path, "onnx"), {"max_tokens": 1, "temperature": 0}
    assert np.isfinite(model.logits([3, 4, 7, 5])).all(1).tolist() == [True, True, False, False]
    bad, good = (model.request(prompt, options).sequence for prompt in ([7] + [8] * 300, [3, 4, 5]))
    for sequence in (bad, good):
        model.engine.add(sequence)
    with pytest.raises(tsrun.Error, match="not finite"):
        list(model.engine.tokens(bad))
    assert list(model.engine.tokens(good)) == [reference_logits(tmp_path, [3, 4, 5])[-1].argmax()]
    assert np.isfinite(model.logits([8] * 300, [299])).all()  # in the same pages


def test_refusals(checkpoint, tmp_path):
    def build(folder, **options):
        tscompile.build(folder, tmp_path / "model.tsa", targets=["ascend910b"], **options)

    for folder, options, cause in (
        (checkpoint("llama"), {"quant": "int4"}, "without dequantization. Leave out --quant"),
        (checkpoint("llama"), {"kv_dtype": "int8"}, "Leave out --kv-dtype"),
        ("tests/fixtures/quantized/awq", {}, r"without quantized weights, and '.*q_proj.weight' is int4"),
        (checkpoint("qwen3_moe"), {}, "without a mixture of experts"),
        (checkpoint("deepseek_v3"), {}, "without latent attention"),
        (checkpoint("qwen3_5"), {}, "without a gated delta net"),
        (scaled(tmp_path / "large", "qwen3", {"1.mlp.down_proj": 1e4}), {}, "down_proj.weight' has values too large"),
    ):
        with pytest.raises(BuildError, match=cause):
            build(folder, **options)
    assert not (tmp_path / "model.tsa").exists()


@pytest.mark.parametrize("graph", ["copy", "step-1"])
def test_a_damaged_graph_is_not_blamed_on_the_provider(checkpoint, artifact, tmp_path, graph):
    with Artifact(artifact(checkpoint("llama"), "onnx")) as sound:
        data = bytearray(sound.mapping)
        data[sound.span(f"code/onnx/{graph}.onnx")[0]] ^= 1
    (tmp_path / "model.tsa").write_bytes(data)
    with pytest.raises(tsrun.ArtifactError, match="Copy it again"), tsrun.load(tmp_path / "model.tsa") as model:
        model.logits([5])


def test_ascend_needs_its_provider_except_under_emulation(checkpoint, artifact, monkeypatch):
    path = artifact(checkpoint("llama"), "ascend910b")
    with pytest.raises(tsrun.HardwareError, match=f"needs {CANN} .the onnxruntime-cann package"):
        tsrun.load(path)
    command = ["verify", str(path), "--against", str(checkpoint("llama")), "--emulate", "--tokens", "40", "--json"]
    verdict = json.loads(CliRunner().invoke(app, command).stdout)
    assert verdict["passed"] and "onnxruntime's CPU provider" in verdict["executed"]
    command[1] = str(artifact(checkpoint("llama"), "onnx"))
    command.remove("--emulate")
    assert json.loads(CliRunner().invoke(app, command).stdout)["executed"] == f"its ONNX graphs, on {CPU}"
    monkeypatch.setenv("TSRUN_ONNX_PROVIDER", "Imagined")
    with pytest.raises(tsrun.HardwareError, match=f"needs Imagined, and this onnxruntime has {CPU}"):
        tsrun.load(command[1])
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CANN, CPU])
    with pytest.warns(UserWarning), pytest.raises(tsrun.HardwareError, match="did not start"):
        tsrun.load(path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(tsrun.HardwareError, match=r"tsrun\[onnx\]"):
        tsrun.load(path)


def test_what_the_cann_provider_is_asked(checkpoint, artifact, monkeypatch):
    """The CPU provider stands in for it: a load compiles every graph, and puts each array on the device once."""
    sessions, places, upload = [], [], onnxruntime.OrtValue.ortvalue_from_numpy

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            sessions.append(providers)
            super().__init__(model, options, [CPU])

        def get_providers(self):
            return [CANN, CPU]

    def record(array, *place):
        places.append(place)
        return upload(array)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CANN, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", record)
    with tsrun.load(artifact(checkpoint("llama"), "ascend910b"), device="ascend910b:2", max_memory=60 << 20) as model:
        counts = len(sessions), len(places)
        assert model.generate(tiny.tokens(1100), max_tokens=3, ignore_eos=True).finish_reason == "length"
        assert counts == (len(sessions), len(places)) == (2 + 3 * 2, len(model.engine.device.plan["weights"]) + 4)
    assert set(places) == {("cann", 2)}
    assert sessions[-1] == [(CANN, {"device_id": 2, "precision_mode": "must_keep_origin_dtype"})]
