"""RoPE settings, under every spelling that configurations use, reduced to frequencies and a gain."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tscompile.checkpoint.config import Config, is_positive
from tscompile.families.blocks import Network
from tscompile.ir.ops import Rope

log = logging.getLogger("tscompile")


@dataclass(frozen=True)
class _Unscaled:
    network: Network
    settings: Config
    base: float
    frequencies: torch.Tensor  # in f32, as transformers rounds them
    positions: int  # max_position_embeddings
    original: int  # the context that the model was first trained for


Scaled = tuple[torch.Tensor, float]


def _default(rope: _Unscaled) -> Scaled:
    rope.network.limit_context(rope.positions)
    return rope.frequencies, 1.0


def _linear(rope: _Unscaled) -> Scaled:
    factor = rope.settings.number("factor")
    rope.network.limit_context(max(rope.positions, int(rope.positions * factor)), rope.positions)
    return rope.frequencies / factor, 1.0


def _dynamic(rope: _Unscaled) -> Scaled:
    """Frequencies change only past max_position_embeddings, where they would no longer match the cached keys."""
    rope.settings.number("factor")
    return _default(rope)


def _llama3(rope: _Unscaled) -> Scaled:
    factor, low, high = (rope.settings.number(name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = rope.frequencies * (rope.original / (2 * math.pi))
    kept = (turns > high).float() if high <= low else ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(rope.frequencies / factor, rope.frequencies, kept), _default(rope)[1]


def _yarn(rope: _Unscaled) -> Scaled:
    settings, pairs = rope.settings, len(rope.frequencies)
    factor = settings.number("factor", rope.positions / rope.original)
    rope.network.limit_context(max(rope.positions, int(rope.original * factor)))

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    def pair_with(turns: float) -> float:
        return pairs * math.log(rope.original / (2 * math.pi * turns)) / math.log(rope.base)

    low, high = pair_with(settings.number("beta_fast", 32)), pair_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)
    strengths = [settings.number(name) for name in ("mscale", "mscale_all_dim") if settings.get(name)]
    implied = gain(strengths[0]) / gain(strengths[1]) if len(strengths) == 2 else gain(1)
    return torch.lerp(rope.frequencies, rope.frequencies / factor, stretched), settings.number(
        "attention_factor", implied
    )


def _longrope(rope: _Unscaled) -> Scaled:
    """One artifact has one set of factors, since keys rotated with different sets cannot share a cache."""
    settings, pairs = rope.settings, len(rope.frequencies)
    rope.network.limit_context(rope.positions, min(rope.original, rope.positions))
    for name in ("short_factor", "long_factor"):
        values = settings.get(name)
        if not (isinstance(values, list) and len(values) == pairs and all(map(is_positive, values))):
            settings.refuse(name, f"it must be a list of {pairs} positive numbers")
    name = "long_factor" if rope.network.max_context > rope.original else "short_factor"
    log.warning(f"RoPE uses {name} at every position. A --max-context above {rope.original} selects long_factor.")
    factor = max(1, settings.number("factor", rope.positions / rope.original))
    implied = math.sqrt(1 + math.log(factor) / math.log(rope.original))
    return rope.frequencies / torch.tensor(settings.get(name)), settings.number("attention_factor", implied)


SCALINGS: dict[str, Callable[[_Unscaled], Scaled]] = {
    **{"default": _default, "linear": _linear, "dynamic": _dynamic, "llama3": _llama3},
    **{"yarn": _yarn, "longrope": _longrope, "su": _longrope},
}


def rope_settings(config: Config) -> dict[str, Any]:
    shared = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    values = {name: config.get(name) for name in shared}
    for section in ("rope_parameters", "rope_scaling"):
        values |= {name: value for name, value in config.section(section).items() if value is not None}
    return values


def read_rope(network: Network, head_dim: int, default_positions: int, values: dict[str, Any]) -> Rope:
    """Also sets the network's context limit, which depends on the scaling."""
    config = network.config
    settings = Config(values, "the RoPE settings of config.json")
    scale = settings.choice("rope_type" if "rope_type" in values else "type", SCALINGS, "default")
    base, dimensions = settings.number("rope_theta", 10000), int(head_dim * settings.number("partial_rotary_factor", 1))
    if head_dim % 2 or dimensions % 2 or not 0 < dimensions <= head_dim:
        settings.refuse("partial_rotary_factor", f"RoPE cannot pair {dimensions} of a head's {head_dim} dimensions")
    if base <= 1:
        settings.refuse("rope_theta", "it must be more than 1")
    positions = config.integer("max_position_embeddings", default_positions, least=2)
    original = settings.integer("original_max_position_embeddings", positions, least=2)
    unscaled = 1.0 / base ** (torch.arange(0, dimensions, 2).float() / dimensions)
    frequencies, gain = scale(_Unscaled(network, settings, base, unscaled, positions, original))
    for name in settings.unused(inert=("type", "finetuned")):
        settings.refuse(name, "tscompile does not implement that for this kind of RoPE")
    return Rope(head_dim, tuple(frequencies.tolist()), gain)
