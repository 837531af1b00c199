"""Every weight format on each back end, against the reference evaluator on the same rounded values."""

from dataclasses import replace

import pytest
import tiny
import torch

from tscompile import planning
from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.tensors import Tensors
from tscompile.families import read_model
from tscompile.frontend import read_source
from tscompile.ir.quantized import TORCH_DTYPES, Quantized
from tscompile.ir.types import Quantization
from tscompile.passes import arithmetic
from tscompile.quant.assumed import MXFP4
from tscompile.quant.samples import Walk
from tscompile.targets import TARGETS

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 384, "num_hidden_layers": 1}
FORMATS = [
    Quantization("int4", 32),
    Quantization("int4", 128, "bf16", zeros=True),
    Quantization("int4", 16, "f32"),
    Quantization("int8"),
    Quantization("int8", 64, zeros=True),
    Quantization("fp8"),
    Quantization("fp8", 128, "f32"),
    Quantization("fp4", 32, "bf16"),
    Quantization("fp4", 16),
]
OTHER_X86 = ["x86-64-avx512-vnni", "x86-64-avx512", "x86-64-avx2-vnni"]


class RandomCodes(Tensors):
    """A checkpoint with every matrix replaced by random codes, and the columns of some shuffled."""

    def __init__(self, inner, format):
        self.inner, self.format = inner, format

    @property
    def names(self):
        return self.inner.names

    def type(self, name, shape):
        return replace(self.inner.type(name, shape), quantization=self.format if len(shape) == 2 else None)

    def column_order(self, name):
        return tuple(index * 5 % 128 for index in range(128)) if self.format.zeros and "o_proj" in name else None

    def read(self, name):
        data, format = self.inner.read(name), self.format
        if data.ndim == 1:
            return data
        torch.manual_seed(self.names.index(name))
        codes, groups = torch.randint(2**format.bits, data.shape), (len(data), data.shape[1] // (format.group or 1))
        codes = (
            (torch.randn(data.shape) * 4).to(torch.float8_e4m3fn).view(torch.uint8)
            if format.element == "fp8"
            else codes
        )
        scales = (torch.rand(groups) + 0.5).to(TORCH_DTYPES[format.scale]) if format.group else None
        scales = (scales.float().log2() * 3).round().exp2().to(scales.dtype) if format.mx else scales
        zeros = torch.randint(-8, 8, groups, dtype=torch.int8) if format.zeros else None
        coded = Quantized(format, codes.to(torch.uint8), torch.ones(len(data)), scales, zeros)
        return replace(coded, row_scales=1 / coded.dequantize().norm(dim=1))


def evaluate(source, ids):
    walk = Walk(source.graph, source.tensors.read, [ids])
    for node in source.graph.nodes:
        walk.advance(node)
    return walk.values[source.graph.result].cpu()


@pytest.fixture
def coded(monkeypatch, tmp_path):
    """Makes builds of the returned folder use random codes."""

    def prepare(format, **sizes):
        source = read_source(tiny.save(tmp_path, "llama", **SIZES | sizes), 256, False)
        tensors = RandomCodes(source.tensors, format)
        source = replace(
            source, tensors=tensors, graph=read_model(Config(read_json(tmp_path / "config.json")), tensors).graph
        )
        monkeypatch.setattr(planning, "read_source", lambda *_, **__: source)
        return tmp_path, source

    return prepare


def check(model, source, tolerance=0.03, counts=()):
    ids = tiny.tokens(70)
    expected = evaluate(source, ids)
    assert tiny.error(model.logits(ids, [9, 69]), expected[[9, 69]]) < tolerance
    for count in counts:
        assert tiny.error(model.logits(ids[:count]), expected[:count]) < tolerance
    assert tiny.error(model.logits(ids[:7], [6], stepwise=True), expected[6:7]) < tolerance


@pytest.mark.parametrize("target", ["x86-64-avx512-bf16", "x86-64-avx2", "h100"])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_formats(coded, load, format, target):
    folder, source = coded(format)
    check(load(folder, target), source, counts=(11, 40))


@pytest.mark.parametrize(
    ("format", "target"),
    [
        *((FORMATS[0], "x86-64-avx512"), (FORMATS[3], "x86-64-avx512"), (FORMATS[0], "x86-64-avx2-vnni")),
        (FORMATS[1], "emulated"),
        *(pytest.param(format, name, marks=pytest.mark.slow) for format in FORMATS[1:] for name in OTHER_X86),
        *(pytest.param(FORMATS[index], "emulated", marks=pytest.mark.slow) for index in (6, 8)),
    ],
    ids=str,
)
def test_formats_on_slower_paths(coded, load, format, target):
    folder, source = coded(format)
    check(load(folder, target), source)


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if "qemu" in target.evidence])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_formats_under_qemu(coded, load, format, target):
    folder, source = coded(format)
    check(load(folder, target), source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "format", "arithmetic_used"),
    [
        ("mi350", MXFP4, "block_scaled"),
        ("mi300", Quantization("fp8"), "by fp8"),
        ("a100", Quantization("fp8"), "by float"),
        ("hygon-z100", FORMATS[1], "by float"),
    ],
    ids=str,
)
def test_formats_with_the_primitives_of_other_gpus(coded, load, monkeypatch, target, format, arithmetic_used):
    monkeypatch.setattr(arithmetic, "_seconds", lambda problem, option, target: option != "fp8")
    monkeypatch.setattr(arithmetic, "ROUNDING_SIDE", 0)
    folder, source = coded(format, intermediate_size=128)
    model, ids = load(folder, f"emulated {target}"), tiny.tokens(5)
    assert arithmetic_used in str(model.engine.device.plan["buckets"][1]["choices"])
    expected, tolerance = evaluate(source, ids), 0.1 if arithmetic_used == "by fp8" else 0.03
    assert tiny.error(model.logits(ids), expected) < tolerance
    assert tiny.error(model.logits(ids[:1]), expected[:1]) < 0.03


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("element", ["int8", "fp8"])
def test_rows_that_are_not_whole_blocks(coded, load, element, target):
    folder, source = coded(Quantization(element), hidden_size=40, intermediate_size=75)
    check(load(folder, target), source)


