"""Qwen 3.5 and 3.6: gated delta nets, with gated attention in every few layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder
from tscompile.families.experts import Mixture, aligned, read_route
from tscompile.families.heads import HeadNames, offer_head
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
        return self.net(Add(), x, self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), name, layer))


class Qwen35Moe(Qwen35):
    @cached_property
    def mixture(self) -> Mixture:
        config = self.net.config
        config.only({"norm_topk_prob": True, "decoder_sparse_step": 1})
        return Mixture(
            net=self.net,
            route=replace(read_route(config, "num_experts", 256, 8, "softmax"), normalised=True),
            inner=aligned(config, "moe_intermediate_size", 512),
            activation=self.activation,
            shared="shared_expert",
            shared_inner=config.integer("shared_expert_intermediate_size", 512),
            shared_gate="shared_expert_gate",
        )

    def feed_forward(self, x: str, name: str, layer: int) -> str:
        return self.mixture(x, f"{name}.mlp")


def _logits(net: Network, decoder: Callable[..., Qwen35]) -> str:
    config = net.config
    config.only({"attn_output_gate": True, "mlp_only_layers": []})
    for name in ("hidden_act", "output_gate_type"):
        config.choice(name, {"silu": None, "swish": None}, "silu")
    config.inert("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config.inert("language_model_only", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    config.inert("mamba_ssm_dtype")  # the state is always f32
    net.skip(r"(model\.)?visual\..*", "the vision model, since artifacts take only text")
    sizes = {"vocabulary": 248320, "inner": 12288, "positions": 32768, "heads": 16, "head_dim": 256}
    model = decoder(net=net, qkv_bias=config.flag("attention_bias", False), **sizes)
    offer_head(model, HeadNames("mtp"), 0, r"(model\.)?mtp\..*")
    return model.logits("model.language_model.", "language_model.model.", "language_model.")


def qwen3_5(net: Network) -> str:
    return _logits(net, partial(Qwen35, kv_heads=4))


def qwen3_5_moe(net: Network) -> str:
    return _logits(net, partial(Qwen35Moe, hidden=2048, layers=40, kv_heads=2))
