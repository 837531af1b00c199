"""Initializers as weights, plain or in onnxruntime's block-quantized form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tscompile.ir.quantized import TORCH_DTYPES, Data, Quantized
from tscompile.ir.types import DType, Quantization, Weight, ceil_div, largest_group

DTYPES: dict[str, DType] = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight with a row for each output, or a vector."""

    name: str
    kind: Weight
    arrays: tuple[NDArray[Any], ...]
    read: Callable[[], Data]

    def equals(self, other: "Matrix") -> bool:
        same_form = self.kind == other.kind and len(self.arrays) == len(other.arrays)
        return same_form and all(map(np.array_equal, self.arrays, other.arrays))


def _dtype(array: NDArray[Any]) -> DType:
    if array.dtype.name not in DTYPES:
        raise ValueError(f"a weight is {array.dtype}, not bf16, fp16 or fp32")
    return DTYPES[array.dtype.name]


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C").view(np.uint8)).view(TORCH_DTYPES[_dtype(array)])


def plain(name: str, array: NDArray[Any]) -> Matrix:
    return Matrix(name, Weight(array.shape, _dtype(array)), (array,), lambda: _tensor(array))


def _codes(packed: NDArray[Any], bits: int) -> torch.Tensor:
    codes = torch.from_numpy(np.array(packed))
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], 2).flatten(1)


def blocked(
    name: str,
    shape: tuple[int, int],
    bits: int,
    block: int,
    codes: NDArray[Any],
    scales: NDArray[Any],
    zeros: NDArray[Any] | None,
) -> Matrix:
    """Codes and zero points are unsigned, with the low nibble first. With no zero points, the middle code is zero."""
    rows, columns = shape
    group, blocks = largest_group(block, columns), ceil_div(columns, block)
    if bits not in (4, 8) or not group:
        raise ValueError(f"it has {bits} bits and rows of {columns} in blocks of {block}; kernels take 4 or 8, in 16s")
    if codes.dtype != np.uint8 or (zeros is not None and zeros.dtype != np.uint8):
        raise ValueError("its codes and zero points must be packed in uint8")
    codes, scales = codes.reshape(rows, blocks * block * bits // 8), scales.reshape(rows, blocks)
    points = None if zeros is None else zeros.reshape(rows, ceil_div(blocks * bits, 8))
    stored = _tensor(scales)  # an fp32 export of a 16-bit model has scales that lose nothing in 16 bits
    exact = (d for d in DTYPES.values() if torch.equal(stored.to(TORCH_DTYPES[d]).float(), stored.float()))
    scale: DType = next(exact, "f32")
    format = Quantization("int4" if bits == 4 else "int8", group, scale, zeros is not None)

    def by_group(values: torch.Tensor) -> torch.Tensor:
        return values.repeat_interleave(block // group, 1)[:, : columns // group].contiguous()

    def read() -> Quantized:
        offsets = None if points is None else by_group(_codes(points, bits).int() - 2 ** (bits - 1)).to(torch.int8)
        steps = by_group(_tensor(scales).to(TORCH_DTYPES[scale]))
        return Quantized(format, _codes(codes, bits)[:, :columns].contiguous(), torch.ones(rows), steps, offsets)

    arrays = (codes, scales) if points is None else (codes, scales, points)
    return Matrix(name, Weight(shape, _dtype(scales), quantization=format), arrays, read)
