"""The data of weights: evaluating a constant's recipe, and packing it into its layout."""

from collections.abc import Callable, Iterable, Iterator

import torch

from tscompile.errors import BuildError
from tscompile.ir.constants import (
    F16_MAX,
    INPUT_LENGTH,
    Banks,
    ByRank,
    Constant,
    Converted,
    Literal,
    Permuted,
    Share,
    Stacked,
    Stored,
    TransposedBlocks,
)
from tscompile.ir.quantized import TORCH_DTYPES, Data, Quantized, as_float, rearrange_rows
from tscompile.ir.shares import take_share
from tscompile.ir.types import CODE_ALIGNMENT, Weight

Reader = Callable[[str], Data]


def materialise(source: Constant, read: Reader) -> Data:
    match source:
        case Stored(name, transposed):
            data = read(name)  # quantized data always has a row for each output
            return data.T if transposed and isinstance(data, torch.Tensor) else data
        case Literal(values):
            return torch.tensor(values, dtype=torch.float32)
        case Stacked(parts, interleaved):

            def stack(*tensors: torch.Tensor) -> torch.Tensor:
                return torch.stack(tensors, 1).flatten(0, 1) if interleaved else torch.cat(tensors)

            return rearrange_rows(stack, *(materialise(part, read) for part in parts))
        case Permuted(inner, order):

            def permute(tensor: torch.Tensor) -> torch.Tensor:
                return torch.unflatten(tensor, 0, (-1, len(order)))[:, list(order)].flatten(0, 1)

            return rearrange_rows(permute, materialise(inner, read))
        case Converted(inner, dtype):
            wide = as_float(materialise(inner, read))
            if dtype == "f16" and not wide.norm(dim=-1).max() * INPUT_LENGTH < 0.99 * F16_MAX:
                raise BuildError(f"{inner} has values too large for products in fp16. Build for a CPU or GPU target.")
            return wide.to(TORCH_DTYPES[dtype])
        case Share(inner):
            return take_share(materialise(inner, read), source)
        case ByRank():
            raise AssertionError(f"{source} has no data until `for_rank` chooses a rank")
        case Banks(parts):
            return materialise(Stacked(parts), read)
        case TransposedBlocks(inner, count, dtype):
            blocks = torch.unflatten(as_float(materialise(inner, read)), 0, (count, -1))
            return blocks.mT.flatten(0, 1).to(TORCH_DTYPES[dtype])


def operand(source: Constant, read: Reader) -> torch.Tensor:
    """A constant as the references take it. Banks are left empty: a product reads those that it chooses."""
    values = torch.empty(0) if isinstance(source, Banks) else as_float(materialise(source, read))
    return values.to(torch.get_default_dtype())


def split_parts(data: Data) -> dict[str, torch.Tensor]:
    """The arrays that `Weight.parts` describes."""
    if not isinstance(data, Quantized):
        return {"": data}
    codes = torch.nn.functional.pad(data.codes, (0, -data.codes.shape[1] % CODE_ALIGNMENT))
    if data.format.element == "fp8":
        codes = codes.masked_fill(codes == 0x80, 0)  # some GPUs read -0 as NaN
    if data.format.bits == 4:
        nibbles = torch.unflatten(codes, 1, (-1, 2, 4))
        codes = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).flatten(1)
    arrays = {"": codes, "_rows": data.row_scales[:, None], "_scales": data.scales, "_zeros": data.zeros}
    return {suffix: array for suffix, array in arrays.items() if array is not None}


def pack(tensor: torch.Tensor, kind: Weight) -> torch.Tensor:
    """The tensor's elements in the order that `kind.layout.offset` gives."""
    matrix, layout = tensor.reshape(-1, kind.shape[-1]), kind.layout
    rows, columns = layout.padded(*matrix.shape)
    if (rows, columns) != matrix.shape:
        matrix = torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))
    return matrix.reshape(-1, layout.height, columns // layout.run, layout.run).transpose(1, 2).contiguous().flatten()


def packed(source: Constant, kind: Weight, read: Reader) -> Iterator[tuple[str, Iterable[memoryview]]]:
    """Each of `kind.parts` as pieces of bytes, to be used up in turn. Only one bank's codes are in memory at a time."""
    held: dict[str, list[memoryview]] = {suffix: [] for suffix in kind.parts}

    def codes() -> Iterator[memoryview]:
        for piece in source.parts if isinstance(source, Banks) else [source]:
            for suffix, array in split_parts(materialise(piece, read)).items():
                held[suffix].append(pack(array, kind.parts[suffix]).view(torch.uint8).numpy().data)
            yield held[""].pop()

    return ((suffix, pieces if suffix else codes()) for suffix, pieces in held.items())
