"""Random DeepSeek V4 checkpoints: tiny ones, and the published configuration in the form that it ships in."""

import json
import re

import published
import tiny
import torch
import transformers
from checkpoints import edit_tensors
from safetensors.torch import load_file, save_file

from tscompile.checkpoint.source import locate
from tscompile.ir.quantized import FP4_VALUES
from tscompile.source_model import load_reference

KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
TINY = {
    **{"vocab_size": 301, "hidden_size": 96, "moe_intermediate_size": 32, "n_routed_experts": 7},
    **{"num_experts_per_tok": 3, "num_hidden_layers": 3, "layer_types": KINDS, "num_hash_layers": 1},
    **{"num_attention_heads": 6, "head_dim": 64, "qk_rope_head_dim": 12, "q_lora_rank": 40, "o_groups": 3},
    **{"o_lora_rank": 32, "index_n_heads": 28, "index_head_dim": 32, "index_topk": 3, "sliding_window": 9},
    **{"compress_rates": dict(zip(KINDS[1:], (2, 8), strict=True)), "hc_mult": 3, "hc_sinkhorn_iters": 3},
    **{"hc_eps": 0.01, "swiglu_limit": 1.0, "max_position_embeddings": 4200, "rope_scaling": tiny.YARN},
}
# The published layers, but for its repeats: a window alone, indexed, heavily compressed, and indexed with no table.
FEW_LAYERS = {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 2, "vocab_size": 301}
NARROW = {"hidden_size": 128, "moe_intermediate_size": 128, "q_lora_rank": 128, "o_lora_rank": 128}
CODED = re.compile(r".*\.(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|w[123])\.weight")


def save(folder, dtype=torch.float32, original_names=True, settings=TINY):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("deepseek_v4", **json.loads(json.dumps(settings)))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = tiny.randomised(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts)  # so some tokens name an expert twice
        elif key.endswith(("position_bias", "sinks", "scale")):
            tensor.normal_()
    model.save_pretrained(folder, save_original_format=original_names)
    return folder


def _coded(matrix, is_expert):
    """FP4 with a power of two for each 32 columns, or FP8 with one for each block."""
    height, width, spread = (1, 32, 2) if is_expert else (128, 128, 32)
    noise = torch.randn(-(-len(matrix) // height), matrix.shape[1] // width, device=matrix.device) / 2
    scales = ((matrix.std() / spread).log2() + noise).round().exp2()
    values = matrix / scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(matrix)]
    if is_expert:
        steps = torch.tensor(FP4_VALUES, device=matrix.device)
        codes = (torch.bucketize(values.abs(), (steps[1:] + steps[:-1]) / 2) + 8 * (values < 0)).to(torch.uint8)
        weight = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
    else:
        weight = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": weight.cpu(), "scale": scales.cpu().to(torch.float8_e8m0fnu)}


def save_as_shipped(folder, **changes):
    """With DeepSeek's own config.json and tensor names, FP8 blocks and FP4 experts."""
    whole = published.config_of("DeepSeek-V4-Flash") | FEW_LAYERS | changes
    save(
        folder,
        torch.bfloat16,
        settings={k: v for k, v in whole.items() if k not in ("model_type", "quantization_config")},
    )
    tensors = {"mtp.0.enorm.weight": torch.ones(2)}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
        name = name.replace(".attn.norm.", ".attn.kv_norm.")
        if CODED.fullmatch(name):
            parts = _coded(tensor.to("cuda" if torch.cuda.is_available() else "cpu").float(), ".experts." in name)
            tensors |= {name.removesuffix("weight") + part: array for part, array in parts.items()}
        else:
            tensors[name] = tensor.bfloat16() if name.endswith("norm.weight") else tensor.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


class Predictor:
    """Rewrites a checkpoint so that its last layer is the one for multi-token prediction, and is both in torch.

    That layer follows DeepSeek's MTPBlock, with transformers' modules for its block.
    """

    def __init__(self, folder):
        self.whole = load_reference(locate(folder), torch.float32).requires_grad_(False)
        config, settings = self.whole.config, json.loads((folder / "config.json").read_bytes())
        self.block, width = self.whole.model.layers.pop(-1), config.hidden_size
        self.parts = tiny.randomised(
            torch.nn.ModuleDict(
                {name: type(self.whole.model.norm)(width, config.rms_norm_eps) for name in ("enorm", "hnorm", "norm")}
                | {name: torch.nn.Linear(width, width, bias=False) for name in ("e_proj", "h_proj")}
                | {"hc_head": type(self.whole.model.hc_head)(config)}
            ).requires_grad_(False)
        )
        own = {name.replace("hc_head.hc", "hc_head"): tensor for name, tensor in self.parts.state_dict().items()}
        for name in ("e_proj", "h_proj") if "quantization_config" in settings else ():
            coded = _coded(own[f"{name}.weight"], is_expert=False)
            self.parts[name].weight.copy_(coded["weight"].float() * coded["scale"].float().kron(torch.ones(128, 128)))
            own |= {f"{name}.{part}": array for part, array in coded.items()}
        own["emb.tok_emb.weight"], last = torch.zeros(1), config.num_hidden_layers - 1
        edit_tensors(
            folder,
            lambda tensors: (
                {re.sub(rf"^(model\.)?layers\.{last}\.", "mtp.0.", name): tensor for name, tensor in tensors.items()}
                | {f"mtp.0.{name}": tensor for name, tensor in own.items()}
            ),
        )
        (folder / "config.json").write_text(json.dumps(settings | {"num_hidden_layers": last}))
        self.folder = folder

    def streams(self, ids):
        """The model's last, ahead of their sum."""
        seen = []
        with self.whole.model.hc_head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            self.whole(torch.tensor([ids]), use_cache=False)
        return seen[0][0]

    def __call__(self, streams, following):
        """The layer's logits and its own streams, from each position's streams and the token that follows it."""
        parts, model, given = self.parts, self.whole.model, {}
        with model.layers[-1].register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
            self.streams(following)  # for its masks and positions, whose form varies with transformers' version
        embedded = model.embed_tokens(torch.tensor([following]))
        x = self.block(parts.e_proj(parts.enorm(embedded))[:, :, None] + parts.h_proj(parts.hnorm(streams)), **given)
        return self.whole.lm_head(parts.norm(parts.hc_head(x)))[0], x[0]

    def guesses(self, tokens, guesses):
        """The logits behind each guess. From the second on, the layer reads its own streams."""
        streams = self.streams(tokens[:-1])
        for depth in range(len(guesses)):
            logits, own = self(streams, tokens[1:] + guesses[:depth])
            streams = torch.cat([streams, own[-1:]])
        return logits[-len(guesses) :]
