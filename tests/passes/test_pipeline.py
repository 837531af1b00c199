import itertools

import pytest
import tiny

from tscompile import passes
from tscompile.frontend import read_source
from tscompile.ir.reference import Evaluator
from tscompile.ir.types import ITEM_BYTES, Tensor
from tscompile.source_model import reference_logits
from tscompile.targets import TARGETS
from tsrun.sampling import Sampling
from tsrun.step import Output, Step


def stages(source, target, tokens):
    found = {"model": source.graph}
    passes.run(
        source.graph, passes.target_passes(target) + passes.bucket_passes(target, tokens, None), found.__setitem__
    )
    return found


@pytest.mark.parametrize("target", ["h100", "x86-64-avx2"])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_every_stage_matches_transformers(checkpoint, name, target):
    source, ids = read_source(checkpoint(name), None, False), tiny.tokens(90)
    expected = reference_logits(checkpoint(name), ids)
    for stage, graph in stages(source, TARGETS[target], 256).items():
        evaluate = Evaluator(graph, source.tensors.read)
        for start, end in ((0, 80), (80, 81), (81, 90)):
            step = Step(32)
            step.add(ids[start:end], start, [1, 2, 0])
            step.outputs.append(Output(end - start - 1, 0, Sampling(), 0))
            assert tiny.error(evaluate(step)[0], expected[end - 1]) < 1e-5, stage


@pytest.mark.parametrize("tokens", [1, 16, 4096])
def test_only_values_that_are_never_alive_together_share_memory(checkpoint, tokens):
    graph = stages(read_source(checkpoint("qwen3"), None, False), TARGETS["h100"], tokens)["plan_memory"]
    lives, extents = {}, {}
    for index, node in enumerate(graph.nodes):
        for name in node.inputs + node.outputs:
            if isinstance(kind := graph.types[name], Tensor):
                lives[name] = range(lives[name].start if name in lives else index, index + 1)
                start = graph.memory.arena[name]
                extents[name] = range(
                    start, start + graph.row_limit(kind.rows, tokens) * kind.stride * ITEM_BYTES[kind.dtype]
                )

    def overlap(a, b):
        return max(a.start, b.start) < min(a.stop, b.stop)

    sharing = [(a, b) for a, b in itertools.combinations(lives, 2) if overlap(extents[a], extents[b])]
    assert sharing
    assert not [(a, b) for a, b in sharing if overlap(lives[a], lives[b])]
    assert max(extent.stop for extent in extents.values()) <= graph.memory.arena_bytes
