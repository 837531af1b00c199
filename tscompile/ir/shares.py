"""A rank's share of a weight: its recipe, and its data."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from tscompile.ir.constants import ByRank, Constant, Share
from tscompile.ir.parallel import Split
from tscompile.ir.quantized import Data, Quantized, code_values, rearrange_rows


def shares(source: Constant, split: Split, span: range, columns: bool = False, group: int = 0) -> ByRank:
    return ByRank(tuple(Share(source, span.start, span.stop, split.unit, part, columns, group) for part in split.parts))


def for_rank(source: Any, rank: int) -> Any:
    """The recipe of one rank."""
    if isinstance(source, ByRank):
        return source.parts[rank]
    if isinstance(source, tuple) and source and is_dataclass(source[0]):
        return tuple(for_rank(part, rank) for part in source)
    if is_dataclass(source) and not isinstance(source, type):
        return replace(source, **{item.name: for_rank(getattr(source, item.name), rank) for item in fields(source)})
    return source


def places(unit: int, part: tuple[int, ...], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each column of a rank's part: the one that it is or copies, and whether it counts."""
    runs = torch.tensor(part)
    columns = (torch.maximum(runs, ~runs)[:, None] * unit + torch.arange(unit)).flatten()
    return columns.clamp_max(width - 1), (runs >= 0).repeat_interleave(unit) & (columns < width)


def take_share(data: Data, share: Share) -> Data:
    chosen, counts = places(share.unit, share.part, share.stop - share.start)
    chosen += share.start
    if not share.columns:
        return rearrange_rows(lambda rows: rows[chosen], data)
    if not isinstance(data, Quantized):
        return data[..., chosen].masked_fill(~counts, 0)
    codes = data.codes[:, chosen].masked_fill(~counts, int(code_values(data.format.element).eq(0).int().argmax()))
    if data.scales is None:
        return replace(data, codes=codes)
    groups, counts = chosen[:: share.group] // data.format.group, counts[:: share.group]
    zeros = None if data.zeros is None else data.zeros[:, groups] * counts
    return Quantized(replace(data.format, group=share.group), codes, data.row_scales, data.scales[:, groups], zeros)
