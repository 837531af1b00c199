"""Llama and its near relatives, which differ in biases, windows and a norm on q and k."""

from collections.abc import Callable

from tscompile.checkpoint.config import Config
from tscompile.families.blocks import ACTIVATIONS, Network
from tscompile.families.rope import read_rope
from tscompile.ir.ops import Activation, Add, Attention, Gather, Multiply


def _decoder(
    net: Network,
    *,
    vocabulary: int,
    inner: int,
    positions: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    window: Callable[[int], int | None] = lambda layer: None,
) -> str:
    """The numbers are the family's defaults, for settings that the configuration leaves out."""
    config, model = net.config, net.prefix("model.")
    hidden, heads = config.integer("hidden_size", 4096), config.integer("num_attention_heads", 32)
    kv_heads = config.integer(
        "num_key_value_heads", heads if "num_key_value_heads" in config.values else kv_heads or heads
    )
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    head_dim, inner = (
        config.integer("head_dim", head_dim or hidden // heads),
        config.integer("intermediate_size", inner),
    )
    epsilon, rope = config.number("rms_norm_eps", 1e-6), read_rope(net, head_dim, positions)
    activation = Activation(config.choice("hidden_act", ACTIVATIONS, "silu"))

    def attention(x: str, name: str, layer: int) -> str:
        q = net.linear(x, f"{name}.q_proj", heads * head_dim, qkv_bias)
        k = net.linear(x, f"{name}.k_proj", kv_heads * head_dim, qkv_bias)
        v = net.linear(x, f"{name}.v_proj", kv_heads * head_dim, qkv_bias)
        if qk_norm:
            q = net.rms_norm(q, f"{name}.q_norm", epsilon, head_dim)
            k = net.rms_norm(k, f"{name}.k_norm", epsilon, head_dim)
        q, k = net(rope, q, "positions"), net(rope, k, "positions")
        mixed = net.attention(q, k, v, Attention(head_dim, head_dim**-0.5, window(layer)))
        return net.linear(mixed, f"{name}.o_proj", hidden, out_bias)

    def mlp(x: str, name: str) -> str:
        gate, up = (net.linear(x, f"{name}.{part}_proj", inner, mlp_bias) for part in ("gate", "up"))
        return net.linear(net(Multiply(), net(activation, gate), up), f"{name}.down_proj", hidden, mlp_bias)

    embedding = net.weight(f"{model}embed_tokens.weight", config.integer("vocab_size", vocabulary), hidden)
    x = net(Gather(), embedding, "tokens")
    for layer in net.layers("num_hidden_layers", 32):
        name = f"{model}layers.{layer}"
        x = net(Add(), x, attention(net.rms_norm(x, f"{name}.input_layernorm", epsilon), f"{name}.self_attn", layer))
        x = net(Add(), x, mlp(net.rms_norm(x, f"{name}.post_attention_layernorm", epsilon), f"{name}.mlp"))
    x = net.rms_norm(net(Gather(), x, "outputs"), f"{model}norm", epsilon)
    return net.head(x, embedding, config.flag("tie_word_embeddings", False))


def _window(config: Config) -> int | None:
    """Null means no window, and an absent setting means the default one."""
    return config.integer("sliding_window", 4096) if config.values.get("sliding_window", True) is not None else None


def _qwen_windows(config: Config) -> Callable[[int], int | None]:
    size, first = config.get("sliding_window"), config.integer("max_window_layers", 28, least=0)
    size = _window(config) if config.flag("use_sliding_window", False) else None
    windows = {"full_attention": None} | ({"sliding_attention": size} if size else {})
    kinds, layers = config.get("layer_types"), config.integer("num_hidden_layers", 32)
    if kinds is None:
        return lambda layer: size if layer >= first else None
    if not (isinstance(kinds, list) and len(kinds) == layers and all(kind in list(windows) for kind in kinds)):
        config.refuse("layer_types", f"with these settings it must give each layer one of {', '.join(windows)}")
    return lambda layer: windows[kinds[layer]]


def llama(net: Network) -> str:
    bias, mlp_bias = net.config.flag("attention_bias", False), net.config.flag("mlp_bias", False)
    return _decoder(net, vocabulary=32000, inner=11008, positions=2048, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


def mistral(net: Network) -> str:
    net.config.only({"layer_types": None})
    size = _window(net.config)
    return _decoder(net, vocabulary=32000, inner=14336, positions=131072, kv_heads=8, window=lambda layer: size)


def qwen2(net: Network) -> str:
    window = _qwen_windows(net.config)
    return _decoder(net, vocabulary=151936, inner=22016, positions=32768, kv_heads=32, qkv_bias=True, window=window)


def qwen3(net: Network) -> str:
    bias, window = net.config.flag("attention_bias", False), _qwen_windows(net.config)
    return _decoder(
        net,
        vocabulary=151936,
        inner=22016,
        positions=32768,
        kv_heads=32,
        head_dim=128,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        window=window,
    )
