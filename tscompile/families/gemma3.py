"""Gemma 3's text model: norms on both sides of each block, and windowed layers with a RoPE of their own."""

from collections.abc import Callable

from tscompile.checkpoint.config import Config
from tscompile.families.blocks import Network
from tscompile.families.decoder import Decoder, read_layer_windows, read_window
from tscompile.families.rope import read_rope
from tscompile.ir.ops import Add, Rope, Scale


class Gemma3(Decoder):
    def ropes(self) -> Callable[[int], Rope]:
        config = self.net.config
        kinds = Config(config.section("rope_parameters"), "rope_parameters of config.json")
        near = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | kinds.section("sliding_attention")
        far = {"rope_theta": config.get("rope_theta", 1e6)} | kinds.section("full_attention")
        for name in kinds.unused():
            kinds.refuse(name, "Gemma 3 has its RoPE settings under sliding_attention and full_attention")
        far |= config.section("rope_scaling")
        windowed, full = (read_rope(self.net, self.head_dim, self.positions, settings) for settings in (near, far))
        return lambda layer: windowed if self.window(layer) else full

    def embed(self, table: str) -> str:
        return self.net(Scale(self.hidden**0.5), super().embed(table))

    def norm(self, x: str, name: str, span: int | None = None) -> str:
        return self.net.rms_norm(x, name, self.epsilon, span, plus_one=True)

    def layer(self, x: str, name: str, layer: int) -> str:
        mixed = self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer)
        x = self.net(Add(), x, self.norm(mixed, f"{name}.post_attention_layernorm"))
        fed = self.mlp(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        return self.net(Add(), x, self.norm(fed, f"{name}.post_feedforward_layernorm"))


def gemma3(net: Network) -> str:
    config = net.config
    config.only({"attn_logit_softcapping": None, "final_logit_softcapping": None, "use_bidirectional_attention": False})
    period = config.integer("sliding_window_pattern", config.integer("_sliding_window_pattern", 6))
    bias, size = config.flag("attention_bias", False), read_window(config)
    if size is None:
        config.refuse("sliding_window", "Gemma 3 needs one")
    net.skip(r"(model\.)?(vision_tower|multi_modal_projector)\..*", "the vision model, since artifacts take only text")
    decoder = Gemma3(
        net=net,
        vocabulary=262208,
        inner=9216,
        positions=131072,
        hidden=2304,
        layers=26,
        heads=8,
        kv_heads=4,
        head_dim=256,
        tied=True,
        activation_setting=("hidden_activation", "gelu_pytorch_tanh"),
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        window=read_layer_windows(config, 26, size, lambda layer: (layer + 1) % period > 0),
    )
    decoder.score_scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return decoder.logits("language_model.model.", "model.language_model.")
