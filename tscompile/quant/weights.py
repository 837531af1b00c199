"""`--quant`: gives a graph's matrices their formats, and a reader that supplies the rounded data."""

from dataclasses import replace

from torch import Tensor

from tscompile.errors import BuildError
from tscompile.ir.constants import Stored
from tscompile.ir.graph import Graph
from tscompile.ir.quantized import Data
from tscompile.ir.types import Weight
from tscompile.ir.weights import Reader, materialise
from tscompile.progress import bar
from tscompile.quant import recipe
from tscompile.quant.calibrate import Calibration
from tscompile.quant.rounding import round_plainly
from tscompile.quant.samples import Walk, spread
from tscompile.quant.sensitivity import sensitivities
from tscompile.quant.store import Store

SCALING_SEQUENCES = 6  # int8 needs only the size of each channel


def quantize(
    graph: Graph,
    read: Reader,
    quant: str,
    bits: float | None,
    sequences: list[list[int]] | None,
    store: Store,
    progress: bool,
) -> tuple[Graph, Reader]:
    """With `sequences`, weights are calibrated now. Plain rounding happens as each weight is read."""
    if any(isinstance(kind, Weight) and kind.quantization for kind in graph.types.values()):
        raise BuildError("the checkpoint is already quantized, and compiles with its values unchanged. Drop --quant.")
    formats = recipe.uniform_formats(graph, quant)
    if quant == "int4":
        if bits:
            recipe.mixed_formats(graph, bits, None)  # refuses a budget that is too small before any long work
        losses = None
        if sequences:
            with bar("Measuring sensitivity", progress) as report:
                losses = sensitivities(graph, read, formats, sequences, report)
        formats = recipe.mixed_formats(graph, bits, losses)
    if sequences:
        with bar("Calibrating", progress) as report:
            exact = Walk(graph, read, sequences if quant == "int4" else spread(sequences, SCALING_SEQUENCES))
            Calibration(graph, formats, store, exact, Walk(graph, read, sequences) if quant == "int4" else None).run(
                report
            )

    types, constants, changed = dict(graph.types), dict(graph.constants), {}
    for name, source in graph.constants.items():
        if name in formats or name in store:
            kind = graph.type(name, Weight)
            types[name] = replace(kind, quantization=formats.get(name))
            label = f"{getattr(source, 'name', name)} ({name}) {'rounded' if name in formats else 'rescaled'}"
            constants[name], changed[label] = Stored(label), name

    def read_changed(label: str) -> Data:
        if (name := changed.get(label)) is None:
            return read(label)
        if name in store:
            return store[name]
        matrix = materialise(graph.constants[name], read)
        assert isinstance(matrix, Tensor)
        if not all(extreme.isfinite() for extreme in matrix.aminmax()):
            raise BuildError(f"{graph.constants[name]} holds NaN or infinity, which cannot be rounded. Mend it first.")
        return round_plainly(matrix, formats[name])

    return replace(graph, types=types, constants=constants), read_changed
