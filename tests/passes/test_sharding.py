"""The sharding pass, with every rank in the evaluator."""

import json
import random
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import deepseek_v4
import pytest
import tiny
import torch
from graphs import Sketch, outline

from tscompile import BuildError, passes
from tscompile.frontend import read_source
from tscompile.ir import ops
from tscompile.ir.constants import Banks
from tscompile.ir.parallel import AllReduce
from tscompile.ir.reference import Evaluator, step_inputs
from tscompile.ir.shares import for_rank
from tscompile.ir.types import Cache
from tscompile.ir.weights import operand
from tscompile.parallel import Parallel, measure_loads
from tscompile.passes.expert_placement import balance
from tscompile.passes.placement import split_heads
from tscompile.passes.sharding import shard
from tscompile.quant.options import Lossy
from tscompile.quant.store import Store
from tscompile.targets import TARGETS
from tsrun.sampling import Sampling
from tsrun.step import Output, Step

QUANTIZED = Path(__file__).parents[1] / "fixtures" / "quantized"


def evaluate(graph, read, ranks=1):
    """Each rank's logits for a prompt, one token and a few more."""
    graphs = [
        replace(graph, constants={name: for_rank(source, rank) for name, source in graph.constants.items()})
        for rank in range(ranks)
    ]
    evaluators, logits = [Evaluator(own, read) for own in graphs], []
    for start, end in ((0, 9), (9, 10), (10, 14)):
        step = Step(8)
        step.add(list(range(start, end)), start, [1, 0])
        step.outputs.append(Output(end - start - 1, 0, Sampling(), 0))
        values = [step_inputs(step) for _ in graphs]
        for node in graph.leaves():
            for evaluator, own in zip(evaluators, values, strict=True):
                if isinstance(node.op, AllReduce):
                    results = [sum(other[node.inputs[0]] for other in values)]
                else:
                    inputs = [own[n] if n in own else operand(evaluator.graph.constants[n], read) for n in node.inputs]
                    results = evaluator.apply(node, inputs, step)
                own.update(zip(node.outputs, results, strict=True))
        logits.append(torch.cat([own[graph.result] for own in values]))
    return torch.stack(logits, 1)


def sharded(graph, ranks, target="x86-64-avx2", ranges=None, loads=None):
    sharding = partial(shard, ranks=ranks, loads=loads) if ranks else None
    return passes.run(graph, passes.target_passes(TARGETS[target], ranges, sharding))


def assert_same(graph, read, ranks, **options):
    (expected,) = evaluate(sharded(graph, None, **options), read)
    for found in evaluate(split := sharded(graph, ranks, **options), read, ranks):
        assert tiny.error(found, expected) < 1e-5
    return split


def sums(graph):
    return sum(isinstance(node.op, AllReduce) for node in graph.leaves())


@pytest.mark.parametrize("ranks", [4, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (1, 2, 3, 7, 16))])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_ranks_give_the_logits_of_one(checkpoint, name, ranks):
    source = read_source(checkpoint(name), None, False)
    assert_same(source.graph, source.tensors.read, ranks, target="h100" if ranks % 2 else "x86-64-avx2")


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek_v3", "gpt2"])
def test_a_layer_needs_two_sums_and_each_table_one(checkpoint, name):
    assert sums(sharded(read_source(checkpoint(name), None, False).graph, 2)) == 2 * 2 + 2


def test_compressed_attention_is_split_by_its_groups(tmp_path):
    source = read_source(deepseek_v4.save(tmp_path), 64, False)
    assert sums(assert_same(source.graph, source.tensors.read, 2)) == 3 * 2 + 2


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in QUANTIZED.glob("*/config.json")))
def test_stored_quantization_keeps_its_values(folder):
    source = read_source(QUANTIZED / folder, None, False)
    assert_same(source.graph, source.tensors.read, 3)


