"""Finding a checkpoint's quantization settings, which tools put in several places."""

from pathlib import Path
from typing import Any

from tscompile.checkpoint.config import Config, read_json

# Files beside config.json, each with the method that it implies when it names none.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
MUST_AGREE = ("bits", "group_size", "sym", "desc_act", "checkpoint_format")

# Activations and the KV cache stay as precise as the build's own options make them.
SKIPPED = {"activation", "activation_scheme", "kv_cache_quant_algo", "kv_cache_scheme"}
# Which modules are quantized, and how. Their tensors say the same.
RESTATED = {
    *("block_name_to_quantize", "config_groups", "dynamic", "exclude_modules", "expert_dtype", "extra_config"),
    *("group_size", "has_zero_point", "ignore", "ignored_layers", "lm_head", "modules_in_block_to_quantize"),
    *("modules_to_convert", "modules_to_not_convert", "pack_dtype", "pre_quant_scale", "q_group_size"),
    *("quantization_status", "sym", "desc_act", "to_quant_block_names", "zero_point"),
}
# How the values were found, and which of its own kernels the tool would run.
HISTORY = {
    *("act_group_aware", "amp", "autoround_version", "backend", "batch_size", "cache_block_outputs", "damp_percent"),
    *("data_type", "dataset", "dequantize", "do_fuse", "enable_minmax_tuning", "enable_norm_bias_tuning"),
    *("enable_quanted_input", "exllama_config", "fuse_max_seq_len", "global_compression_ratio", "iters", "lr"),
    *("gradient_accumulate_steps", "low_gpu_mem_usage", "max_input_length", "meta", "method", "minmax_lr", "nsamples"),
    *("model_file_base_name", "model_name_or_path", "model_seqlen", "module_name_preceding_first_block", "producer"),
    *("modules_to_fuse", "provider", "quant_library", "scale_dtype", "seqlen", "static_groups", "true_sequential"),
    *("use_cuda_fp16", "use_exllama", "disable_exllama", "version"),
}
INERT = SKIPPED | RESTATED | HISTORY


def _in_config(config: Config) -> dict[str, Any]:
    for level in (config, Config(config.section("text_config"))):
        if values := level.section("quantization_config"):
            return ({"expert_dtype": dtype} if (dtype := level.get("expert_dtype")) else {}) | values
        if values := level.section("compression_config"):
            return {"quant_method": "compressed-tensors"} | values
    return {}


def read_settings(config: Config, folder: Path | None = None) -> Config | None:
    """Those in config.json, completed from the tool's own file. None if the checkpoint is not quantized."""
    settings = Config(_in_config(config), "the quantization settings of config.json")
    for file, method in SIDE_FILES.items():
        if not (folder and (folder / file).is_file()):
            continue
        side = Config(read_json(folder / file), file)
        values = {"quant_method": method, **(side.section("quantization") or side.values)}
        if not settings.values:
            return Config(values, file)
        if settings.values.get("quant_method", values["quant_method"]) == values["quant_method"]:
            for name in MUST_AGREE:
                if name in values and settings.values.get(name, values[name]) != values[name]:
                    settings.refuse(name, f"{file} says {values[name]}. Correct the one that is wrong")
            return Config({**values, **settings.values}, f"{settings.origin} and {file}")
    return settings if settings.values else None
