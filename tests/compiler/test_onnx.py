"""Exports by onnxruntime-genai and optimum, whole and edited, give the logits that onnxruntime does."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny
import torch
from checkpoints import last_logits
from onnx import helper, numpy_helper

from tscompile import BuildError, passes
from tscompile.frontend import read_source
from tscompile.source_model import reference_logits
from tscompile.targets import host
from tscompile.verify import verify

EXPORTS = Path(__file__).parents[1] / "exports"
GENAI, HALF, INT4, OPTIMUM, GPT2 = NAMES = (
    *("genai-qwen3-fp32", "genai-qwen2-fp16", "genai-qwen2-int4", "optimum-qwen3", "optimum-gpt2"),
)
IDS = tiny.tokens(100)


def edit(name, folder, *changes):
    shutil.copytree(EXPORTS / name, folder, dirs_exist_ok=True)
    model = onnx.load(folder / "model.onnx")
    for change in changes:
        change(model.graph)
    onnx.save(model, folder / "model.onnx")
    return folder


def nodes(graph, op):
    return [node for node in graph.node if node.op_type == op]


def setting(op, **values):
    def change(graph):
        for node in nodes(graph, op):
            kept = [attribute for attribute in node.attribute if attribute.name not in values]
            del node.attribute[:]
            node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in values.items())])

    return change


def operator(old, new):
    return lambda graph: setattr(nodes(graph, old)[0], "op_type", new)


def constants(old, new):
    def change(graph):
        tensors = [node.attribute[0].t for node in nodes(graph, "Constant")]
        for tensor in tensors:
            if (array := numpy_helper.to_array(tensor)).size == 1 and array == np.float32(old):
                tensor.CopyFrom(numpy_helper.from_array(np.full_like(array, new)))

    return change


def activation(op, **attributes):
    """Puts one operator in the place of x * sigmoid(x)."""

    def change(graph):
        for sigmoid in nodes(graph, "Sigmoid"):
            product = next(node for node in graph.node if sigmoid.output[0] in node.input)
            product.CopyFrom(helper.make_node(op, sigmoid.input, product.output, **attributes))

    return change


def zero_points(graph):
    rng = np.random.default_rng(0)
    for node in nodes(graph, "MatMulNBits"):
        sizes = {attribute.name: attribute.i for attribute in node.attribute}
        points = rng.integers(6, 10, (2, sizes["N"], (sizes["K"] // 32 + 1) // 2), np.uint8)
        graph.initializer.append(numpy_helper.from_array(points[0] | points[1] << 4, f"{node.name}.zeros"))
        node.input.append(f"{node.name}.zeros")


def anonymous(graph):
    names = {tensor.name: f"../t{number}\n'" for number, tensor in enumerate(graph.initializer)}
    for item in (*graph.initializer, *graph.value_info):
        item.name = names.get(item.name, item.name)
    for number, node in enumerate(graph.node):
        node.name, node.input[:] = str(number), [names.get(name, name) for name in node.input]


def crossed_caches(graph):
    first, second = nodes(graph, "GroupQueryAttention")
    first.input[3], second.input[3] = second.input[3], first.input[3]


def bent_table(graph):
    tensor = next(t for t in graph.initializer if t.name == nodes(graph, "GroupQueryAttention")[0].input[7])
    table = numpy_helper.to_array(tensor).copy()
    table[150] = table[151]
    tensor.CopyFrom(numpy_helper.from_array(table, tensor.name))


def window(graph):
    """Makes optimum's causal mask, key <= query, also require key > query - 7."""
    index, causal = next(pair for pair in enumerate(graph.node) if pair[1].op_type == "LessOrEqual")
    (key, query), result, causal.output[0] = causal.input, causal.output[0], "causal"
    graph.initializer.append(numpy_helper.from_array(np.array(7), "size"))
    added = [
        ("Sub", [query, "size"], ["edge"]),
        ("Greater", [key, "edge"], ["near"]),
        ("And", ["causal", "near"], [result]),
    ]
    for offset, node in enumerate(added, 1):
        graph.node.insert(index + offset, helper.make_node(*node))


def scaled_embedding(graph):
    """As in Gemma, and then joined to an empty slice, as Phi-3 joins its rotated heads."""
    index, lookup = next(pair for pair in enumerate(graph.node) if "input_ids" in pair[1].input)
    result, lookup.output[0] = lookup.output[0], "rows"
    for name, value in (("factor", np.float32(3)), ("zero", np.array([0])), ("last", np.array([2]))):
        graph.initializer.append(numpy_helper.from_array(value, name))
    graph.node.insert(index + 1, helper.make_node("Mul", ["rows", "factor"], ["scaled"]))
    graph.node.insert(index + 2, helper.make_node("Slice", ["scaled", "zero", "zero", "last"], ["empty"]))
    graph.node.insert(index + 3, helper.make_node("Concat", ["scaled", "empty"], [result], axis=-1))


EXACT = setting("MatMulNBits", accuracy_level=0)  # otherwise onnxruntime rounds activations to 8 bits


