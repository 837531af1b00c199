"""Qwen3 with experts in place of its MLPs."""

from dataclasses import replace
from functools import cached_property, partial

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder, read_window
from tscompile.families.experts import Mixture, aligned, read_route


class Qwen3Moe(Decoder):
    @cached_property
    def mixture(self) -> Mixture:
        config = self.net.config
        route = read_route(config, "num_experts", 128, 8, "softmax")
        route = replace(route, normalised=config.flag("norm_topk_prob", False))
        inner = aligned(config, "moe_intermediate_size", 768)
        return Mixture(net=self.net, route=route, inner=inner, activation=self.activation)

    def feed_forward(self, x: str, name: str, layer: int) -> str:
        config = self.net.config
        dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list):
            config.refuse("mlp_only_layers", "it must be a list of layers")
        if layer in dense or (layer + 1) % config.integer("decoder_sparse_step", 1):
            return super().feed_forward(x, name, layer)
        return self.mixture(x, f"{name}.mlp")


def qwen3_moe(net: Network) -> str:
    config = net.config
    config.only({"layer_types": None})
    config.inert("max_window_layers", "sliding_window")  # a window, if it is on, is in every layer
    size, bias = (
        read_window(config) if config.flag("use_sliding_window", False) else None,
        config.flag("attention_bias", False),
    )
    decoder = partial(Qwen3Moe, net=net, vocabulary=151936, inner=6144, positions=32768, hidden=2048, layers=24)
    return decoder(kv_heads=4, qkv_bias=bias, out_bias=bias, qk_norm=True, window=lambda _: size).logits()
