"""Recognises activations, RMS norms and RoPE in formulas of plain operators."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from tscompile.ir import ops
from tscompile.ir.reference import ACTIVATIONS
from tscompile.onnx.values import Array, Known, Term, Value, View, check

POINTWISE: dict[str, Callable[..., torch.Tensor]] = {
    **{"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": torch.div, "Pow": torch.pow, "Neg": torch.neg},
    **{"Sqrt": torch.sqrt, "Reciprocal": torch.reciprocal, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh},
    **{"Erf": torch.erf, "Relu": torch.relu, "Gelu": functional.gelu},
    "FastGelu": partial(functional.gelu, approximate="tanh"),
}
FAR = torch.logspace(1, 5, 40, dtype=torch.float64)
SAMPLES = torch.cat([-FAR, torch.linspace(-10, 10, 401, dtype=torch.float64), FAR])
NEAR_ENOUGH = 1e-4  # room for constants in fp16, and less than half of what separates the two GELUs


def _sample(value: Value, seen: dict[Value, torch.Tensor | None]) -> torch.Tensor | None:
    """The formula's values at SAMPLES, if it treats every element alike."""
    if isinstance(value, View):
        return SAMPLES
    if isinstance(value, Known):
        return None if value.scalar is None else torch.tensor(value.scalar, dtype=torch.float64)
    if not (isinstance(value, Term) and value.op in POINTWISE):
        return None
    if value not in seen:
        operands = [_sample(operand, seen) for operand in value.operands]
        seen[value] = None if any(operand is None for operand in operands) else POINTWISE[value.op](*operands)
    return seen[value]


def pointwise(term: Term) -> ops.Scale | ops.Activation | None:
    """Exporters spell one activation in many ways, so a formula is known by its values."""
    if (values := _sample(term, {})) is None:
        return None
    if torch.allclose(values, SAMPLES * (factor := float(values[-1] / SAMPLES[-1])), 1e-12, 0):
        return ops.Scale(factor)
    for kind, function in ACTIVATIONS.items():
        if torch.allclose(values, function(SAMPLES), 1e-6, NEAR_ENOUGH):
            return ops.Activation(kind)
    return None


def _operands(value: Value | None, op: str) -> tuple[Value, ...]:
    return value.operands if isinstance(value, Term) and value.op == op else ()


def with_known(value: Value | None, op: str) -> tuple[Value, Known] | tuple[None, None]:
    """The operands of a commutative operation, if one of them is known: that one last."""
    match _operands(value, op):
        case (x, Known() as known) | (Known() as known, x):
            return x, known
    return None, None


def _root_mean_square(value: Value) -> float | None:
    """The epsilon of sqrt(mean(x * x) + epsilon)."""
    mean, epsilon = with_known(next(iter(_operands(value, "Sqrt")), None), "Add")
    square = next(iter(_operands(mean, "ReduceMean")), None)
    values = _sample(square, {}) if square else None
    return epsilon.scalar if epsilon and values is not None and torch.allclose(values, SAMPLES**2) else None


def _divisor(value: Value) -> Value | None:
    match value:
        case Term("Reciprocal", (x,)) | Term("Div", (Known(scalar=1), x)):
            return x
    return None


def rms_norm(term: Term) -> tuple[Known, float] | None:
    """The gain and the epsilon of gain * x / sqrt(mean(x * x) + epsilon)."""
    normed, gain = with_known(term, "Mul")
    match normed:
        case Term("Div", (View(), root)):
            divisor: Value | None = root
        case Term("Mul", (View(), inverse) | (inverse, View())):
            divisor = _divisor(inverse)
        case _:
            return None
    epsilon = _root_mean_square(divisor) if divisor else None
    return (gain, epsilon) if gain and epsilon is not None else None


def rotation(first: Value, second: Value) -> tuple[View, Known, Known] | None:
    """x, cos and sin of x * cos + concat(-x's second half, x's first half) * sin."""
    for straight, crossed in ((first, second), (second, first)):
        (x, cos), (turned, sin) = with_known(straight, "Mul"), with_known(crossed, "Mul")
        match _operands(turned, "Concat"):
            case (Term("Neg", (View() as high,)), View() as low) if isinstance(x, View) and cos and sin:
                halves = (replace(x, columns=half) for half in np.split(x.columns, 2, -1))
                if all(map(View.same_as, (low, high), halves)):
                    return x, cos, sin
    return None


def fit_rope(head_dim: int, positions: Array, cos: Array, sin: Array, paired: bool) -> ops.Rope:
    """The rotation that has these rows at these rising positions, which begin with 0 and 1.

    Each power of two refines the frequencies, since an angle there was not rounded. Every row then checks them.
    """
    rounding = 1e-5 if cos.dtype == np.float32 else 1e-3 if cos.dtype == np.float16 else 8e-3
    turns = cos.astype(np.float64) + 1j * sin.astype(np.float64)
    gain, frequencies = float(turns[0, 0].real), np.zeros(turns.shape[1])
    for row in np.flatnonzero((positions > 0) & (positions & (positions - 1) == 0)):
        frequencies += np.angle(turns[row] * np.exp(-1j * positions[row] * frequencies)) / positions[row]
    angles = positions[:, None] * frequencies
    error = np.abs(turns - gain * np.exp(1j * angles))
    fits = gain > 0 and np.all(error <= gain * (rounding + 4e-7 * np.abs(angles)))
    check(fits, "its sines and cosines are not those of fixed frequencies")
    return ops.Rope(head_dim, tuple(frequencies.tolist()), gain, paired)
