"""The reference logits that a build stores for `tsrun check`.

They come from the model's graph as it was before any pass, in torch, so they share nothing with the kernels. Sums are
in float64 and the results are rounded, so that threads and processors do not change an artifact's bytes.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

import torch
from tokenizers import Tokenizer

from tscompile.frontend import Source
from tscompile.ir.graph import Node
from tscompile.ir.ops import Gather, Linear, Route
from tscompile.ir.quantized import Data, as_float, rearrange_rows
from tscompile.ir.reference import Evaluator, step_inputs
from tscompile.ir.types import Weight
from tscompile.ir.weights import materialise, operand
from tscompile.quant.options import Prepared
from tsrun.sampling import Sampling
from tsrun.schema import Reference
from tsrun.step import Output, Step

log = logging.getLogger("tscompile")

SAMPLE = Path(__file__).with_name("sample.txt")
FEWEST_TOKENS, MOST_TOKENS = 4, 136  # the most cross a page
PRODUCTS = 2e10  # tokens times parameters
LIKELIEST, SPREAD = 16, 48  # logits kept at a position
PIECE = 1 << 19  # values of a weight that are widened at once
# The relative error that passes. Rounded activations, and experts that nearly tie, move logits further.
EXACT_ERROR, COARSE_ERROR = 0.1, 0.25


@contextmanager
def _in_float64() -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


def _rows(data: Data, rows: slice | torch.Tensor) -> torch.Tensor:
    return as_float(rearrange_rows(itemgetter(rows), data)).double()


def _apply(evaluator: Evaluator, node: Node, values: dict[str, torch.Tensor], step: Step) -> tuple[torch.Tensor, ...]:
    """Tables and matrices are never widened whole."""
    graph, read = evaluator.graph, evaluator.read

    def value(name: str) -> torch.Tensor:
        return values[name] if name in values else operand(graph.constants[name], read)

    if isinstance(node.op, Gather) and node.inputs[0] in graph.constants:
        return (_rows(materialise(graph.constants[node.inputs[0]], read), value(node.inputs[1]).long()),)
    if isinstance(node.op, Linear):
        x, weight, *biases = node.inputs
        data, (height, depth) = materialise(graph.constants[weight], read), graph.type(weight, Weight).shape
        size = max(1, PIECE // depth)
        product = torch.cat([value(x) @ _rows(data, slice(at, at + size)).T for at in range(0, height, size)], 1)
        return tuple(torch.split(product + sum(map(value, biases)), list(node.op.sections), 1))
    return evaluator.apply(node, [value(name) for name in node.inputs], step)


def _tokens(source: Source) -> list[int]:
    """The start of the sample text. With no tokenizer, or too little text, tokens are spread over the vocabulary."""
    info = source.info
    count = min(max(FEWEST_TOKENS, min(MOST_TOKENS, int(PRODUCTS / info["parameters"]))), info["max_context"])
    text = (
        Tokenizer.from_str(source.tokenizer.decode()).encode(SAMPLE.read_text("utf-8")).ids if source.tokenizer else []
    )
    others = (7919 * index % info["vocabulary"] for index in range(1, count + 1))
    return [*(token for token in text if token < info["vocabulary"]), *others][:count]


def expect_logits(source: Source, model: Prepared, progress: Callable[[int, int], None]) -> Reference | None:
    graph, tokens, vocabulary = model.graph, _tokens(source), source.info["sampled_vocabulary"]
    positions = sorted({min(2**power, len(tokens)) - 1 for power in range(1, 9)})
    step, evaluator = Step(len(tokens)), Evaluator(graph, model.read)
    step.add(tokens, 0, [0])
    step.outputs = [Output(position, 0, Sampling(), 0) for position in positions]
    values = step_inputs(step)
    with _in_float64():
        for done, node in enumerate(graph.nodes, 1):
            values.update(zip(node.outputs, _apply(evaluator, node, values, step), strict=True))
            for name in node.inputs:
                if graph.readers[name][-1] is node:
                    values.pop(name, None)
            progress(done, len(graph.nodes))
    logits = values[graph.result][:, :vocabulary].round(decimals=4)
    if not logits.isfinite().all():  # `tsrun check` would blame the machine
        log.warning("The model gives NaN or infinite logits, so requests will fail. Check the checkpoint's weights.")
        return None
    spread = torch.arange(0, vocabulary, math.ceil(vocabulary / SPREAD)).expand(len(positions), -1)
    ids = torch.cat([logits.argsort(dim=1, descending=True, stable=True)[:, :LIKELIEST], spread], 1)
    coarse = model.kv_ranges or any(isinstance(node.op, Route) for node in graph.nodes)
    coarse = coarse or any(graph.type(name, Weight).quantization for name in graph.constants)
    return {
        "tokens": tokens,
        "positions": positions,
        "ids": ids.tolist(),
        "logits": (logits.gather(1, ids) + 0.0).tolist(),  # adding 0 turns -0 into 0
        "max_error": COARSE_ERROR if coarse else EXACT_ERROR,
    }
