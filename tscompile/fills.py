"""The distributions that `--random-weights` draws from."""

from tscompile.ir.graph import Graph
from tscompile.ir.ops import Add, Gather, Norm, Product, Route, StepAttention
from tscompile.ir.types import Weight
from tsrun.schema import Fill

RANDOM_CODES = {"int4": (8, 2.5), "int8": (128, 40), "fp4": (8, 3), "fp8": (0, 1)}  # mean, deviation


def _distribution(graph: Graph, name: str) -> tuple[float, float]:
    """The mean and deviation. Activations must stay near 1, since zeros or infinities would change the timing."""
    shape, reader = graph.type(name, Weight).shape, graph.readers[name][0]
    following = graph.readers[reader.outputs[0]]
    for node in following:
        if isinstance(node.op, Route) and node.op.named and node.inputs[1] == reader.outputs[0]:
            return node.op.experts / 2, node.op.experts / 5
    if isinstance(reader.op, Route):  # a larger bias would send every token to the same experts
        return 0, 0.001
    if len(shape) != 2:
        return float(isinstance(reader.op, Norm) and reader.inputs[1] == name), 0.1
    # A token's embedding must outweigh what layers add, or every token ends up alike and takes the same experts.
    if all(isinstance(node.op, Gather) for node in graph.readers[name]):
        return 0, 1
    adds = isinstance(reader.op, Product) and any(isinstance(node.op, Add) for node in following)
    # Latent attention's absorbed and expanded weights are drawn apart. It adds less, so that buckets still agree.
    twofold = adds and isinstance(graph.producers[reader.inputs[0]].op, StepAttention)
    return 0, shape[1] ** -0.5 / (64 if twofold else 8 if adds else 1)


def fill(graph: Graph, name: str, suffix: str, seed: int) -> Fill:
    mean, deviation = _distribution(graph, name)
    if format := graph.type(name, Weight).quantization:
        middle, spread = RANDOM_CODES[format.element]
        mean, deviation = {
            "": (middle, spread),
            "_rows": (deviation / spread, 0),
            "_scales": (1, 0 if format.mx else 0.1),
            "_zeros": (0, 1),
        }[suffix]
    return {"seed": seed, "mean": mean, "deviation": deviation}
