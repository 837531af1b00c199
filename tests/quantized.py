"""Opening, editing and making quantized checkpoints. `fixtures/quantized/make.py` tells how the fixtures were made."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.tensors import Safetensors
from tscompile.frontend import read_source
from tscompile.ir.reference import Evaluator
from tscompile.quant.stored import unpack
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

FIXTURES = Path(__file__).parent / "fixtures" / "quantized"
SAMPLE_STRIDE = 67
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def opened(folder):
    return unpack(Safetensors(folder), Config(read_json(folder / "config.json")), folder)


def values(tensors, name):
    """The dequantized weight, with its columns in the model's order."""
    weight, order = tensors.read(name).dequantize(), tensors.column_order(name)
    return weight if order is None else weight[:, torch.tensor(order).argsort()]


def logits(folder, ids):
    source, step = read_source(folder, None, False), Step(128)
    step.add(ids, 0, [0])
    step.outputs.extend(Output(row, 0, Sampling(), 0) for row in range(len(ids)))
    return Evaluator(source.graph, source.tensors.read)(step)


def assert_tools_values(folder):
    """Tools round a weight to the model's dtype. NVFP4 has two scales, and the order of multiplying shows."""
    tensors = opened(folder)
    with safe_open(folder / "expected.safetensors", "pt") as file:
        hashes = {name: digest for name, digest in file.metadata().items() if name != "tool"}
        assert len(hashes) >= 6
        for name, digest in hashes.items():
            sample, found = file.get_tensor(name), values(tensors, name)
            torch.testing.assert_close(
                found.flatten()[::SAMPLE_STRIDE], sample.float(), rtol=2 * torch.finfo(sample.dtype).eps, atol=1e-7
            )
            if str(tensors.read(name).format) != "fp4/16:f16":
                rounded = found.to(sample.dtype).float() + 0.0
                assert hashlib.sha256(rounded.contiguous().numpy()).hexdigest() == digest, name


def write_json(path, value):
    path.write_text(json.dumps(value), "utf-8")


def edited(tmp_path, fixture, change=None, **settings):
    """A copy, with `change` applied to its tensors, and these quantization settings in config.json alone."""
    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*quant*.json"))
    config, tensors = read_json(tmp_path / "config.json"), load_file(FIXTURES / fixture / "model.safetensors")
    config["quantization_config"] |= settings
    write_json(tmp_path / "config.json", config)
    if change:
        change(tensors)
        save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def module(tmp_path, settings, **parts):
    """A checkpoint of one module, `m`."""
    write_json(tmp_path / "config.json", {"quantization_config": settings})
    save_file({f"m.{part}": tensor.contiguous() for part, tensor in parts.items()}, tmp_path / "model.safetensors")
    return opened(tmp_path)


def words(fields):
    """Each row's nibbles in int32s, lowest first."""
    return (fields.long().unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(2).int()


def random(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def scheme(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
