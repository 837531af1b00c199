import json
from pathlib import Path

import pytest
import tiny
import torch

import tscompile
from tscompile import passes
from tscompile.frontend import read_source
from tscompile.ir.ops import Linear
from tscompile.ir.quantized import as_float
from tscompile.ir.types import Quantization, Weight
from tscompile.ir.weights import materialise
from tscompile.quant import recipe
from tscompile.quant.options import Lossy
from tscompile.quant.rounding import round_plainly, round_with_compensation
from tscompile.quant.samples import Walk
from tscompile.quant.store import Store
from tscompile.quant.weights import quantize
from tscompile.source_model import reference_logits
from tscompile.targets import TARGETS
from tscompile.verify import agreement

WIDE = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
TEXTS = Path(__file__).parents[2] / "benchmarks" / "texts"


@pytest.mark.parametrize(
    ("format", "error"),
    [(Quantization("int4", 32), 0.1), (Quantization("int8"), 0.01), (Quantization("fp8"), 0.03)],
    ids=str,
)
def test_rounding_at_any_scale(format, error):
    torch.manual_seed(0)
    matrix = torch.randn(40, 96) * torch.logspace(-12, 12, 40)[:, None]
    matrix[3, :32] = matrix[5] = 0
    rounded = round_plainly(matrix, format).dequantize()
    assert ((rounded - matrix).norm(dim=1) <= 1.3 * error * matrix.norm(dim=1)).all()


def test_compensation_beats_plain_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    matrix, inputs, format = torch.randn(64, 160), torch.randn(999, 160).cumsum(1), Quantization("int4", 32)
    results = round_plainly(matrix, format), round_with_compensation(matrix, format, inputs.T @ inputs)
    plain, compensated = (((result.dequantize() - matrix) @ inputs.T).norm() for result in results)
    assert compensated < plain / 3


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(("quant", "most"), [("int4", 1.0), ("int8", 1.5)])
def test_calibration_keeps_the_model(checkpoint, name, quant, most):
    """Folding channel scales into gains, biases and up projections must cancel exactly."""
    folder = checkpoint(name, **WIDE) if name == "llama" else checkpoint(name, n_embd=64, n_inner=96)
    source, ids, errors = read_source(folder, None, False), tiny.tokens(64, seed=99), []
    for sequences in (None, [tiny.tokens(128, seed) for seed in range(16)]):
        graph, read = quantize(source.graph, source.tensors.read, quant, None, sequences, Store(), False)
        walk = Walk(graph, read, [ids])
        for node in graph.nodes:
            walk.advance(node)
        errors.append(tiny.error(walk.values[graph.result].cpu(), reference_logits(folder, ids)))
        assert all(
            as_float(materialise(graph.constants[w], read)).shape == graph.types[w].shape for w in graph.constants
        )
    assert errors[1] < most * errors[0]


@pytest.mark.parametrize(
    ("name", "quant", "error"), [("mistral", "int4", 0.3), ("gemma3", "int8", 0.06), ("gpt2", "fp8", 0.15)]
)
def test_a_quantized_build_follows_transformers(checkpoint, load, name, quant, error):
    folder, ids = checkpoint(name, **WIDE) if name == "mistral" else checkpoint(name), tiny.tokens(20)
    assert tiny.error(load(folder, quant=quant, max_context=64).logits(ids), reference_logits(folder, ids)) < error


def test_the_budget_goes_to_the_most_sensitive_matrices(checkpoint):
    graph = read_source(checkpoint("llama", **WIDE), None, False).graph
    units = recipe.units(graph)
    losses = {name: 1e3 if unit is units[2] else 1.0 for unit in units for name in unit}
    formats = recipe.mixed_formats(graph, 5.9, losses)
    assert [formats[name].bits for name in units[2]] == [8, 8]
    sizes = [Weight(graph.types[name].shape, "bf16", quantization=format) for name, format in formats.items()]
    assert 5.6 < 8 * sum(kind.bytes for kind in sizes) / sum(kind.shape[0] * kind.shape[1] for kind in sizes) <= 5.9
    with pytest.raises(tscompile.BuildError, match=r"needs 4\.9"):
        recipe.mixed_formats(graph, 4.1, losses)


@pytest.mark.parametrize(
    ("quant", "target", "expected"),
    [
        ("int4", "h100", ["int8", "blocks", "blocks", "expand"]),
        ("fp8", "h100", ["float", "float", "fp8", "fp8"]),
        ("int4", "x86-64-avx2", ["int8"] * 4),
        (None, "h100", ["float"] * 4),
    ],
)
def test_arithmetic_follows_format_target_and_bucket(tmp_path, quant, target, expected):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 2, "dtype": "bfloat16"})
    )
    model, chip, found = Lossy(quant).apply(read_source(tmp_path, None, True), Store(), False), TARGETS[target], []
    for tokens in (1, 16, 64, 4096):
        graph = passes.run(model.graph, passes.target_passes(chip) + passes.bucket_passes(chip, tokens, None))
        found.append([node.op.arithmetic for node in graph.leaves() if isinstance(node.op, Linear)][2])
    assert found == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "int3"}, "Choose from: int8"),
        ({"kv_dtype": "int4"}, "--kv-dtype"),
        ({"quant": "int8", "bits": 5}, "--bits"),
        ({"calibration": "text.txt"}, "no use"),
        ({"quant": "int4", "calibration": __file__}, "no tokenizer"),
    ],
)
def test_bad_options(checkpoint, tmp_path, options, message):
    with pytest.raises(tscompile.BuildError, match=message):
        tscompile.build(checkpoint("llama"), tmp_path / "m.tsa", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("qwen3", "host"),
        ("mistral", "host"),
        pytest.param("qwen2", "emulated", marks=pytest.mark.slow),
        ("mistral", "h100"),
        ("qwen2", "h100"),
    ],
)
def test_an_eight_bit_cache(checkpoint, load, name, target):
    model, ids = load(checkpoint(name), target, kv_dtype="int8", max_context=256), tiny.tokens(130)
    expected = reference_logits(checkpoint(name), ids)
    assert tiny.error(model.logits(ids, [5, 129]), expected[[5, 129]]) < 0.04
    assert tiny.error(model.logits(ids, [129], stepwise=True), expected[129:]) < 0.04
    assert "i8" in str(model.engine.device.plan["buckets"][0]["choices"])


@pytest.mark.slow
def test_a_real_model_in_eight_bits(smol, load):
    model = load(smol, quant="int8", kv_dtype="int8", max_context=512)
    for text in ("english.txt", "chinese.txt"):
        ids = model.tokenize((TEXTS / text).read_text("utf-8")[:200])
        assert agreement(reference_logits(smol, ids), torch.from_numpy(model.logits(ids))).mean_kl < 0.01