@pytest.mark.parametrize(("name", "kv_dtype"), [("qwen3", "int8"), ("qwen3_5", None)])
def test_rounded_weights_and_cache_steps_follow_their_heads(checkpoint, name, kv_dtype):
    source = read_source(checkpoint(name), 16, False)
    with closing(Store()) as store:
        model = Lossy("int4", kv_dtype=kv_dtype, calibrate=False).apply(source, store, False)
    assert_same(model.graph, model.read, 2, ranges=model.kv_ranges)


def test_each_rank_caches_one_of_fewer_kv_heads(checkpoint):
    graph = sharded(read_source(checkpoint("llama"), None, False).graph, 6)
    assert {kind.heads for kind in graph.types.values() if isinstance(kind, Cache)} == {1}


def test_every_head_counts_once():
    for groups, size, ranks in ((g, s, r) for g in range(1, 9) for s in range(1, 8) for r in range(1, 18)):
        parts = split_heads(groups * size, groups, ranks).parts
        assert len(parts) == ranks and len(set(map(len, parts))) == 1
        assert sorted(head for part in parts for head in part if head >= 0) == list(range(groups * size))


def test_an_operation_with_no_rule_runs_whole_on_every_rank():
    @dataclass(frozen=True)
    class Novel(ops.Anchor):
        def infer(self, inputs):
            return inputs

    sketch = Sketch()
    graph = shard(sketch.finish(sketch.linear(sketch(Novel(), sketch.linear(sketch.x, 64)), 64)), 2)
    assert outline(graph) == "gather take_columns all_reduce linear novel linear take_columns all_reduce"
    assert "left novel0 on every rank: no rule" in graph.notes


def test_a_norm_across_heads_gets_whole_rows():
    sketch = Sketch()
    q, k, v = (sketch.linear(sketch.x, 32) for _ in range(3))
    q = sketch(ops.Norm(32, 1e-6), q, sketch.weight(32))
    mixed = sketch(ops.Attention(8, 0.3), q, k, v)
    graph = sketch.finish(sketch.linear(sketch(ops.Gather(), sketch.linear(mixed, 16, bias=True), "outputs"), 70))
    assert sums(assert_same(graph, sketch.tensors.__getitem__, 2)) == 3


def test_loads_balance_the_ranks():
    loads = [random.Random(expert).paretovariate(2) for expert in range(64)]

    def busiest(homes):
        return max(sum(loads[expert] for expert in home) for home in homes) / (sum(loads) / 8)

    assert sorted(map(len, balance(loads, 8))) == [8] * 8
    assert busiest(balance(loads, 8)) < min(1.2, busiest(balance([1] * 64, 8)))
    assert balance([1] * 5, 2) == [[0, 2, 4], [1, 3]]


def test_measured_loads_move_experts_and_keep_the_result(checkpoint, monkeypatch):
    monkeypatch.setattr("tscompile.quant.samples.SEQUENCE_TOKENS", 16)
    source = read_source(checkpoint("deepseek_v3"), None, False)
    (loads,) = measure_loads(checkpoint("deepseek_v3"))
    assert (len(loads), sum(loads)) == (12, 3 * 16 * 48)
    graph = assert_same(source.graph, source.tensors.read, 2, loads=[loads])
    banks = next(source for source in graph.constants.values() if isinstance(source, Banks))
    assert f".experts.{loads.index(max(loads))}." in str(for_rank(banks, 0).parts[0])
    assert len(banks.parts) == 12 // 2 + 2  # with the shared ones
    with pytest.raises(BuildError, match="Measure this model"):
        shard(source.graph, 2, [loads[1:]])


@pytest.mark.parametrize("content", ["", "[]", '{"loads": 3}', '{"loads": [[-1]]}', '{"loads": [["1"]]}', None])
def test_a_bad_file_of_loads_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "loads.json").write_text(content)
    with pytest.raises(BuildError, match="tscompile profile"):
        Parallel([], 2, tmp_path / "loads.json")


def test_loads_saved_on_windows(tmp_path):
    (tmp_path / "loads.json").write_text(json.dumps({"loads": [[1, 2.5]]}, indent=1), "utf-8-sig", newline="\r\n")
    assert Parallel([], 2, tmp_path / "loads.json").loads == [[1, 2.5]]
