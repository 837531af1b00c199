"""The layout of compressed attention: entries go into KV pages, and the latest tokens into each sequence's state."""

from dataclasses import replace

from tscompile.errors import BuildError
from tscompile.ir.compressed import Compressed, Recalling
from tscompile.ir.constants import Literal
from tscompile.ir.graph import Builder, Graph
from tscompile.ir.ops import CacheWrite, expect
from tscompile.ir.types import ITEM_BYTES, Cache, DType, Panels, Ring, Type, Weight
from tscompile.passes.dtypes import is_coarse
from tscompile.passes.hidden import page_hidden
from tscompile.targets import Cpu, Target


def place_rings(types: dict[str, Type]) -> tuple[dict[str, tuple[int, int]], int, int]:
    """Each ring's page in a state and first element there; the bytes that a page needs; and the pages of a state."""
    sizes = {name: kind.bytes for name, kind in types.items() if isinstance(kind, Ring)}
    cached = sum(kind.page_bytes for kind in types.values() if isinstance(kind, Cache))
    page_bytes = max([cached, *sizes.values()])
    places, filled = {}, list[int]()
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        page = next((page for page, used in enumerate(filled) if used + sizes[name] <= page_bytes), len(filled))
        filled += [0] * (page == len(filled))
        places[name] = page, filled[page] // ITEM_BYTES[expect(types[name], Ring).dtype]
        filled[page] += sizes[name]
    return places, page_bytes, len(filled)


def page_compressed(graph: Graph, target: Target, quantized_cache: bool = False) -> Graph:
    """Both have the dtype of a GPU's activations, so that one loop there reads the step's rows and earlier ones.

    A layer reads its ring's place as a weight, so layers share code.
    """
    if not any(isinstance(node.op, Compressed) for node in graph.nodes):
        return replace(graph, notes=())
    if quantized_cache:
        raise BuildError("--kv-dtype is not implemented for compressed attention, whose cache is small. Leave it out.")
    graph = page_hidden(graph, target)  # hidden states enlarge a page, so more rings fit in one
    builder, numbers = Builder(graph), {}
    dtype: DType = "bf16" if is_coarse(graph) else "f32"
    arithmetic = "f32" if isinstance(target, Cpu) and target.matrix_layout(dtype).run == 1 else dtype
    for node in graph.nodes:
        if not isinstance(op := node.op, Compressed):
            builder.nodes.append(node)
            continue
        inputs, outputs = list(node.inputs), list(node.outputs)
        for place in op.cached:
            width, page = builder.width(inputs[place]), target.page_tokens
            kind = Cache(1, width, page, width, dtype, Panels(1, 16), False, arithmetic, every=min(op.rate or 1, page))
            inputs[place] = builder(CacheWrite(kind), inputs[place], "slots")
        if isinstance(op, Recalling) and op.recalled:
            ring = Ring(op.span, sum(builder.width(inputs[place]) for place in op.recalled), dtype)
            op = replace(op, ring=ring)
            inputs.append(builder.fresh("w", Weight((2,), "f32")))
            outputs.append(builder.fresh("ring", ring))
            numbers[outputs[-1]] = inputs[-1]
        builder.emit(op, *inputs, outputs=outputs)
    places = place_rings(builder.types)[0]
    builder.constants |= {weight: Literal(places[name]) for name, weight in numbers.items()}
    return builder.finish(graph.result)
