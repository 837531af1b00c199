"""Tiny checkpoints with awkward sizes and settings, in which every parameter is random."""

import torch
import transformers

SHAPE = {
    "vocab_size": 301,
    "hidden_size": 48,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4200,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1050}

MLA = {"kv_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 12, "v_head_dim": 64, "num_key_value_heads": 6}
EXPERTS = SHAPE | {"hidden_size": 96, "moe_intermediate_size": 32, "num_experts_per_tok": 3}
DELTA = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 24, "linear_value_head_dim": 72},
    **{"head_dim": 32, "num_hidden_layers": 3, "full_attention_interval": 2},
}

# name: model_type, dtype, settings
MODELS = {
    "llama": (
        "llama",
        torch.bfloat16,
        SHAPE
        | {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "mistral": ("mistral", torch.float16, SHAPE | {"sliding_window": 70, "head_dim": 80, "hidden_act": "gelu"}),
    "qwen2": (
        "qwen2",
        torch.bfloat16,
        SHAPE | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "rope_parameters": YARN},
    ),
    "qwen3": ("qwen3", torch.float32, SHAPE | {"head_dim": 24, "num_key_value_heads": 3, "hidden_act": "relu"}),
    "gemma3": (
        "gemma3_text",
        torch.bfloat16,
        SHAPE
        | {"head_dim": 16, "sliding_window": 11, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0},
    ),
    "phi3": (
        "phi3",
        torch.float16,
        SHAPE | {"hidden_size": 96, "partial_rotary_factor": 0.75, "sliding_window": 50, "pad_token_id": 0},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        torch.float32,
        EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 24},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        torch.float32,
        EXPERTS
        | MLA
        | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 1}
        | {"q_lora_rank": 40, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        torch.float32,
        SHAPE | DELTA | {"attention_bias": True, "tie_word_embeddings": True},
    ),
    "gpt2": (
        "gpt2",
        torch.float32,
        {"vocab_size": 301, "n_embd": 40, "n_head": 4, "n_layer": 2, "n_positions": 4200, "n_inner": 50}
        | {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 1, "eos_token_id": 2},
    ),
}


def randomised(model, adds_one=False):
    for key, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5)
        elif key.endswith("A_log"):  # some heads remember for hundreds of tokens
            parameter.data.copy_(torch.linspace(-6, 1, len(parameter))[torch.randperm(len(parameter))])
        else:
            parameter.data.normal_(key.endswith("weight") and not adds_one, 0.3)  # some families add the 1
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    return model


def save(folder, name, shard_size="1GB", model_type=None, **changes):
    usual_type, dtype, settings = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type or usual_type, **settings | changes)
    )
    randomised(model, adds_one=name in ("gemma3", "qwen3_5")).to(changes.get("dtype", dtype))
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def tokens(count, seed=0):
    return torch.randint(301, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def error(found, expected):
    return float((torch.as_tensor(found) - expected).norm() / expected.norm())


def row_errors(found, expected):
    return (torch.as_tensor(found) - expected).norm(dim=1) / expected.norm(dim=1)


def usual_error(found, expected):
    """The median row's, or a twentieth of the worst row's. Rounding can give a token other experts."""
    rows = row_errors(found, expected)
    return float(torch.maximum(rows.median(), rows.max() / 20))
