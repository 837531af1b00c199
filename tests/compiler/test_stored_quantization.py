"""Checkpoints that real tools quantized keep their values."""

from dataclasses import replace

import pytest
import tiny
import torch
from quantized import (
    DOWN,
    FIXTURES,
    assert_tools_values,
    logits,
    opened,
)
from safetensors.torch import load_file

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.tensors import Safetensors
from tscompile.frontend import read_source
from tscompile.ir.quantized import TORCH_DTYPES
from tscompile.quant.stored import unpack

# The format of the MLP's down_proj, and those of other projections that differ from it.
FORMATS = {
    "awq": ("int4/64:f16+zeros", {}),
    "ct-fp8": ("fp8/64:bf16", dict.fromkeys(("q", "k", "v", "o", "gate", "up"), "fp8")),
    "ct-int4": (
        "int4/128:bf16",
        {"q": "int4/32:bf16+zeros", "k": "int4/32:bf16+zeros", "o": "int4/128:f16+zeros"}
        | dict.fromkeys(("v", "gate", "up"), "int4"),
    ),
    "ct-int8": ("int8", {"v": "int8/64:bf16+zeros", "o": "int8/128:f16+zeros"}),
    "ct-mxfp4": ("fp4/32:bf16+mx", {}),
    "ct-nvfp4": ("fp4/16:f16", {}),
    "fp8-block": ("fp8/64:f32", {}),
    "gptq-act-order": ("int4/32:f16", {}),
    "gptq-auto-round": ("int4/128:f16", dict.fromkeys(("q", "k", "v", "o", "gate", "up"), "int4")),
    "gptq-mixed": ("int4/64:f16+zeros", {"k": "None", "v": "int8/32:f16+zeros"}),
    "gptq-v2-int8": ("int8/64:f16+zeros", dict.fromkeys(("q", "k", "v", "o", "gate", "up"), "int8/128:f16+zeros")),
    "modelopt": ("fp4/16:f16", dict.fromkeys(("q", "k", "v", "o"), "fp8")),
}


@pytest.mark.parametrize("fixture", FORMATS)
def test_weights_are_those_that_the_tool_dequantizes(fixture):
    assert_tools_values(FIXTURES / fixture)


@pytest.mark.parametrize("fixture", FORMATS)
def test_each_weight_takes_its_cheapest_exact_format(fixture):
    tensors, (usual, others) = opened(FIXTURES / fixture), FORMATS[fixture]
    names = [name for name in tensors.names if name.endswith("_proj.weight")]
    assert len(names) == 7
    for name in names:
        data = tensors.read(name)
        kind = tensors.type(name, tuple(getattr(data, "codes", data).shape))
        assert str(kind.quantization) == others.get(name.split(".")[-2].removesuffix("_proj"), usual), name
        assert TORCH_DTYPES[kind.dtype] == tensors.read("model.norm.weight").dtype
        if form := kind.quantization:
            assert (data.format, data.codes.dtype, data.row_scales.dtype) == (form, torch.uint8, torch.float32)
            assert (data.scales is not None, data.zeros is not None) == (form.group > 0, form.zeros)
            assert not form.group or data.scales.dtype == TORCH_DTYPES[form.scale]


@pytest.mark.parametrize("fixture", FORMATS)
def test_the_graph_gives_the_reference_logits(fixture, caplog):
    expected = load_file(FIXTURES / fixture / "expected.safetensors")
    found = logits(FIXTURES / fixture, expected["tokens"].tolist())
    assert tiny.error(found, expected["logits"]) < 0.01  # the reference's weights are rounded to 16 bits
    assert "no effect" not in caplog.text


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("fixture", FORMATS)
def test_a_built_model_gives_the_reference_logits(load, fixture, target):
    expected, model = load_file(FIXTURES / fixture / "expected.safetensors"), load(FIXTURES / fixture, target)
    for stepwise in (False, True):
        assert tiny.error(model.logits(expected["tokens"].tolist(), stepwise=stepwise), expected["logits"]) < 0.03


def test_a_plain_checkpoint_is_left_alone(checkpoint):
    folder = checkpoint("llama")
    tensors = Safetensors(folder)
    assert unpack(tensors, Config(read_json(folder / "config.json")), folder) is tensors


@pytest.mark.parametrize("fixture", FORMATS)
def test_types_need_no_codes(fixture, monkeypatch):
    def read(self, name, original=Safetensors.read):
        assert not name.endswith(("qweight", ".weight", "weight_packed"))
        return original(self, name)

    monkeypatch.setattr(Safetensors, "read", read)
    inner = read_json(FIXTURES / fixture / "config.json")["intermediate_size"]
    assert opened(FIXTURES / fixture).type(f"{DOWN}.weight", (128, inner)).quantization


@pytest.mark.parametrize("fixture", FORMATS)
def test_the_settings_alone_imply_the_same_formats(fixture):
    def formats(random_weights):
        """But for the dtype of the scales, which settings do not give."""
        kinds = read_source(FIXTURES / fixture, None, random_weights).graph.types.values()
        return [(f := getattr(kind, "quantization", None)) and replace(f, scale="f32") for kind in kinds]

    assert [*filter(None, formats(True))] == [*filter(None, formats(False))]
