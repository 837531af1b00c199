"""Model families. Each builds a plain, unfused graph from a configuration; `model_type` selects one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from tscompile.checkpoint.config import Config
from tscompile.checkpoint.tensors import Tensors
from tscompile.errors import CheckpointError
from tscompile.families import deepseek, deepseek_v4, gemma3, gpt2, llama, minimax, phi3, qwen3_5, qwen3_moe
from tscompile.families.blocks import Network
from tscompile.ir.graph import Graph
from tscompile.ir.verifier import verify

log = logging.getLogger("tscompile")

# model_type: the class in `architectures`, and the function that adds the model to a network and returns its logits.
FAMILIES: dict[str, tuple[str, Callable[[Network], str]]] = {
    "deepseek_v2": ("DeepseekV2ForCausalLM", deepseek.deepseek_v2),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "deepseek_v4": ("DeepseekV4ForCausalLM", deepseek_v4.deepseek_v4),
    "gemma3": ("Gemma3ForConditionalGeneration", gemma3.gemma3),
    "gemma3_text": ("Gemma3ForCausalLM", gemma3.gemma3),
    "gpt2": ("GPT2LMHeadModel", gpt2.gpt2),
    "kimi_k2": ("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "kimi_k25": ("KimiK25ForConditionalGeneration", deepseek.kimi_k25),
    "llama": ("LlamaForCausalLM", llama.llama),
    "minimax_m2": ("MiniMaxM2ForCausalLM", minimax.minimax_m2),
    "mistral": ("MistralForCausalLM", llama.mistral),
    "phi3": ("Phi3ForCausalLM", phi3.phi3),
    "qwen2": ("Qwen2ForCausalLM", llama.qwen2),
    "qwen3": ("Qwen3ForCausalLM", llama.qwen3),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", qwen3_5.qwen3_5),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", qwen3_5.qwen3_5_moe),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen3_5.qwen3_5_moe),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", qwen3_5.qwen3_5),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen3_moe.qwen3_moe),
}

# Code that checkpoints still name in `auto_map`, and that has since become the class in transformers.
ADOPTED_CODE = {
    "DeepseekV2ForCausalLM": "modeling_deepseek.DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    "KimiK25ForConditionalGeneration": "modeling_deepseek.DeepseekV3ForCausalLM",
    "MiniMaxM2ForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM",
    "Phi3ForCausalLM": "modeling_phi3.Phi3ForCausalLM",
}
# Settings that would change the model, with the values that turn them off.
NOT_IMPLEMENTED = {
    **{"dual_chunk_attention_config": {}, "pruned_heads": {}},
    **{"add_cross_attention": False, "is_encoder_decoder": False, "is_causal": True},
    **{"rope_interleaved": False, "use_mrope": False, "per_layer_config": {}},
}
# Settings for training, for other heads, or for how transformers arranges the same arithmetic.
INERT = {
    *("_name_or_path", "_num_labels", "_attn_implementation_autoset", "attention_dropout", "attn_pdrop"),
    *("bos_token_id", "dtype", "embd_pdrop", "eos_token_id", "id2label", "initializer_range", "is_llama_config"),
    *("label2id", "n_ctx", "pad_token_id", "pretraining_tp", "reorder_and_upcast_attn", "resid_pdrop"),
    *("summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj"),
    *("task_specific_params", "torch_dtype", "transformers.js_config", "transformers_version", "use_cache"),
    *("boi_token_index", "cache_implementation", "eoi_token_index", "image_token_index", "mm_tokens_per_image"),
    *("vision_config", "aux_loss_alpha", "ep_size", "output_router_logits", "router_aux_loss_coef", "seq_aux"),
    *("router_jitter_noise", "name_or_path", "chunk_size_feed_forward", "diversity_penalty", "early_stopping"),
    *("encoder_no_repeat_ngram_size", "is_decoder", "length_penalty", "max_length", "num_beam_groups", "return_dict"),
    *("num_return_sequences", "output_attentions", "output_hidden_states", "output_scores", "remove_invalid_values"),
    *("return_dict_in_generate", "tf_legacy_loss", "tie_encoder_decoder", "torchscript", "use_bfloat16"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "num_beams", "min_length"),
    "no_repeat_ngram_size",
}


@dataclass(frozen=True)
class Architecture:
    family: str
    graph: Graph
    max_context: int
    tensors: Tensors | None  # the checkpoint's, and those that the family derives from them
    head: Graph | None = None  # a layer for multi-token prediction


def read_model(
    config: Config, tensors: Tensors | None, max_context: int | None = None, head: bool = False
) -> Architecture:
    """With no tensors, the graph's weights have the shapes and the dtype that the configuration implies."""
    class_name, family = config.choice("model_type", FAMILIES)
    if config.get("architectures", []) not in ([], [class_name]):
        config.refuse("architectures", f"for this model_type tscompile implements only {class_name}")
    code = config.section("auto_map").get("AutoModelForCausalLM")
    if code and str(code).rpartition("--")[2] != ADOPTED_CODE.get(class_name):
        config.refuse("auto_map", f"a checkpoint's own code is never run. If it is a plain {class_name}, remove that")
    config.only(NOT_IMPLEMENTED)
    network = Network(config, tensors, max_context)
    network.wants_head = head
    graph = network.finish(family(network))
    verify(graph)
    try:
        drafter = network.finish(network.build_head()) if network.build_head else None
    except CheckpointError as error:
        raise CheckpointError(f"{error} `--draft none` leaves out that layer for multi-token prediction.") from None
    network.check_all_tensors_used()
    if unused := config.unused(INERT):
        log.warning(f"These settings of config.json are not part of {class_name}, and have no effect: {unused}")
    return Architecture(
        config.get("model_type"), graph, network.max_context, network.derived if tensors else None, drafter
    )
