"""Merges a PEFT LoRA adapter into the tensors of its base model, as each is read."""

import re
from collections import defaultdict

import torch

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.source import Location
from tscompile.checkpoint.tensors import Tensors
from tscompile.errors import CheckpointError
from tscompile.ir.quantized import Data, as_float
from tscompile.ir.types import Weight

KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(?:base_layer\.)?"
    r"(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?|weight|bias)"
)
ROLES = {"lora_A.weight": "A", "lora_embedding_A": "A", "lora_B.weight": "B", "lora_embedding_B": "B"}
ROLES |= {"lora_magnitude_vector": "magnitude", "lora_magnitude_vector.weight": "magnitude", "lora_B.bias": "shift"}
ROLES |= {"weight": "whole", "bias": "whole"}
HEAD, EMBEDDING = "lm_head.weight", re.compile(r"(.*\.)?(embed_tokens|wte)\.weight")
# These have a row for each input. PEFT's `fan_in_fan_out` describes only the last layer that it adapted.
TRANSPOSED = re.compile(r"(.*\.)?(embed_tokens|wte|wpe|c_attn|c_proj|c_fc)\.weight")
# Settings that choose or train the adapted layers. The adapter's tensors show their result.
INERT = {
    *("auto_mapping", "base_model_name_or_path", "bias", "eva_config", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout", "megatron_core"),
    *("modules_to_save", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config"),
    *("target_modules", "task_type", "use_dora", "unsloth_fixed"),
}


class Merged(Tensors):
    """An adapter that changes the embedding or the head of a tied model unties them, as it does in PEFT."""

    def __init__(self, base: Tensors, adapter: Location, tied: bool) -> None:
        self._settings = settings = Config(read_json(adapter.folder / "adapter_config.json"), "adapter_config.json")
        settings.choice("peft_type", {"LORA": None})
        if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            settings.refuse("init_lora_weights", "that method changed the base model. Save it as a plain LoRA")
        self._alpha, self._rank_power = (
            settings.number("lora_alpha", 8),
            0.5 if settings.flag("use_rslora", False) else 1,
        )
        self._alphas = Config(settings.section("alpha_pattern"), "alpha_pattern of adapter_config.json")
        for name in settings.unused(INERT):
            if settings.values[name]:
                settings.refuse(name, "tscompile does not implement that. Merge the adapter with PEFT first")
        self._base, self._adapter, self._file = base, adapter.tensors(), adapter.weights
        self._sources = {name: name for name in base.names}
        if tied and (embedding := next(filter(EMBEDDING.fullmatch, base.names), None)):
            self._sources.setdefault(HEAD, embedding)
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        self._modules: dict[str, str] = {}
        for key in self._adapter.names:
            self._place(key)
        self.unties = any(name == HEAD or EMBEDDING.fullmatch(name) for name in self._parts)
        if not self.unties and HEAD not in base:
            self._sources.pop(HEAD, None)

    def _place(self, key: str) -> None:
        if match := KEY.fullmatch(key):
            name = f"{match['module']}.{'bias' if match['part'].endswith('bias') else 'weight'}"
            for target in (name, name.partition(".")[2]):  # a base that was saved without its head has no prefix
                if target in self._sources:
                    self._parts[target][ROLES[match["part"]]], self._modules[target] = key, match["module"]
                    return
        raise CheckpointError(f"{self._file} has {key}, which fits no tensor of this model. Build its own base model.")

    @property
    def names(self) -> list[str]:
        return list(self._sources)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def column_order(self, name: str) -> tuple[int, ...] | None:
        return self._base.column_order(self._sources.get(name, name))

    def type(self, name: str, shape: tuple[int, ...]) -> Weight:
        kind, parts = self._base.type(self._sources.get(name, name), shape), self._parts.get(name, {})
        if parts and kind.quantization:
            raise CheckpointError(f"an adapter cannot be merged into {name}, which is quantized. Use the plain model.")
        if ("A" in parts) != ("B" in parts) or ("magnitude" in parts and "A" not in parts):
            raise CheckpointError(f"{self._file} lacks lora_A or lora_B for {name}. Save the adapter again.")
        outputs, *inputs = shape[::-1] if TRANSPOSED.fullmatch(name) else shape
        rank = self._adapter.header(parts["A"])[1][:1] if "A" in parts else ()
        shapes = {"A": (*rank, *inputs), "B": (outputs, *rank), "magnitude": (outputs,)}
        for role, key in parts.items():
            if (found := self._adapter.header(key)[1]) != shapes.get(role, shape) or 0 in found:
                raise CheckpointError(
                    f"in {self._file}, {key} has shape {list(found)}, which does not fit {name} of {list(shape)}. "
                    "Build the adapter's own base model."
                )
        return kind

    def _scale(self, name: str) -> float:
        rank = self._adapter.header(self._parts[name.rpartition(".")[0] + ".weight"]["A"])[1][0]
        alpha = self._alpha
        for pattern in reversed(list(self._alphas.values)):  # the first match wins
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", self._modules[name]):
                    alpha = self._alphas.number(pattern)
            except re.error:
                self._settings.refuse("alpha_pattern", "its keys must be regular expressions")
        return float(alpha / rank**self._rank_power)

    def read(self, name: str) -> Data:
        data = self._base.read(self._sources[name])
        if name not in self._parts:
            return data
        assert isinstance(data, torch.Tensor)
        parts = {role: as_float(self._adapter.read(key)) for role, key in self._parts[name].items()}
        merged = parts.get("whole", data).float()
        if "shift" in parts:
            merged = merged + self._scale(name) * parts["shift"]
        if "A" in parts:
            flip = torch.t if TRANSPOSED.fullmatch(name) else torch.as_tensor
            rows = torch.addmm(flip(merged), parts["B"], parts["A"], alpha=self._scale(name))
            if "magnitude" in parts:  # DoRA
                rows *= (parts["magnitude"] / rows.norm(dim=1))[:, None]
            merged = flip(rows)
        return merged.to(data.dtype)
