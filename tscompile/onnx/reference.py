"""An export's logits in onnxruntime, which `verify` compares with."""

from pathlib import Path

import numpy as np
import onnxruntime
import torch

from tscompile.checkpoint.config import Config, read_json
from tscompile.checkpoint.files import brief
from tscompile.errors import BuildError
from tscompile.onnx.files import load


def has_quantized_weights(path: Path) -> bool:
    return any(node.op_type == "MatMulNBits" for node in load(path).graph)


def _head_size(folder: Path) -> int:
    """onnxruntime-genai leaves this dimension of the cache open in the graph."""
    model = Config(Config(read_json(folder / "genai_config.json")).section("model"))
    return Config(model.section("decoder"), "genai_config.json").integer("head_size")


def runtime_logits(path: Path, ids: list[int]) -> torch.Tensor:
    tokens = np.array([ids], np.int64)
    known = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": np.arange(len(ids))[None]}
    feed = {}
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for given in session.get_inputs():
            if given.name in known:
                feed[given.name] = known[given.name]
                continue
            size = given.shape[3] if isinstance(given.shape[3], int) else _head_size(path.parent)
            feed[given.name] = np.zeros((1, given.shape[1], 0, size), "f2" if "float16" in given.type else "f4")
        (logits,) = session.run(["logits"], feed)
    except Exception as error:  # onnxruntime's errors share no other base
        raise BuildError(f"onnxruntime cannot run {path} on this CPU: {brief(error)}") from None
    return torch.from_numpy(logits[0]).float()
