"""The data of weights: evaluating a constant's recipe, and packing it into its layout."""

from collections.abc import Callable

import torch

from tscompile.ir.constants import Constant, Literal, Permuted, Stacked, Stored
from tscompile.ir.types import DType, Weight

TORCH_DTYPES: dict[DType, torch.dtype] = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

Reader = Callable[[str], torch.Tensor]


def materialise(source: Constant, read: Reader) -> torch.Tensor:
    match source:
        case Stored(name, transposed):
            return read(name).T if transposed else read(name)
        case Literal(values):
            return torch.tensor(values, dtype=torch.float32)
        case Stacked(parts, interleaved):
            tensors = [materialise(part, read) for part in parts]
            return torch.stack(tensors, 1).flatten(0, 1) if interleaved else torch.cat(tensors)
        case Permuted(inner, order):
            return torch.unflatten(materialise(inner, read), 0, (-1, len(order)))[:, list(order)].flatten(0, 1)


def pack(tensor: torch.Tensor, kind: Weight) -> torch.Tensor:
    """The tensor's elements in the order that `kind.layout.offset` gives."""
    matrix, layout = tensor.reshape(-1, kind.shape[-1]), kind.layout
    rows, columns = layout.padded(*matrix.shape)
    if (rows, columns) != matrix.shape:
        matrix = torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))
    return matrix.reshape(-1, layout.height, columns // layout.run, layout.run).transpose(1, 2).contiguous().flatten()
