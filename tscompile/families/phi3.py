"""Phi-3: Llama's decoder, with q, k and v stored as one matrix, and gate and up as another."""

from collections.abc import Callable

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder, read_window
from tscompile.families.rope import read_rope, rope_settings
from tscompile.ir.ops import Rope


class Phi3(Decoder):
    def ropes(self) -> Callable[[int], Rope]:
        settings = rope_settings(self.net.config)
        settings["original_max_position_embeddings"] = self.net.config.get("original_max_position_embeddings", 4096)
        if settings.get("rope_type", settings.get("type")) == "yarn":  # the first checkpoints' name for it
            settings["rope_type"] = "longrope"
        rope = read_rope(self.net, self.head_dim, self.positions, settings)
        return lambda layer: rope

    def project(self, x: str, name: str, widths: dict[str, int], bias: bool) -> list[str]:
        return self.net.split_linear(x, f"{name}.{'qkv' if 'q' in widths else 'gate_up'}_proj", list(widths.values()))


def phi3(net: Network) -> str:
    net.config.only({"attention_bias": False, "mlp_bias": False, "lm_head_bias": False, "layer_types": None})
    size = read_window(net.config, None)
    return Phi3(
        net=net, vocabulary=32064, inner=8192, positions=4096, hidden=3072, epsilon=1e-5, window=lambda _: size
    ).logits()
