"""Random checkpoints made from published configurations, in the formats that those ship in."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from tscompile.checkpoint.config import Config
from tscompile.quant.assumed import assumed_formats
from tscompile.quant.stored_settings import read_settings

RELATIVES = {"kimi_k2": "deepseek_v3", "mixtral": "minimax_m2"}


def located(name):
    """A published file or folder. They stay under their publishers' licences, and so lie beside the checkout."""
    if not (path := Path(__file__).parents[2] / "shared/models" / name).exists():
        pytest.skip(f"needs {path}")
    return path


def config_of(name):
    return json.loads((located(name) / "config.json").read_bytes())


def _words(codes):
    return (codes.long().unflatten(1, (-1, 8)) << 4 * torch.arange(8, device=codes.device)).sum(2).int()


def _fp8(matrix):
    scales = (torch.rand([-(-side // 128) for side in matrix.shape], device=matrix.device) + 0.5) * matrix.std() / 32
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(matrix), : matrix.shape[1]]
    return {"weight": (matrix / spread).clamp(-448, 448).to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def _integers(matrix, group, zeros):
    scales = matrix.unflatten(1, (-1, group)).abs().amax(2) / 7
    return (matrix.unflatten(1, (-1, group)) / scales[..., None] + zeros).round().clamp(0, 15).flatten(1), scales


def _compressed(matrix):
    codes, scales = _integers(matrix, 32, 8)
    return {
        "weight_packed": _words(codes),
        "weight_scale": scales.bfloat16(),
        "weight_shape": torch.tensor(matrix.shape),
    }


def _awq(matrix):
    zeros = torch.randint(7, 10, (len(matrix), matrix.shape[1] // 128), device=matrix.device)
    codes, scales = _integers(matrix, 128, zeros[..., None])
    qweight, qzeros = (
        _words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)) for x in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}


def _quantized(tensors, settings, device):
    formats = assumed_formats(settings)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 2 and formats(module, tensor.shape[1]):
            pack = {"fp8": _fp8, "compressed-tensors": _compressed, "awq": _awq}[settings.get("quant_method")]
            parts = pack(tensor.to(device).float())
            yield from ((f"{module}.{part}", array.contiguous().cpu()) for part, array in parts.items())
        else:
            yield name, tensor


def save(folder, name, **changes):
    """Only the settings that the configuration has are changed."""
    whole = config_of(name)
    text = whole.get("text_config", whole)
    text |= {key: value for key, value in changes.items() if text.get(key)} | {"vocab_size": 301}
    for level in (whole, text):
        level |= {key: 2 for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in level}
    plain = {key: value for key, value in text.items() if key not in ("model_type", "quantization_config", "auto_map")}
    config = transformers.AutoConfig.for_model(RELATIVES.get(text["model_type"], text["model_type"]), **plain)
    torch.manual_seed(0)
    with torch.device(device := "cuda" if torch.cuda.is_available() else "cpu"):
        model = tiny.randomised(transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype))
    model.save_pretrained(folder)
    del model
    prefix, path = "language_model." * (text is not whole), folder / "model.safetensors"
    tensors = dict(
        _quantized({prefix + key: x for key, x in load_file(path).items()}, read_settings(Config(whole)), device)
    )
    if prefix:
        tensors["vision_tower.patch_embed.proj.weight"] = torch.zeros(2, 2)
    if text.get("num_nextn_predict_layers"):
        tensors[f"model.layers.{text['num_hidden_layers']}.eh_proj.weight"] = torch.zeros(2, 2)
    save_file(tensors, folder / "new.safetensors", {"format": "pt"})
    (folder / "new.safetensors").replace(path)
    (folder / "config.json").write_text(json.dumps(whole))
    torch.cuda.empty_cache()
    return folder
