"""Rounding one matrix: plainly, or with each column's error made up for in the columns that follow."""

from dataclasses import replace

import torch

from tscompile.ir.quantized import FP8_LARGEST, TORCH_DTYPES, Quantized, rearrange_rows
from tscompile.ir.types import Quantization

TINY = 1e-30
DAMPING = 0.05  # of the mean input energy, added to the diagonal
BLOCK = 64  # columns rounded between updates of the rest
REFINEMENTS = 2  # the first removes a twentieth of the error, and later ones far less
SLAB = 1 << 20  # values handled at once, which bounds memory and stays in cache
STRETCHES = (0.9, 0.95, 1.0, 1.06, 1.12, 1.2, 1.3)  # above 1, a group's largest value is clipped


def _levels(values: torch.Tensor, half: int) -> torch.Tensor:
    return values.round().clamp_(-half, half - 1)


def _nearest(values: torch.Tensor, format: Quantization) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest codes, and what they stand for."""
    if format.element == "fp8":
        levels = values.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)
        return levels.view(torch.uint8), levels.float()
    half = 2 ** (format.bits - 1)
    levels = _levels(values, half)
    return (levels + half).to(torch.uint8), levels


def _steps(groups: torch.Tensor, half: int, importance: torch.Tensor | None) -> torch.Tensor:
    """Each group's step. It has a sign, so that the largest value falls on the side with one more level."""
    low, high = torch.aminmax(groups, dim=2, keepdim=True)
    widest = torch.where(-low > high, low, high)
    if half > 8:
        return (widest.abs() / (half - 1)).clamp_min(TINY)
    widest = torch.where(widest.abs() < TINY, TINY, widest)
    best, least = widest / -half, torch.full_like(widest, torch.inf)
    if importance is None:
        return best
    for stretch in STRETCHES:
        step = widest / (-half * stretch)
        error = ((_levels(groups / step, half) * step - groups).square_() * importance).sum(2, keepdim=True)
        best, least = torch.where(error < least, step, best), torch.minimum(error, least)
    return best


def _round_slab(matrix: torch.Tensor, format: Quantization, importance: torch.Tensor | None) -> Quantized:
    if format.element == "fp8":
        rows = (matrix.abs().amax(1) / FP8_LARGEST).clamp_min(TINY)
        return Quantized(format, _nearest(matrix / rows[:, None], format)[0], rows)
    half, size = 2 ** (format.bits - 1), format.group or matrix.shape[1]
    groups = matrix.reshape(len(matrix), -1, size)
    steps = _steps(groups, half, None if importance is None else importance.view(-1, size))[..., 0]
    rows = steps.abs().amax(1)
    scales = (steps / rows[:, None]).to(TORCH_DTYPES[format.scale])
    scales = torch.where(scales == 0, 2**-14, scales)
    codes, _ = _nearest(groups / (scales * rows[:, None])[..., None], format)
    return Quantized(format, codes.flatten(1), rows, scales if format.group else None)


def round_plainly(matrix: torch.Tensor, format: Quantization, importance: torch.Tensor | None = None) -> Quantized:
    """With each column's `importance`, a group's scale is the one that gives the least weighted error."""
    slabs = torch.split(matrix, max(1, SLAB // matrix.shape[1]))
    result = rearrange_rows(
        lambda *parts: torch.cat(parts), *(_round_slab(s.float(), format, importance) for s in slabs)
    )
    assert isinstance(result, Quantized)
    return result


def damped(gram: torch.Tensor, share: float = DAMPING) -> torch.Tensor:
    """The mean is trimmed, since a few channels with huge activations would otherwise drown the rest."""
    energy = gram.diagonal()
    result = gram.clone()
    result.diagonal().add_(share * energy.clamp_max(100 * energy.median()).mean() + 1e-5 * energy + TINY)
    return result


def _column_steps(rounded: Quantized) -> torch.Tensor:
    """As [columns, rows]."""
    steps = rounded.row_scales[:, None] * (1 if rounded.scales is None else rounded.scales)
    return steps.T.repeat_interleave(rounded.codes.shape[1] // steps.shape[1], 0)


def _sweep(
    rounded: Quantized,
    order: torch.Tensor,
    aims: torch.Tensor,
    spread: torch.Tensor,
    before: torch.Tensor | None = None,
) -> Quantized:
    """Rounds the columns in order to their `aims`, with the scales of `rounded`.

    Each later aim moves by its `spread` of the column's error, or of its change from `before`. All are in that order.
    """
    steps, codes = _column_steps(rounded)[order], torch.empty_like(aims, dtype=torch.uint8)
    for start in range(0, len(order), BLOCK):
        stop = min(start + BLOCK, len(order))
        for index in range(start, stop):
            codes[order[index]], levels = _nearest(aims[index] / steps[index], rounded.format)
            aims[index] = (aims if before is None else before)[index] - levels * steps[index]
            aims[index + 1 : stop].addr_(spread[index, index + 1 : stop], aims[index], alpha=-1)
        aims[stop:].addmm_(spread[start:stop, stop:].T, aims[start:stop], alpha=-1)
    return replace(rounded, codes=codes.T.contiguous())


def _refit(matrix: torch.Tensor, rounded: Quantized, gram: torch.Tensor) -> Quantized:
    """The scales that serve these codes best, by least squares."""
    assert rounded.scales is not None
    values, size = rounded.dequantize(), rounded.format.group

    def by_group(weighted: torch.Tensor) -> torch.Tensor:
        return (weighted * values).reshape(len(values), -1, size).sum(2)

    pairs = zip(torch.split(values, size, 1), torch.split(gram, size), strict=True)
    normal = torch.stack([by_group(group @ part) for group, part in pairs], 1)
    normal.diagonal(dim1=1, dim2=2).mul_(1.001).add_(TINY)
    factors = 1 + torch.linalg.solve(normal, by_group((matrix - values) @ gram)).clamp(-0.5, 0.5)
    return replace(rounded, scales=(rounded.scales * factors).to(rounded.scales.dtype))


def _refined(matrix: torch.Tensor, rounded: Quantized, gram: torch.Tensor, order: torch.Tensor) -> Quantized:
    pull = gram / gram.diagonal()
    spread = -pull[order][:, order]
    for _ in range(REFINEMENTS):
        rounded = _refit(matrix, rounded, gram)
        values = rounded.dequantize()
        aims = (values + (matrix - values) @ pull).T[order].contiguous()
        rounded = _sweep(rounded, order, aims, spread, values.T[order])
    return rounded


def round_with_compensation(matrix: torch.Tensor, format: Quantization, gram: torch.Tensor) -> Quantized:
    """GPTQ (Frantar et al., 2022), given the inputs' Gram matrix. At 4 bits, scales and codes then improve in turn.

    Columns go in order of input energy. Scales are fixed beforehand, so that order leaves no trace in the layout.
    """
    rounded = round_plainly(matrix, format, gram.diagonal().contiguous())
    order, gram = gram.diagonal().argsort(descending=True, stable=True), damped(gram)
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(gram[backwards][:, backwards]).flip(0, 1)
    spread = torch.linalg.solve_triangular(factor, torch.eye(len(order), device=gram.device), upper=True)
    spread /= spread.diagonal().clone()[:, None]  # how one column's error is best passed to each later one
    rounded = _sweep(rounded, order, matrix.T[order].contiguous(), spread)
    return _refined(matrix, rounded, gram, order) if format.bits == 4 else rounded
