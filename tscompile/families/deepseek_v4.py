"""DeepSeek V4: hyper-connections around compressed, indexed attention, and experts that at first a table chooses."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tscompile.checkpoint.config import Config
from tscompile.errors import CheckpointError
from tscompile.families.blocks import ACTIVATIONS, Network
from tscompile.families.experts import Mixture, aligned, read_route
from tscompile.families.heads import offer, stand_in
from tscompile.families.rope import read_rope, rope_settings
from tscompile.ir import ops
from tscompile.ir.compressed import Pool, Select, SparseAttention, WindowAttention
from tscompile.ir.constants import Literal
from tscompile.ir.quantized import as_float, rearrange_rows
from tscompile.ir.streams import HyperConnection
from tscompile.ir.types import Hidden, Weight

SLIDING, INDEXED, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
RATIOS = {0: SLIDING, 4: INDEXED, 128: HEAVY}
SCORINGS: dict[str, ops.Scoring] = {"sqrtsoftplus": "sqrtsoftplus", "sigmoid": "sigmoid"}
LONGEST_CONTEXT = 2**24  # positions and entries are numbered in f32
HEAD = "model.mtp.0"

# From DeepSeek's names, or the mixture of the two that transformers saves, to those of transformers' modules.
NAMES = {
    **{r"^model\.": "", r"^embed\.": "embed_tokens.", r"^head\.": "lm_head.", r"\bhc_head_": "hc_head.hc_"},
    **{r"\.attn\.": ".self_attn.", r"\.ffn\.": ".mlp.", r"\.hc_(attn|ffn)_": r".\1_hc."},
    **{r"\.attn_norm\.": ".input_layernorm.", r"\.ffn_norm\.": ".post_attention_layernorm."},
    **{r"attn\.indexer\.(compressor\.)?": "attn.compressor.indexer.", r"indexer\.weights": "indexer.scorer.weights"},
    **{r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.", r"\.q_norm\.": ".q_a_norm.", r"(\D)\.norm\.": r"\1.kv_norm."},
    **{r"\.ape$": ".position_bias", r"\.attn_sink$": ".sinks", r"\.gate\.bias$": ".gate.e_score_correction_bias"},
    **{r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj.", r"^(?!lm_head)": "model."},
}


def _at_most(config: Config, name: str, default: int, most: int) -> int:
    if (value := config.integer(name, default)) > most:
        config.refuse(name, f"kernels take at most {most}")
    return value


def _power_of_two(config: Config, name: str, default: int, least: int, most: int) -> int:
    if (value := config.integer(name, default)).bit_count() > 1 or not least <= value <= most:
        config.refuse(name, f"kernels take a power of two from {least} to {most}")
    return value


def _for_each_layer(config: Config, name: str, layers: int, meanings: dict[Any, Any], default: list[Any]) -> list[Any]:
    """The list may go on, for the layers of multi-token prediction."""
    if (values := config.get(name)) is None:
        return default
    if not (isinstance(values, list) and len(values) >= layers and all(v in list(meanings) for v in values[:layers])):
        config.refuse(name, f"it must give each of the {layers} layers one of {', '.join(map(str, meanings))}")
    return [meanings[value] for value in values[:layers]]


class _Model:
    def __init__(self, net: Network) -> None:
        self.net, config = net, net.config
        config.only({"attention_bias": False, "mlp_bias": False, "num_key_value_heads": 1, "n_shared_experts": 1})
        config.only({"norm_topk_prob": True, "topk_method": "noaux_tc"})
        config.inert("num_nextn_predict_layers", "expert_dtype")
        self.vocabulary, self.hidden = config.integer("vocab_size", 129280), aligned(config, "hidden_size", 4096)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.heads = _at_most(config, "num_attention_heads", 64, 256)
        self.head_dim = _power_of_two(config, "head_dim", 512, 32, 512)
        self.index_dim = _power_of_two(config, "index_head_dim", 128, 32, 256)
        self.groups = config.integer("o_groups", 8)
        if self.heads % self.groups:
            config.refuse("o_groups", f"it must divide the {self.heads} attention heads")
        self.connection = HyperConnection(
            streams=_at_most(config, "hc_mult", 4, 8),
            iterations=_at_most(config, "hc_sinkhorn_iters", 20, 1000),
            epsilon=config.number("hc_eps", 1e-6),
            norm_epsilon=self.epsilon,
        )
        route = read_route(config, "n_routed_experts", 256, 6, config.choice("scoring_func", SCORINGS, "sqrtsoftplus"))
        inner = aligned(config, "moe_intermediate_size", 2048)
        self.mixture = Mixture(
            net=net,
            route=replace(route, factor=config.number("routed_scaling_factor", 1.5)),
            inner=inner,
            activation=ops.Activation(config.choice("hidden_act", ACTIVATIONS, "silu")),
            bias="gate.e_score_correction_bias",
            shared_inner=inner,
            limit=config.number("swiglu_limit", 10),
        )
        self._read_layers()
        self._read_ropes()

    def _read_layers(self) -> None:
        config, layers = self.net.config, self.net.layers("num_hidden_layers", 43)
        each = partial(_for_each_layer, config, layers=len(layers))
        kinds = [INDEXED if layer > 2 and layer % 2 else HEAVY for layer in layers]
        kinds = each("compress_ratios", meanings=RATIOS, default=kinds)
        self.kinds = each("layer_types", meanings={kind: kind for kind in RATIOS.values()}, default=kinds)
        hashed = [layer < config.integer("num_hash_layers", 3, least=0) for layer in layers]
        self.hashed = each("mlp_layer_types", meanings={"hash_moe": True, "moe": False}, default=hashed)
        stated, self.rates = Config(config.section("compress_rates"), "compress_rates of config.json"), {SLIDING: 0}
        for kind, older, default in ((INDEXED, "compress_rate_csa", 4), (HEAVY, "compress_rate_hca", 128)):
            source, name = (config, older) if config.get(older) else (stated, kind)
            self.rates[kind] = _power_of_two(source, name, default, 2, 128)

    def _read_ropes(self) -> None:
        """Layers with a compressor have their own base, and they alone are scaled, with no gain."""
        config, settings = self.net.config, rope_settings(self.net.config)
        share = config.integer("qk_rope_head_dim", 0, least=0) / self.head_dim or 1 / 8
        shared = {"partial_rotary_factor": config.number("partial_rotary_factor", share)}
        plain = shared | {"rope_theta": config.number("rope_theta", 10000)}
        scaled = settings | shared | {"rope_theta": config.number("compress_rope_theta", 160000)}
        if scaled.get("rope_type", scaled.get("type")) == "yarn":
            scaled = {"attention_factor": 1} | scaled
        if all(isinstance(settings.get(name), dict) for name in ("main", "compress")):
            plain, scaled = settings["main"], settings["compress"]
        asked, self.net.asked_context = self.net.asked_context, None  # the scaled RoPE alone limits it
        self.ropes = {False: read_rope(self.net, self.head_dim, 2**20, plain)}
        self.net.asked_context = asked
        self.ropes[True] = read_rope(self.net, self.head_dim, 2**20, scaled)
        self.net.limit_context(min(self.net.max_context, LONGEST_CONTEXT))
        if INDEXED in self.kinds and 2 * len(self.ropes[True].frequencies) > self.index_dim:
            config.refuse("index_head_dim", "it must be at least the number of dimensions that RoPE rotates")

    def table(self, scaled: bool, head_dim: int, lag: int = 0) -> str:
        """It is the last dimensions of a head that rotate."""
        rope = self.ropes[scaled]
        frequencies = [value for value in rope.frequencies for _ in range(2)]
        still = head_dim - len(frequencies)
        rows = ([0.0] * still + frequencies, [1.0] * still + [rope.gain] * len(frequencies))
        return self.net(ops.RopeTable(lag), "positions", *map(self.literal, rows))

    def literal(self, values: list[float]) -> str:
        return self.net.constant(Literal(tuple(values)), Weight((len(values),), "f32"))

    def exact(self, name: str, *shape: int) -> str:
        return self.net.rearranged(name, shape, Weight(shape, "f32"), as_float)

    def connect(self, y: str, name: str, earlier: list[str], last: bool = False, kept: bool = False) -> tuple[str, ...]:
        op, count = replace(self.connection, last=last, kept=kept), self.connection.streams
        repeats = torch.tensor([count, count, count * count][: 1 if last else 3])
        scales = self.net.rearranged(
            f"{name}scale",
            (len(repeats),),
            Weight((op.logits,), "f32"),
            lambda s: as_float(s).repeat_interleave(repeats),
        )
        projection = self.exact(f"{name}fn", op.logits, count * self.hidden)
        return self.net.emit(op, y, projection, scales, self.exact(f"{name}base", op.logits), *earlier)

    def pool(self, x: str, name: str, width: int, kind: str) -> str:
        rate, runs = self.rates[kind], 1 + (kind == INDEXED)
        values, gates = (self.net.linear(x, f"{name}.{part}_proj", runs * width, bias=False) for part in ("kv", "gate"))
        bias = self.exact(f"{name}.position_bias", rate, runs * width)
        return self.net(Pool(rate=rate, span=runs * rate), values, gates, bias)

    def attention(self, x: str, name: str, kind: str, form: type[SparseAttention]) -> str:
        """The norms of q, the keys and the entries stand together, so that they can share a launch."""
        net, config, size, rate = self.net, self.net.config, self.head_dim, self.rates[kind]
        table, indexer = self.tables[kind != SLIDING, size, 0], f"{name}.compressor.indexer"
        source = net.linear(x, f"{name}.q_a_proj", config.integer("q_lora_rank", 1024), bias=False)
        keys = net.linear(x, f"{name}.kv_proj", size, bias=False)
        widths = {f"{name}.compressor": size} if rate else {}
        widths |= {indexer: self.index_dim} if kind == INDEXED else {}
        pooled = {part: self.pool(x, part, width, kind) for part, width in widths.items()}
        source = net.rms_norm(source, f"{name}.q_a_norm", self.epsilon)
        q = net.linear(source, f"{name}.q_b_proj", self.heads * size, bias=False)
        if kind == INDEXED:
            heads = _at_most(config, "index_n_heads", 64, 128)
            index_q = net.linear(source, f"{indexer}.q_b_proj", heads * self.index_dim, bias=False)
            index_q = net(ops.Rotate(), index_q, self.tables[True, self.index_dim, 0])
            weights = net.linear(x, f"{indexer}.scorer.weights_proj", heads, bias=False)
        q = net(ops.Rotate(), net(ops.Norm(size, self.epsilon), q, self.literal([1.0] * size)), table)
        keys = net(ops.Rotate(), net.rms_norm(keys, f"{name}.kv_norm", self.epsilon), table)
        entries = [
            net(
                ops.Rotate(),
                net.rms_norm(pooled[part], f"{part}.kv_norm", self.epsilon),
                self.tables[True, width, rate - 1],
            )
            for part, width in widths.items()
        ]
        window, rotary = _at_most(config, "sliding_window", 128, 1024), 2 * len(self.ropes[kind != SLIDING].frequencies)
        op = form(rate=rate, span=window, head_dim=size, rotary=rotary, scale=size**-0.5)
        if kind == INDEXED:
            op = replace(op, picks=_at_most(config, "index_topk", 512, 2048))
            select = Select(rate=rate, picks=op.picks, head_dim=self.index_dim, most=max(1, net.max_context // rate))
            entries[1] = net(select, index_q, weights, entries[1])
        mixed = net(op, q, keys, self.exact(f"{name}.sinks", self.heads), table, *entries)
        return self.project_out(mixed, name)

    def banked(self, tensor: str) -> str:
        if self.net.column_order(tensor):
            raise CheckpointError(f"{tensor} is quantized in activation order. Use a checkpoint with desc_act false.")
        return tensor

    def project_out(self, mixed: str, name: str) -> str:
        net, width = self.net, self.groups * aligned(self.net.config, "o_lora_rank", 1024)
        weight = net.weight(self.banked(f"{name}.o_a_proj.weight"), width, net.width(mixed) // self.groups)
        grouped = net(ops.Banked((width,), banks=self.groups, slots=self.groups), mixed, weight)
        return net.linear(grouped, f"{name}.o_b_proj", self.hidden, bias=False)

    def named_experts(self, name: str) -> str:
        route = self.mixture.route
        return self.net(ops.Gather(), self.net.numbers(name, (self.vocabulary, route.picks), route.experts), "tokens")

    def layer(
        self,
        y: str,
        earlier: list[str],
        name: str,
        kind: str,
        named: str | None = None,
        form: type[SparseAttention] = SparseAttention,
    ) -> tuple[str, list[str]]:
        """From the last block's result, with the streams and gates before it, to the same after this layer."""
        x, *earlier = self.connect(y, f"{name}.attn_hc.", earlier)
        x = self.net.rms_norm(x, f"{name}.input_layernorm", self.epsilon)
        y = self.attention(x, f"{name}.self_attn", kind, form)
        x, *earlier = self.connect(y, f"{name}.ffn_hc.", earlier)
        x = self.net.rms_norm(x, f"{name}.post_attention_layernorm", self.epsilon)
        return self.mixture(x, f"{name}.mlp", named), earlier

    def logits(self) -> str:
        net = self.net
        embedding = net.weight("model.embed_tokens.weight", self.vocabulary, self.hidden)
        y, earlier = net(ops.Gather(), embedding, "tokens"), list[str]()
        hashed = (layer for layer, is_hashed in enumerate(self.hashed) if is_hashed)
        named = {layer: self.named_experts(f"model.layers.{layer}.mlp.gate.tid2eid") for layer in hashed}
        forms = [(False, self.head_dim, 0), (True, self.head_dim, 0), (True, self.head_dim, self.rates[HEAVY] - 1)]
        forms += [
            (True, width, lag)
            for width in (self.head_dim, self.index_dim)
            for lag in (0, self.rates[INDEXED] - 1)
            if INDEXED in self.kinds
        ]
        self.tables = {form: self.table(*form) for form in dict.fromkeys(forms)}
        for layer, kind in enumerate(self.kinds):
            y, earlier = self.layer(y, earlier, f"model.layers.{layer}", kind, named.get(layer))
        (x,) = self.connect(y, "model.hc_head.hc_", earlier, last=True)
        x = net.rms_norm(net(ops.Gather(), x, "outputs"), "model.norm", self.epsilon)
        return net.head(x, embedding, net.config.flag("tie_word_embeddings", False))

    def head(self) -> str:
        """Multi-token prediction: a layer whose streams begin as projections of the model's last and of a token."""
        net, count, width, layers = self.net, self.connection.streams, self.hidden, len(self.kinds)
        if (net.config.get("compress_ratios") or [])[layers : layers + 1] not in ([], [0]):
            net.config.refuse("compress_ratios", f"the entry after those of the {layers} layers must be 0")
        kind = net.claim(tensor := self.banked(f"{HEAD}.h_proj.weight"), (width, width))
        embedding, last = (stand_in(net, self.vocabulary, width, kind.dtype) for _ in range(2))
        y = net.rms_norm(net(ops.Gather(), embedding, "tokens"), f"{HEAD}.enorm", self.epsilon)
        y, hidden = net.linear(y, f"{HEAD}.e_proj", width, bias=False), Hidden.of(count * width)
        streams = net.rms_norm(net.emit(ops.Recall(hidden), "slots")[0], f"{HEAD}.hnorm", self.epsilon, width)
        for_each = partial(rearrange_rows, lambda rows: torch.cat([rows] * count))
        copies = net.rearranged(tensor, kind.shape, replace(kind, shape=(count * width, width)), for_each)
        streams = net(ops.Banked((count * width,), banks=count, slots=count), streams, copies)
        y, earlier = self.layer(y, [streams], HEAD, SLIDING, form=WindowAttention)
        ends = self.connect(y, f"{HEAD}.hc_head.hc_", earlier, last=True, kept=True)
        x, streams = (net(ops.Gather(), end, "outputs") for end in ends)
        net(ops.Keep(hidden), streams, "sinks")
        return net(ops.Linear((self.vocabulary,)), net.rms_norm(x, f"{HEAD}.norm", self.epsilon), last)


def deepseek_v4(net: Network) -> str:
    net.rename(NAMES)
    model = _Model(net)
    offer(net, model.head, HEAD, "h_proj", r"model\.mtp\..*")
    return model.logits()
