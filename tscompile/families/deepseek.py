"""DeepSeek V2 and V3, and Kimi K2, which is V3: multi-head latent attention, and routed and shared experts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder
from tscompile.families.experts import Mixture, aligned, read_route
from tscompile.families.heads import HeadNames, offer_head
from tscompile.families.rope import read_rope, rope_settings
from tscompile.ir.ops import DecoupledAttention, Rope, Route

LATENT_EPSILON = 1e-6  # whatever rms_norm_eps says
LARGEST_LATENT = 512


@dataclass(kw_only=True)
class DeepSeek(Decoder):
    route: Route
    expert_inner: int
    shared_experts: int
    dense_layers: int
    bias: str | None = None

    def __post_init__(self) -> None:
        config = self.net.config
        config.only({"attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1})
        config.inert("qk_head_dim", "head_dim")  # transformers saves these, and derives them again
        self.plain_dim = self.net.check_head(aligned(config, "qk_nope_head_dim", 128))
        self.value_dim = self.net.check_head(aligned(config, "v_head_dim", 128))
        self.rotary_dim = self.net.check_head(config.integer("qk_rope_head_dim", 64))
        self.latent = aligned(config, "kv_lora_rank", 512)
        if self.latent > LARGEST_LATENT:
            config.refuse("kv_lora_rank", f"kernels take at most {LARGEST_LATENT}")
        self.query_rank = config.integer("q_lora_rank", 1536) if config.values.get("q_lora_rank", 1) else 0
        config.inert("q_lora_rank")
        self.head_dim = self.rotary_dim
        super().__post_init__()
        if self.kv_heads != self.heads:
            config.refuse("num_key_value_heads", f"latent attention needs one for each of the {self.heads} heads")
        self.score_scale = (self.plain_dim + self.rotary_dim) ** -0.5 * self._yarn_gain() ** 2
        self.dense_layers = config.integer("first_k_dense_replace", self.dense_layers, least=0)

    def _yarn_gain(self) -> float:
        settings = rope_settings(self.net.config)
        return 1 + 0.1 * float(settings.get("mscale_all_dim") or 0) * math.log(max(settings.get("factor", 1), 1))

    def ropes(self) -> Callable[[int], Rope]:
        rope = read_rope(self.net, self.rotary_dim, self.positions, rope_settings(self.net.config))
        rope = replace(rope, paired=self.net.config.flag("rope_interleave", True))
        return lambda layer: rope

    def attention(self, x: str, name: str, layer: int) -> str:
        net, source, projection = self.net, x, f"{name}.q_proj"
        if self.query_rank:
            source = net.linear(x, f"{name}.q_a_proj", self.query_rank, bias=False)
        latent, rotated_k = net.split_linear(x, f"{name}.kv_a_proj_with_mqa", [self.latent, self.rotary_dim])
        latent = net.rms_norm(latent, f"{name}.kv_a_layernorm", LATENT_EPSILON)
        if self.query_rank:
            source, projection = net.rms_norm(source, f"{name}.q_a_layernorm", LATENT_EPSILON), f"{name}.q_b_proj"
        q, rotated_q = net.split_linear(source, projection, [self.plain_dim, self.rotary_dim], self.heads)
        k, v = net.split_linear(latent, f"{name}.kv_b_proj", [self.plain_dim, self.value_dim], self.heads)
        rotated_q, rotated_k = (net(self.rope(layer), part, "positions") for part in (rotated_q, rotated_k))
        mixed = net(DecoupledAttention(self.heads, self.score_scale), q, rotated_q, k, rotated_k, v)
        return net.linear(mixed, f"{name}.o_proj", self.hidden, bias=False)

    @cached_property
    def mixture(self) -> Mixture:
        inner = aligned(self.net.config, "moe_intermediate_size", self.expert_inner)
        shared = inner * self.net.config.integer("n_shared_experts", self.shared_experts, least=0)
        return Mixture(
            net=self.net, route=self.route, inner=inner, activation=self.activation, bias=self.bias, shared_inner=shared
        )

    def feed_forward(self, x: str, name: str, layer: int) -> str:
        return super().feed_forward(x, name, layer) if layer < self.dense_layers else self.mixture(x, f"{name}.mlp")


def _in_groups(net: Network, route: Route, groups: int | None, kept: int | None, leaders: int) -> Route:
    groups, kept = net.config.integer("n_group", groups), net.config.integer("topk_group", kept)
    if groups == kept:
        return route
    if route.experts % groups or route.experts // groups < leaders or groups > 32:
        net.config.refuse("n_group", f"it must cut the experts into at most 32 equal groups of at least {leaders}")
    if kept > groups or kept * (route.experts // groups) < route.picks:
        net.config.refuse("topk_group", f"it must leave {route.picks} experts open, in at most {groups} groups")
    return replace(route, groups=groups, kept_groups=kept, group_leaders=leaders)


def deepseek_v2(net: Network) -> str:
    config = net.config
    config.only({"scoring_func": "softmax", "norm_topk_prob": False})
    config.inert("n_group", "topk_group")
    route = read_route(config, "n_routed_experts", 64, None, "softmax")
    route = replace(route, normalised=False, factor=config.number("routed_scaling_factor", 1))
    if config.choice("topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy"):
        route = _in_groups(net, route, None, None, leaders=1)
    decoder = partial(DeepSeek, net=net, vocabulary=102400, inner=11008, positions=2048)
    return decoder(route=route, expert_inner=1407, shared_experts=2, dense_layers=0).logits()


def deepseek_v3(net: Network) -> str:
    config = net.config
    config.only({"scoring_func": "sigmoid", "topk_method": "noaux_tc"})
    config.inert("num_nextn_predict_layers", "num_mtp_layers")
    layers = config.integer("num_hidden_layers", 61)
    route, factor = (
        read_route(config, "n_routed_experts", 256, 8, "sigmoid"),
        config.number("routed_scaling_factor", 2.5),
    )
    route = replace(route, normalised=config.flag("norm_topk_prob", True), factor=factor)
    decoder = partial(DeepSeek, net=net, vocabulary=129280, inner=18432, positions=4096, hidden=7168, heads=128)
    model = decoder(
        layers=layers,
        route=_in_groups(net, route, 8, 4, leaders=2),
        bias="gate.e_score_correction_bias",
        expert_inner=2048,
        shared_experts=1,
        dense_layers=3,
    )
    names = HeadNames(f"model.layers.{layers}", "enorm", "hnorm", "eh_proj", "", "shared_head.norm")
    offer_head(model, names, layers, rf"model\.layers\.({layers}|{layers + 1}|{layers + 2})\..*")
    return model.logits("language_model.model.", "model.language_model.")


def kimi_k25(net: Network) -> str:
    net.skip(r"(model\.)?(vision_tower|mm_projector)\..*", "the vision model, since artifacts take only text")
    net.config.inert(*(name for name in net.config.values if name.startswith(("media_", "video_", "vision_"))))
    net.config.inert("ignore_index", "use_unified_vision_chunk", "image_token_id")
    net.config.inert("projection_hidden_size", "projection_layer_norm_eps")
    return deepseek_v3(net)
