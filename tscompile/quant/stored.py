"""A checkpoint that is already quantized, shown as one whose quantized modules each have a plain `NAME.weight`."""

import logging
import math
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from tscompile.checkpoint.config import Config
from tscompile.checkpoint.tensors import DTYPES, Safetensors, Tensors
from tscompile.ir.quantized import Data
from tscompile.ir.types import DType, Weight
from tscompile.quant import stored_gptq, stored_scaled
from tscompile.quant.stored_matrix import Describer, Matrix, Module
from tscompile.quant.stored_settings import INERT, read_settings

log = logging.getLogger("tscompile")

# quant_method: a function that checks the settings, and returns one that reads a module by them.
METHODS: dict[str, Callable[[Config], Describer]] = {
    "awq": stored_gptq.awq,
    "compressed-tensors": stored_scaled.compressed_tensors,
    "fp8": stored_scaled.fp8,
    "gptq": stored_gptq.gptq,
    "modelopt": stored_scaled.modelopt,
}
# For quantizing activations and the KV cache.
SKIPPED = re.compile(r".*\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point|global_scale)|._proj\.[kv]_bias)")
# GPT-2 asks for these with a column for each output.
TRANSPOSED = re.compile(r"(.*\.)?h\.\d+\.(attn|mlp)\.c_(attn|proj|fc)\.weight")


class Unpacked(Tensors):
    def __init__(self, tensors: Safetensors, describe: Describer) -> None:
        self._tensors = tensors
        self._matrices: dict[str, Matrix] = {}
        self._hidden = {name for name in tensors.names if SKIPPED.fullmatch(name)}
        if parts := sorted({name.rpartition(".")[2] for name in self._hidden}):
            log.info(f"Skipped {len(self._hidden)} tensors that quantize activations or KV: {', '.join(parts)}.")
        # AutoGPTQ gives every module a bias. One of zeros is there for a model that asks, and is no leftover otherwise.
        self._optional: set[str] = set()
        for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors.names):
            module = Module(tensors, name)
            if matrix := describe(module):
                if "weight" in module and f"{name}.weight" not in module.claimed:
                    module.refuse("has both a plain and a packed weight", "Save the checkpoint again with one of them")
                self._matrices[f"{name}.weight"] = matrix
                self._hidden |= module.claimed
                if "qweight" in module and "bias" in module and not module.read("bias").any():
                    self._optional.add(f"{name}.bias")

    @cached_property
    def _dtype(self) -> DType:
        """That of the largest tensor that is not quantized, since small ones may be kept wider."""
        headers = [self._tensors.header(name) for name in self._tensors.names if name not in self._hidden]
        sizes = [(math.prod(shape), DTYPES[kind]) for kind, shape in headers if kind in DTYPES]
        return max(sizes)[1] if sizes else "f32"

    @property
    def names(self) -> list[str]:
        plain = [name for name in self._tensors.names if name not in self._hidden and name not in self._optional]
        return [*plain, *self._matrices]

    def __contains__(self, name: str) -> bool:
        return name in self._matrices or (name in self._tensors and name not in self._hidden)

    def type(self, name: str, shape: tuple[int, ...]) -> Weight:
        if not (matrix := self._matrices.get(name)):
            return self._tensors.type(name, shape)
        if (found := matrix.shape[::-1] if TRANSPOSED.fullmatch(name) else matrix.shape) != shape:
            matrix.module.refuse(f"unpacks to shape {list(found)}, and config.json calls for {list(shape)}")
        return Weight(shape, self._dtype, quantization=matrix.format)

    def read(self, name: str) -> Data:
        return self._matrices[name].read() if name in self._matrices else self._tensors.read(name)

    def column_order(self, name: str) -> tuple[int, ...] | None:
        order = self._matrices[name].order if name in self._matrices else None
        return None if order is None else tuple(order.tolist())


def unpack(tensors: Safetensors, config: Config, folder: Path) -> Tensors:
    """Returns `tensors` itself if the checkpoint is not quantized."""
    if not (settings := read_settings(config, folder)):
        return tensors
    unpacked = Unpacked(tensors, settings.choice("quant_method", METHODS)(settings))
    if unused := settings.unused(INERT):
        log.warning(f"In {settings.origin}, these are unknown and have no effect: {unused}")
    return unpacked
