"""Calibrated rounding, matmul by matmul, with each one fitted to the inputs that the rounded model really gives it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from tscompile.errors import BuildError
from tscompile.ir.graph import Graph, Node
from tscompile.ir.ops import Linear, Multiply, Norm, expect
from tscompile.ir.quantized import TORCH_DTYPES, Quantized, as_float, rearrange_rows
from tscompile.ir.types import Quantization, Tensor, Weight
from tscompile.quant.rounding import damped, round_plainly, round_with_compensation
from tscompile.quant.samples import Walk, device
from tscompile.quant.store import Store

STRENGTHS = (0.0, 0.15, 0.3, 0.45)  # of activation-aware scaling
CORRECTION_DAMPING = 1.0  # with less, the correction fits the calibration text and not the model
SEARCHED_ROWS = 256


def scalable(graph: Graph, x: str) -> list[str]:
    """Weights whose rows scale the columns of `x`, if it has such: a norm's, or the plain side of a gated product."""
    node = graph.producers[x]
    if not all(isinstance(reader.op, Linear) for reader in graph.readers[x]):
        return []
    if isinstance(node.op, Norm) and node.op.span == graph.type(x, Tensor).width:
        return list(node.inputs[1:])
    for side in node.inputs if isinstance(node.op, Multiply) else ():
        source = graph.producers[side]
        if isinstance(source.op, Linear) and len(source.outputs) == len(graph.readers[side]) == 1:
            return list(source.inputs[1:])
    return []


def _channel_scales(matrix: torch.Tensor, format: Quantization, energy: torch.Tensor) -> torch.Tensor:
    """Columns with large inputs are stretched, so that they are rounded more finely and their inputs shrink.

    At 4 bits the strength is searched for, as in AWQ (Lin et al., 2023). At 8 bits rounded inputs matter as much as
    rounded weights, so the two share the outliers evenly, as in SmoothQuant (Xiao et al., 2022).
    """
    rows = matrix[:: max(1, len(matrix) // SEARCHED_ROWS)]
    size = (energy / energy.median().clamp_min(1e-30)).sqrt().clamp(0.05, 1000)

    def error(scales: torch.Tensor) -> float:
        return float(((round_plainly(rows * scales, format).dequantize() / scales - rows).square() * energy).sum())

    return size.sqrt() if format.bits == 8 else min((size**strength for strength in STRENGTHS), key=error)


@dataclass(frozen=True)
class Calibration:
    """`exact` walks through the original weights. `rounded`, if errors are to be compensated, through the new ones."""

    graph: Graph
    formats: dict[str, Quantization]
    results: Store
    exact: Walk
    rounded: Walk | None

    def _fold(self, sources: list[str], scales: torch.Tensor) -> torch.Tensor:
        """Divides the rows of `sources` by about `scales`, and returns exactly what they were divided by."""
        for source in sources:
            if source in self.formats:
                rounded = expect(self.results[source], Quantized)
                self.results[source] = replace(rounded, row_scales=rounded.row_scales / scales.cpu())
                continue
            vector = self.exact.weight(source)
            stored = (vector / scales).to(TORCH_DTYPES[self.graph.type(source, Weight).dtype])
            self.results[source] = stored.cpu()
            if source == sources[0]:
                scales = torch.where(stored == 0, scales, vector / stored)
        return scales

    def _round(self, nodes: list[Node]) -> None:
        """Rounds the matmuls of one input together."""
        x, names = nodes[0].inputs[0], [node.inputs[1] for node in nodes]
        format, inputs = self.formats[names[0]], (self.rounded or self.exact).values[x]
        matrix, gram = torch.cat([self.exact.weight(name) for name in names]), None
        if not (matrix.sum() + inputs.sum()).isfinite():
            raise BuildError(f"NaN or infinity reaches {self.graph.constants[names[0]]}. Mend the checkpoint first.")
        tied = any(len(self.graph.readers[name]) > 1 for name in names)  # the embedding must keep its values
        if self.rounded and not (tied and format.bits == 8):
            gram = inputs.T @ inputs
        if gram is not None and not tied:
            # Least squares for the part of the earlier layers' error that this one can undo.
            drift = inputs.T @ (self.exact.values[x] - inputs)
            matrix += matrix @ torch.cholesky_solve(drift, torch.linalg.cholesky(damped(gram, CORRECTION_DAMPING))).T
        if not tied and (sources := scalable(self.graph, x)):
            scales = self._fold(sources, _channel_scales(matrix, format, inputs.square().sum(0)))
            matrix *= scales
            if self.rounded and gram is not None:
                gram, self.rounded.values[x] = gram / scales / scales[:, None], inputs / scales
        whole = round_plainly(matrix, format) if gram is None else round_with_compensation(matrix, format, gram)
        start = 0
        for name in names:
            rows = torch.arange(start, start := start + self.graph.type(name, Weight).shape[0])
            self.results[name] = rearrange_rows(partial(_take, rows), whole)

    def _rounds(self, node: Node) -> bool:
        """Experts each see too little of the text, so they are rounded plainly."""
        return isinstance(node.op, Linear) and node.inputs[1] in self.formats

    def run(self, progress: Callable[[int, int], None]) -> None:
        for node in self.exact.nodes(progress):
            is_linear = self._rounds(node)
            if is_linear and node.inputs[1] not in self.results:
                self._round([n for n in self.graph.readers[node.inputs[0]] if self._rounds(n)])
            if self.rounded:
                if is_linear:
                    self.rounded.values[node.inputs[1]] = as_float(self.results[node.inputs[1]]).to(device())
                self.rounded.advance(node)
            self.exact.advance(node)
        self._round([self.graph.nodes[-1]])


def _take(rows: torch.Tensor, array: torch.Tensor) -> torch.Tensor:
    return array.cpu()[rows]
