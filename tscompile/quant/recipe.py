"""Which format each matrix gets."""

import math
from dataclasses import replace

from tscompile.errors import BuildError
from tscompile.ir.graph import Graph
from tscompile.ir.ops import Banked, Product, Route
from tscompile.ir.types import CODE_ALIGNMENT, Quantization, Weight, largest_group

QUANTS = ("int8", "int4", "fp8")
WIDE = 2048  # columns from which groups of 128 lose little, and save a tenth of the bytes
RAISED_SHARE = 0.03  # of the layers' weights that `int4` keeps in 8 bits by default


def units(graph: Graph) -> list[list[str]]:
    """Matmul weights, in sets that read the same input. A set is merged later, so it must share a format.

    Routers are left out: they are small, and an error in one changes which experts run.
    """
    found: dict[tuple[str, str], list[str]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Product) and not any(isinstance(r.op, Route) for r in graph.readers[node.outputs[0]]):
            found.setdefault((node.inputs[0], node.op.name), []).append(node.inputs[1])
    return list(found.values())


def _format(quant: str, columns: int, hidden: int) -> Quantization:
    if quant == "fp8":
        return Quantization("fp8")
    wanted = 128 if hidden >= WIDE else 32 if quant == "int4" else 64
    group = 0 if columns % CODE_ALIGNMENT else largest_group(wanted, columns)
    return Quantization("int4" if quant == "int4" and group else "int8", group)


def uniform_formats(graph: Graph, quant: str) -> dict[str, Quantization]:
    """Every matmul in one format, but for an fp8 model's head: in int8 it is as small and far more exact.

    A table that is only looked up costs no time, so it keeps 8 bits.
    """
    embedding = graph.readers["tokens"][0].inputs[0]
    hidden = graph.type(embedding, Weight).shape[1]
    names = [name for unit in units(graph) for name in unit]
    formats = {name: _format(quant, graph.type(name, Weight).shape[1], hidden) for name in names}
    eight_bits = {name: _format("int8", hidden, hidden) for name in (embedding, names[-1])}
    return eight_bits | formats if quant == "int4" else formats | eight_bits


def _prior(graph: Graph) -> dict[str, float]:
    """With no measurement: the head, then the layers nearest to either end, and experts last."""
    *layers, head = units(graph)
    worth = [(unit, abs(index - len(layers) / 2)) for index, unit in enumerate(layers)] + [(head, math.inf)]
    return {
        name: 0 if isinstance(graph.readers[name][0].op, Banked) else value * math.prod(graph.type(name, Weight).shape)
        for unit, value in worth
        for name in unit
    }


def mixed_formats(graph: Graph, bits: float | None, losses: dict[str, float] | None) -> dict[str, Quantization]:
    """4 bits, and 8 where that saves the most loss for each byte, up to an average of `bits` with the scales."""
    formats, higher, worth = uniform_formats(graph, "int4"), uniform_formats(graph, "int8"), losses or _prior(graph)

    def size(names: list[str], choice: dict[str, Quantization]) -> int:
        return sum(replace(graph.type(name, Weight), quantization=choice[name]).bytes for name in names)

    def extra(unit: list[str]) -> int:
        return size(unit, higher) - size(unit, formats)

    *layers, head = candidates = units(graph)
    least, count = size(list(formats), formats), sum(math.prod(graph.type(name, Weight).shape) for name in formats)
    if bits is None:
        formats |= {name: higher[name] for name in head}
        spare = RAISED_SHARE * sum(map(extra, layers))
    elif (spare := bits * count / 8 - least) < 0:
        needed = math.ceil(800 * least / count) / 100
        raise BuildError(f"--bits is {bits}, and this model needs {needed} with its scales. Give at least that.")
    for unit in sorted(filter(extra, candidates), key=lambda unit: -sum(worth[name] for name in unit) / extra(unit)):
        if extra(unit) <= spare:
            spare -= extra(unit)
            formats |= {name: higher[name] for name in unit}
    return formats