@pytest.mark.parametrize("name", NAMES)
def test_exports(name, tmp_path):
    folder = edit(name, tmp_path, EXACT, anonymous)
    expected = reference_logits(folder, IDS)[-1]
    assert tiny.error(last_logits(EXPORTS / name, IDS), expected) < (3e-3 if name == HALF else 1e-5)
    assert torch.equal(last_logits(folder, IDS), last_logits(EXPORTS / name, IDS))


@pytest.mark.parametrize("name", [INT4, GPT2])
def test_artifacts_verify_against_onnxruntime(name, artifact):
    verdict = verify(artifact(EXPORTS / name), str(EXPORTS / name), None, 150, False, None)
    assert verdict.max_kl == (0.005 if name == INT4 else 0.001)
    assert max(result.mean_kl for result in verdict.paths.values()) <= verdict.max_kl


@pytest.mark.parametrize(("name", "family"), [(GENAI, "qwen3"), (OPTIMUM, "qwen3"), (GPT2, "gpt2")])
def test_an_export_gets_the_kernels_of_its_family(checkpoint, name, family):
    def kernels(model):
        steps = passes.target_passes(host()) + passes.bucket_passes(host(), 1, None)
        return Counter(node.op.title for node in passes.run(read_source(model, None, False).graph, steps).nodes)

    assert kernels(EXPORTS / name) == kernels(checkpoint(family))


def test_a_tied_head_is_stored_once():
    for name in (GPT2, HALF, INT4):
        graph = read_source(EXPORTS / name, None, False).graph
        assert graph.nodes[0].inputs[0] == graph.nodes[-1].inputs[1]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (GENAI, setting("SkipSimplifiedLayerNormalization", epsilon=0.5)),
        (GENAI, setting("GroupQueryAttention", scale=0.1, rotary_interleaved=1)),
        (GENAI, setting("GroupQueryAttention", local_window_size=5)),
        (GENAI, activation("Gelu")),
        (GENAI, activation("Gelu", approximate="tanh")),
        (GENAI, activation("FastGelu", domain="com.microsoft")),
        (INT4, zero_points),
        (OPTIMUM, constants(1e-6, 0.3)),
        (OPTIMUM, constants(0.5, 0.7)),
        (OPTIMUM, activation("Relu")),
        (OPTIMUM, window),
        (OPTIMUM, scaled_embedding),
        (GPT2, setting("LayerNormalization", epsilon=0.5)),
    ],
)
def test_an_edited_export_compiles_to_the_edited_model(tmp_path, name, change):
    found = last_logits(edit(name, tmp_path, EXACT, change), IDS)
    assert tiny.error(found, reference_logits(tmp_path, IDS)[-1]) < 1e-5
    assert tiny.error(found, last_logits(EXPORTS / name, IDS)) > 0.01


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (GENAI, operator("Sigmoid", "Softplus"), r"layers.0/mlp/act_fn/Sigmoid' \(Softplus\).*no operation"),
        (GENAI, operator("Sigmoid", "Tanh"), r"layers.0/mlp/act_fn/Mul' \(Mul\).*not a scale, an activation"),
        (GENAI, setting("GroupQueryAttention", softcap=30.0), "softcap=30"),
        (GENAI, setting("MatMul", novel=1), "attribute novel"),
        (GENAI, crossed_caches, "own earlier steps"),
        (GENAI, bent_table, "fixed frequencies"),
        (OPTIMUM, operator("LessOrEqual", "GreaterOrEqual"), "mask is neither causal"),
        (OPTIMUM, operator("Neg", "Relu"), "cannot compile node"),
        (GPT2, constants(0.044715, 0.05), "not a scale, an activation"),
    ],
)
def test_a_node_that_cannot_be_raised_is_named(tmp_path, name, change, message):
    with pytest.raises(BuildError, match=message):
        last_logits(edit(name, tmp_path, change), IDS)


def test_external_data_stays_in_its_folder_or_its_hub_cache(tmp_path):
    folder = shutil.copytree(EXPORTS / GENAI, tmp_path / "hub/models--me--tiny/snapshots/0/onnx")
    (folder / "genai_config.json").rename(folder.parent / "genai_config.json")
    data, blob = folder / "model.onnx.data", tmp_path / "hub/models--me--tiny/blob"
    data.rename(blob)
    data.symlink_to(blob)
    assert torch.equal(last_logits(folder / "model.onnx", IDS), last_logits(EXPORTS / GENAI, IDS))
    data.unlink()
    data.symlink_to(outside := blob.rename(tmp_path / "outside"))
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for recorded in (data.name, str(outside), "../../../../../outside"):
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = recorded if entry.key == "location" else entry.value
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(BuildError, match="outside its folder"):
            last_logits(folder.parent, IDS)


@pytest.mark.parametrize("file", ["model.onnx", "model.onnx.data"])
def test_bad_downloads(tmp_path, file):
    path = shutil.copytree(EXPORTS / GENAI, tmp_path / "模型 1") / file
    whole = path.read_bytes()
    for content in (whole[:-1], whole[: len(whole) // 2], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(content)
        with pytest.raises(BuildError, match=f"{file} is (truncated|a Git LFS pointer)"):
            last_logits(path.parent, IDS)
