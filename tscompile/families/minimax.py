"""MiniMax M2: q and k normed across all their heads, RoPE on part of each head, and experts in every layer."""

from collections.abc import Callable
from functools import cached_property, partial

from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder
from tscompile.families.experts import Mixture, aligned, read_route
from tscompile.families.rope import read_rope, rope_settings
from tscompile.ir.ops import Rope

FIXED = {
    **{"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "qk_norm_type": "per_layer"},
    **{"shared_intermediate_size": 0, "sliding_window": None, "attention_bias": False},
    **{f"layernorm_{part}_beta": 1 for part in ("full_attention", "linear_attention", "mlp")},
}


class MiniMax(Decoder):
    def ropes(self) -> Callable[[int], Rope]:
        settings = rope_settings(self.net.config)
        rotated = self.net.config.integer("rotary_dim", self.head_dim)
        settings["partial_rotary_factor"] = settings["partial_rotary_factor"] or rotated / self.head_dim
        settings["rope_theta"] = settings["rope_theta"] or 5e6
        rope = read_rope(self.net, self.head_dim, self.positions, settings)
        return lambda layer: rope

    def norm(self, x: str, name: str, span: int | None = None) -> str:
        return super().norm(x, name)

    @cached_property
    def mixture(self) -> Mixture:
        route = read_route(self.net.config, "num_local_experts", 256, 8, "sigmoid")
        return Mixture(
            net=self.net,
            route=route,
            inner=aligned(self.net.config, "intermediate_size", self.inner),
            activation=self.activation,
            parts=("w1", "w3", "w2"),
            bias="e_score_correction_bias",
        )

    def feed_forward(self, x: str, name: str, layer: int) -> str:
        return self.mixture(x, f"{name}.block_sparse_moe")


def minimax_m2(net: Network) -> str:
    config = net.config
    config.only(FIXED)
    kinds = config.get("attn_type_list", [])
    if not (isinstance(kinds, list) and all(kind == 1 for kind in kinds)):
        config.refuse("attn_type_list", "tscompile implements only full attention, which is 1")
    config.inert("use_mtp", "num_mtp_modules", "mtp_transformer_layers", "shared_moe_mode", "mlp_intermediate_size")
    net.skip(r"model\.mtp.*", "multi-token prediction")
    decoder = partial(MiniMax, net=net, vocabulary=200064, inner=1536, positions=196608, hidden=3072, layers=62)
    return decoder(heads=48, kv_heads=8, head_dim=128, qk_norm=True).logits()
