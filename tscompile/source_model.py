"""A checkpoint as others run it: in transformers, or for an export in onnxruntime."""

from typing import Any

import torch

from tscompile.checkpoint.config import read_config
from tscompile.checkpoint.files import brief
from tscompile.checkpoint.source import ADAPTER_FILES, MODEL_FILES, Location, locate
from tscompile.checkpoint.tensors import Safetensors, TensorFiles, Tensors
from tscompile.errors import BuildError
from tscompile.frontend import PathLike, open_tensors
from tscompile.ir.quantized import as_float

# Checkpoints whose config.json may not name a text model that transformers knows, and the one that each is.
RELATIVES = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3", "minimax_m2": "minimax_m2"}


def _plain(tensors: Tensors, name: str) -> torch.Tensor:
    values, order = as_float(tensors.read(name)), tensors.column_order(name)
    return values[:, torch.tensor(order).argsort()] if order else values


def load_reference(location: Location, dtype: torch.dtype) -> Any:
    """transformers reads the files itself where it can, so that the comparison covers our reading of them too."""
    import transformers

    transformers.logging.disable_progress_bar()
    folder, settings = location.folder, read_config(location.folder)
    tensors = open_tensors(location, settings)
    assert tensors
    has_usual_name = location.weights in [folder / name for name in MODEL_FILES]
    if relative := RELATIVES.get(settings.get("model_type")):
        values = {name: value for name, value in settings.values.items() if name not in ("model_type", "auto_map")}
        if "rotary_dim" in values:  # which older releases of transformers ignore
            values.setdefault("partial_rotary_factor", values["rotary_dim"] / values.get("head_dim", 128))
        config = transformers.AutoConfig.for_model(relative, **values)
    elif isinstance(tensors, Safetensors) and has_usual_name and not tensors.renamed:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
    state = {name.removeprefix("language_model." if relative else ""): _plain(tensors, name) for name in tensors.names}
    architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not isinstance(config, architecture.config_class):  # the class is that of the text model alone
        config = config.get_text_config()
    return architecture.from_pretrained(None, config=config, state_dict=state, dtype=dtype)


def _adapt(reference: Any, lora: PathLike) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise BuildError(
            "verify compares an adapter with PEFT, which is not installed. Run `pip install peft`."
        ) from None
    return PeftModel.from_pretrained(reference, locate(lora, usual=ADAPTER_FILES).folder)


def reference_logits(
    model: PathLike | Location, ids: list[int], dtype: torch.dtype = torch.float32, lora: PathLike | None = None
) -> torch.Tensor:
    location = model if isinstance(model, Location) else locate(model)
    if location.onnx:
        from tscompile.onnx.reference import runtime_logits

        return runtime_logits(location.onnx, ids)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        reference = load_reference(location, dtype)
        reference = _adapt(reference, lora) if lora else reference
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise BuildError(f"transformers cannot load {location.folder}: {brief(error)}") from error
    with torch.inference_mode():
        logits: torch.Tensor = reference.to(device)(torch.tensor([ids], device=device), use_cache=False).logits
    return logits[0].float().cpu()


def is_quantized(location: Location) -> bool:
    if location.onnx:
        from tscompile.onnx.reference import has_quantized_weights

        return has_quantized_weights(location.onnx)
    return not isinstance(open_tensors(location, read_config(location.folder)), TensorFiles)
