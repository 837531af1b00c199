"""`--quant`: gives a graph's matrices their formats, and a reader that supplies the rounded data."""

from dataclasses import replace

from torch import Tensor

from tscompile.errors import BuildError
from tscompile.ir.constants import Banks, Constant, Stored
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
        if sequences and not any(isinstance(source, Banks) for source in graph.constants.values()):
            with bar("Measuring sensitivity", progress) as report:
                losses = sensitivities(graph, read, formats, sequences, report)
        formats = recipe.mixed_formats(graph, bits, losses)
    if sequences:
        with bar("Calibrating", progress) as report:
            exact = Walk(graph, read, sequences if quant == "int4" else spread(sequences, SCALING_SEQUENCES))
            Calibration(graph, formats, store, exact, Walk(graph, read, sequences) if quant == "int4" else None).run(
                report
            )

    types, constants = dict(graph.types), dict(graph.constants)
    changed: dict[str, tuple[str, Constant]] = {}

    def relabel(name: str, source: Constant) -> Stored:
        label = f"{getattr(source, 'name', name)} ({name}) {'rounded' if name in formats else 'rescaled'}"
        changed[label] = name, source
        return Stored(label)

    for name, source in graph.constants.items():
        if name in formats or name in store:
            kind = graph.type(name, Weight)
            types[name] = replace(kind, quantization=formats.get(name))
            parts = tuple(relabel(name, part) for part in (source.parts if isinstance(source, Banks) else [source]))
            constants[name] = Banks(parts) if isinstance(source, Banks) else parts[0]

    def read_changed(label: str) -> Data:
        if label not in changed:
            return read(label)
        name, source = changed[label]
        if name in store:
            return store[name]
        matrix = materialise(source, read)
        assert isinstance(matrix, Tensor)
        if not all(extreme.isfinite() for extreme in matrix.aminmax()):
            raise BuildError(f"{source} holds NaN or infinity, which cannot be rounded. Mend it first.")
        return round_plainly(matrix, formats[name])

    return replace(graph, types=types, constants=constants), read_changed
