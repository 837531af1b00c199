"""The decoder that Llama began: RMS norms, RoPE and a gated MLP. A family overrides the parts that it changes."""

from collections.abc import Callable
from dataclasses import dataclass

from tscompile.checkpoint.config import Config
from tscompile.families.blocks import ACTIVATIONS, Network
from tscompile.families.rope import read_rope, rope_settings
from tscompile.ir.ops import Activation, Add, Attention, Gather, Multiply, Rope

Windows = Callable[[int], int | None]


def read_window(config: Config, default: int | None = 4096) -> int | None:
    """Null means no window, and an absent setting means the default one."""
    return (
        config.integer("sliding_window", default) if config.values.get("sliding_window", default) is not None else None
    )


def read_layer_windows(config: Config, layers: int, size: int | None, slides: Callable[[int], bool]) -> Windows:
    """`slides` says which layers have the window when the configuration has no `layer_types`."""
    windows = {"full_attention": None} | ({"sliding_attention": size} if size else {})
    kinds, layers = config.get("layer_types"), config.integer("num_hidden_layers", layers)
    if kinds is None:
        return lambda layer: size if slides(layer) else None
    if not (isinstance(kinds, list) and len(kinds) == layers and all(kind in list(windows) for kind in kinds)):
        config.refuse("layer_types", f"with these settings it must give each layer one of {', '.join(windows)}")
    return lambda layer: windows[kinds[layer]]


@dataclass(kw_only=True)
class Decoder:
    """The numbers are the family's defaults, which the configuration's settings then replace."""

    net: Network
    vocabulary: int
    inner: int
    positions: int
    hidden: int = 4096
    layers: int = 32
    heads: int = 32
    kv_heads: int = 0  # as many as the heads
    head_dim: int = 0  # an equal share of the width
    epsilon: float = 1e-6
    tied: bool = False
    activation_setting: tuple[str, str] = ("hidden_act", "silu")
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: Windows = lambda layer: None

    def __post_init__(self) -> None:
        config = self.net.config
        self.hidden = config.integer("hidden_size", self.hidden)
        self.heads = config.integer("num_attention_heads", self.heads)
        kv_heads = self.heads if "num_key_value_heads" in config.values else self.kv_heads or self.heads
        self.kv_heads = config.integer("num_key_value_heads", kv_heads)
        if self.heads % self.kv_heads:
            config.refuse("num_key_value_heads", f"it must divide the {self.heads} attention heads")
        self.head_dim = self.net.check_head(config.integer("head_dim", self.head_dim or self.hidden // self.heads))
        self.inner = config.integer("intermediate_size", self.inner)
        self.epsilon = config.number("rms_norm_eps", self.epsilon)
        setting, default = self.activation_setting
        self.activation = Activation(config.choice(setting, ACTIVATIONS, default))
        self.score_scale: float = self.head_dim**-0.5
        self.rope = self.ropes()

    def ropes(self) -> Callable[[int], Rope]:
        rope = read_rope(self.net, self.head_dim, self.positions, rope_settings(self.net.config))
        return lambda layer: rope

    def embed(self, table: str) -> str:
        return self.net(Gather(), table, "tokens")

    def norm(self, x: str, name: str, span: int | None = None) -> str:
        return self.net.rms_norm(x, name, self.epsilon, span)

    def project(self, x: str, name: str, widths: dict[str, int], bias: bool) -> list[str]:
        """Several projections of one input: q, k and v, or gate and up."""
        return [self.net.linear(x, f"{name}.{part}_proj", width, bias) for part, width in widths.items()]

    def attention(self, x: str, name: str, layer: int) -> str:
        net, size = self.net, self.head_dim
        widths = {"q": self.heads * size, "k": self.kv_heads * size, "v": self.kv_heads * size}
        q, k, v = self.project(x, name, widths, self.qkv_bias)
        if self.qk_norm:
            q, k = self.norm(q, f"{name}.q_norm", size), self.norm(k, f"{name}.k_norm", size)
        q, k = net(self.rope(layer), q, "positions"), net(self.rope(layer), k, "positions")
        mixed = net.attention(q, k, v, Attention(size, self.score_scale, self.window(layer)))
        return net.linear(mixed, f"{name}.o_proj", self.hidden, self.out_bias)

    def mlp(self, x: str, name: str) -> str:
        gate, up = self.project(x, name, {"gate": self.inner, "up": self.inner}, self.mlp_bias)
        gated = self.net(Multiply(), self.net(self.activation, gate), up)
        return self.net.linear(gated, f"{name}.down_proj", self.hidden, self.mlp_bias)

    def feed_forward(self, x: str, name: str, layer: int) -> str:
        return self.mlp(x, f"{name}.mlp")

    def layer(self, x: str, name: str, layer: int) -> str:
        x = self.net(Add(), x, self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer))
        return self.net(Add(), x, self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), name, layer))

    def logits(self, *prefixes: str) -> str:
        net, config, model = self.net, self.net.config, self.net.prefix(*prefixes, "model.")
        table = net.weight(f"{model}embed_tokens.weight", config.integer("vocab_size", self.vocabulary), self.hidden)
        x = self.embed(table)
        for layer in net.layers("num_hidden_layers", self.layers):
            x = self.layer(x, f"{model}layers.{layer}", layer)
        x = self.norm(net(Gather(), x, "outputs"), f"{model}norm")
        return net.head(x, table, config.flag("tie_word_embeddings", self.tied))