@pytest.mark.parametrize("target", [pytest.param("emulated", marks=pytest.mark.slow), "h100"])
@pytest.mark.parametrize(("element", "choice", "tolerance"), [("fp8", "fp8", 0.1), ("int8", "expand", 0.03)])
def test_arithmetic_for_many_rows(coded, load, monkeypatch, target, element, choice, tolerance):
    monkeypatch.setattr(arithmetic, "_seconds", lambda problem, option, target: option != choice)
    monkeypatch.setattr(arithmetic, "ROUNDING_SIDE", 0)
    folder, source = coded(Quantization(element), num_hidden_layers=2, intermediate_size=75)
    model = load(folder, target)
    if choice == "fp8" and "fp8" not in TARGETS[model.target].rates.operations:  # with --as-ptx
        pytest.skip("it has no fp8 tensor cores")
    assert f"by {choice}" in str(model.engine.device.plan["buckets"][-1]["choices"])
    check(model, source, tolerance)


@pytest.mark.parametrize(
    ("format", "target", "hidden", "blocks"),
    [
        pytest.param(FORMATS[1], "emulated", 128, 3, marks=pytest.mark.slow),
        *((format, "h100", 128, 37) for format in (FORMATS[1], FORMATS[3], Quantization("int4", 128))),
        (Quantization("int8", 128, zeros=True), "h100", 128, 37),
        *((Quantization(element, 128), "h100", 2048, 65) for element in ("int4", "int8")),
    ],
    ids=str,
)
def test_integer_tensor_cores(coded, load, monkeypatch, format, target, hidden, blocks):
    """37 blocks take several turns, and leave warps out of the last. 65 get the schedules of tall and deep matrices.

    Decoding rounds its input as coarsely, so its usual error is the measure. In both, a few tokens have far more.
    """
    monkeypatch.setattr(arithmetic, "ROUNDING_SIDE", 0)
    folder, source = coded(format, hidden_size=hidden, intermediate_size=128 * blocks)
    model, prompts = load(folder, target), [tiny.tokens(64, seed) for seed in range(6)]
    assert "by blocks" in str(model.engine.device.plan["buckets"][2]["choices"])
    expected = [evaluate(source, ids) for ids in prompts]
    if target != "h100":
        assert tiny.error(model.logits(prompts[0][:11]), expected[0][:11]) < 0.03
        return

    def errors(count, **options):
        found = (model.logits(ids[:count], **options) for ids in prompts)
        return torch.stack([tiny.row_errors(a, b[:count]) for a, b in zip(found, expected, strict=True)])

    decoded = errors(64, stepwise=True)
    assert decoded.median() < 0.03
    for count in (5, 8, 11, 16, 17, 40, 64):
        found = errors(count)
        assert found.median() < 1.5 * decoded[:, :count].median(), count
        assert found.median(0).values.max() < 4 * decoded.median(), count  # no row of a tile is worse in every prompt
