"""The values of a quantized matrix, before any target's layout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tscompile.ir.types import DType, Element, Quantization

TORCH_DTYPES: dict[DType, torch.dtype] = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
FP8_LARGEST = 448.0
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def code_values(element: Element) -> torch.Tensor:
    """What each code stands for. An integer's code is offset by half its range; a float's is its bit pattern."""
    if element == "fp8":
        return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    if element == "fp4":
        return torch.tensor([sign * value for sign in (1, -1) for value in FP4_VALUES])
    half = 2 ** (Quantization(element).bits - 1)
    return torch.arange(-half, half).float()


@dataclass(frozen=True)
class Quantized:
    """weight[n, k] = (value of codes[n, k] - zeros[n, g]) * scales[n, g] * row_scales[n], where g = k // group."""

    format: Quantization
    codes: torch.Tensor  # uint8 [rows, columns]
    row_scales: torch.Tensor  # float32 [rows]
    scales: torch.Tensor | None = None  # [rows, groups] in `format.scale`, if the format has groups
    zeros: torch.Tensor | None = None  # int8 [rows, groups], if the format has them

    def dequantize(self) -> torch.Tensor:
        table = code_values(self.format.element).to(self.codes.device)
        values = table.index_select(0, self.codes.int().flatten()).view(self.codes.shape)
        if self.zeros is not None:
            values -= self.zeros.repeat_interleave(self.format.group, 1)
        if self.scales is not None:
            values *= self.scales.repeat_interleave(self.format.group, 1)
        return values * self.row_scales[:, None]


Data = torch.Tensor | Quantized


def as_float(data: Data) -> torch.Tensor:
    return data.dequantize() if isinstance(data, Quantized) else data.float()


def rearrange_rows(function: Callable[..., torch.Tensor], *parts: Data) -> Data:
    """Applies a function that selects, stacks or reorders the rows of tensors to plain or quantized data."""
    if not isinstance(parts[0], Quantized):
        return function(*parts)
    arrays = {
        name: function(*(getattr(part, name) for part in parts))
        for name in ("codes", "row_scales", "scales", "zeros")
        if getattr(parts[0], name) is not None
    }
    return Quantized(parts[0].format, **arrays)


def take_columns(data: Data, columns: slice) -> Data:
    """A run of columns, which must be whole groups."""
    if not isinstance(data, Quantized):
        return data[:, columns]
    groups = slice(*(side // max(1, data.format.group) for side in (columns.start, columns.stop)))
    scales, zeros = (None if array is None else array[:, groups] for array in (data.scales, data.zeros))
    return Quantized(data.format, data.codes[:, columns], data.row_scales, scales, zeros)
