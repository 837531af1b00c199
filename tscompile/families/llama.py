"""Llama and its near relatives, which differ in biases, windows and a norm on q and k."""

from functools import partial

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder, read_layer_windows, read_window


def llama(net: Network) -> str:
    bias, mlp_bias = net.config.flag("attention_bias", False), net.config.flag("mlp_bias", False)
    decoder = partial(Decoder, net=net, vocabulary=32000, inner=11008, positions=2048)
    return decoder(qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias).logits()


def mistral(net: Network) -> str:
    net.config.only({"layer_types": None})
    size = read_window(net.config)
    return Decoder(net=net, vocabulary=32000, inner=14336, positions=131072, kv_heads=8, window=lambda _: size).logits()


def _qwen(net: Network) -> partial[Decoder]:
    config = net.config
    size, first = config.get("sliding_window"), config.integer("max_window_layers", 28, least=0)
    size = read_window(config) if config.flag("use_sliding_window", False) else None
    window = read_layer_windows(config, 32, size, lambda layer: layer >= first)
    return partial(Decoder, net=net, vocabulary=151936, inner=22016, positions=32768, kv_heads=32, window=window)


def qwen2(net: Network) -> str:
    return _qwen(net)(qkv_bias=True).logits()


def qwen3(net: Network) -> str:
    bias = net.config.flag("attention_bias", False)
    return _qwen(net)(head_dim=128, qkv_bias=bias, out_bias=bias, qk_norm=True).logits()
