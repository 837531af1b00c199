"""Qwen 3.5 and 3.6: gated delta nets, with gated attention in every few layers."""

from collections.abc import Callable

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder
from tscompile.families.rope import read_rope, rope_settings
from tscompile.ir.ops import Activation, Add, Attention, Multiply, Rope
from tscompile.ir.quantized import as_float
from tscompile.ir.recurrent import GatedDelta
from tscompile.ir.types import State, Weight

LARGEST_STATE_SIDE, MOST_TAPS = 128, 8
LAYER_TYPES = ("linear_attention", "full_attention")


def _read_state(net: Network) -> State:
    config = net.config
    heads, key_heads = config.integer("linear_num_value_heads", 32), config.integer("linear_num_key_heads", 16)
    if heads % key_heads:
        config.refuse("linear_num_key_heads", f"it must divide the {heads} value heads")

    def at_most(name: str, default: int, most: int) -> int:
        if (value := config.integer(name, default, least=2)) > most:
            config.refuse(name, f"kernels take at most {most}")
        return value

    sides = (at_most(f"linear_{part}_head_dim", 128, LARGEST_STATE_SIDE) for part in ("key", "value"))
    return State(heads, key_heads, next(sides), next(sides), at_most("linear_conv_kernel_dim", 4, MOST_TAPS))


class Qwen35(Decoder):
    def __post_init__(self) -> None:
        super().__post_init__()
        config, self.state = self.net.config, _read_state(self.net)
        period, layers = config.integer("full_attention_interval", 4), self.net.layers("num_hidden_layers", self.layers)
        self.kinds = config.get("layer_types", [LAYER_TYPES[(layer + 1) % period == 0] for layer in layers])
        if not (
            isinstance(self.kinds, list)
            and len(self.kinds) == len(layers)
            and all(kind in LAYER_TYPES for kind in self.kinds)
        ):
            config.refuse("layer_types", f"it must give each layer one of {', '.join(LAYER_TYPES)}")

    def ropes(self) -> Callable[[int], Rope]:
        """Multimodal RoPE gives each frequency one of three positions, and in text the three are equal."""
        given = rope_settings(self.net.config).items()
        settings = {k: v for k, v in given if v is not None and k not in ("mrope_section", "mrope_interleaved")}
        rope = read_rope(self.net, self.head_dim, self.positions, {"partial_rotary_factor": 0.25} | settings)
        return lambda layer: rope

    def norm(self, x: str, name: str, span: int | None = None) -> str:
        return self.net.rms_norm(x, name, self.epsilon, span, plus_one=True)

    def attention(self, x: str, name: str, layer: int) -> str:
        net, size, bias = self.net, self.head_dim, self.qkv_bias
        q, gate = net.split_linear(x, f"{name}.q_proj", [size, size], self.heads, bias)
        k, v = self.project(x, name, dict.fromkeys("kv", self.kv_heads * size), bias)
        gate = net(Activation("sigmoid"), gate)
        q, k = self.norm(q, f"{name}.q_norm", size), self.norm(k, f"{name}.k_norm", size)
        q, k = net(self.rope(layer), q, "positions"), net(self.rope(layer), k, "positions")
        mixed = net(Multiply(), net.attention(q, k, v, Attention(size, self.score_scale)), gate)
        return net.linear(mixed, f"{name}.o_proj", self.hidden, bias)

    def delta_net(self, x: str, name: str) -> str:
        net, state = self.net, self.state
        widths = {"qkv": state.channels, "z": state.heads * state.value_dim, "a": state.heads, "b": state.heads}
        inputs = [net.linear(x, f"{name}.in_proj_{part}", width, bias=False) for part, width in widths.items()]
        taps = net.rearranged(
            f"{name}.conv1d.weight",
            (state.channels, 1, state.taps),
            Weight((state.taps, state.channels), "f32"),
            lambda stored: as_float(stored)[:, 0].T,
        )
        rates, biases = (net.weight(f"{name}.{part}", state.heads) for part in ("A_log", "dt_bias"))
        gain = net.weight(f"{name}.norm.weight", state.value_dim)
        mixed = net(GatedDelta(state, self.epsilon), *inputs, taps, rates, biases, gain)
        return net.linear(mixed, f"{name}.out_proj", self.hidden, bias=False)

    def layer(self, x: str, name: str, layer: int) -> str:
        if self.kinds[layer] == "full_attention":
            return super().layer(x, name, layer)
        x = self.net(Add(), x, self.delta_net(self.norm(x, f"{name}.input_layernorm"), f"{name}.linear_attn"))
        return self.net(Add(), x, self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"))


def qwen3_5(net: Network) -> str:
    config = net.config
    config.only({"attn_output_gate": True, "mlp_only_layers": []})
    for name in ("hidden_act", "output_gate_type"):
        config.choice(name, {"silu": None, "swish": None}, "silu")
    net.skip(r"(model\.)?visual\..*", "the vision model, since artifacts take only text")
    net.skip(r"(model\.)?mtp\..*", "the layer for multi-token prediction, which only drafts tokens")
    decoder = Qwen35(
        net=net,
        vocabulary=248320,
        inner=12288,
        positions=32768,
        heads=16,
        kv_heads=4,
        head_dim=256,
        qkv_bias=config.flag("attention_bias", False),
    )
    return decoder.logits("model.language_model.", "language_model.model.", "language_model.")
