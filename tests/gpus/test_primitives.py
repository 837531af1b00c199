"""Each chip's forms of the primitives, in Triton's interpreter."""

import json

import deepseek_v4
import pytest
import tiny
import torch

from tscompile.codegen.gpu.compiler import load_function
from tscompile.codegen.gpu.porting import port
from tscompile.codegen.gpu.rendering import Program, source_of
from tscompile.ir.quantized import Quantized
from tscompile.ir.types import Quantization
from tscompile.ir.weights import split_parts
from tscompile.passes.fit import adapt, lighter
from tscompile.passes.problems import Matmul
from tscompile.quant.assumed import MXFP4
from tscompile.targets import TARGETS
from tscompile.targets.gpus import GPUS
from tscompile.verify import reference_logits

ROWS = """
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 128)[None, :]
    x, square = tl.load(inputs + row * 128 + column), out + row * 16 + tl.arange(0, 16)[None, :]
"""


@pytest.fixture
def run(tmp_path):
    def launch(target, body, **arguments):
        source = source_of("kernel", "probe", arguments, quantized=True) + body
        program = port(Program("probe", source, {}, 4, 1, "", []), TARGETS[target])
        load_function(program.source, "probe", tmp_path)[(1,)](*arguments.values())
        return arguments["out"]

    torch.manual_seed(0)
    return launch


@pytest.mark.parametrize("target", ["h100", "a100", "mi300"])
def test_fp8_products_of_every_stored_code(run, target):
    codes = torch.arange(2048).remainder(256).to(torch.uint8).view(16, 128)
    weight = Quantized(Quantization("fp8"), codes.masked_fill(codes & 127 == 127, 1), torch.ones(16))
    x = torch.randn(16, 128).index_fill(1, torch.tensor([0]), -1e-9)  # which rounds to -0
    body = """
    weights = tl.load(codes + row * 128 + column).to(tl.float8e4nv, bitcast=True)
    tl.store(square, dot(narrow(x, tl.float8e4nv), weights.T, None) * FP8_PRODUCT)
    """
    found = run(target, ROWS + body, inputs=x, codes=split_parts(weight)[""], out=torch.zeros(16, 16))
    torch.testing.assert_close(found, x.to(torch.float8_e4m3fn).float() @ weight.dequantize().T, atol=1e-2, rtol=1e-5)


@pytest.mark.parametrize("target", ["h100", "mi300"])
def test_byte_products(run, target):
    unsigned, signed = torch.randint(256, (256, 4)), torch.randint(-128, 128, (256, 4))
    unsigned[:2], signed[0], signed[1] = 255, -128, 127
    body = """
    index = tl.arange(0, 256)
    tl.store(out + index, dot_bytes(tl.load(a + index), tl.load(b + index), index))
    """
    words = {"a": unsigned.to(torch.uint8).view(torch.int32), "b": signed.to(torch.int8).view(torch.int32)}
    found = run(target, body, **words, out=torch.zeros(256, dtype=torch.int32))
    assert found.tolist() == ((unsigned * signed).sum(1) + torch.arange(256)).tolist()


def test_a_deep_product_with_no_matrix_unit(run):
    x, body = torch.randn(16, 128), "    tl.store(square, dot(x, x.T, tl.full((16, 16), 1.0, tl.float32)))"
    torch.testing.assert_close(run("hygon-z100", ROWS + body, inputs=x, out=torch.zeros(16, 16)), x @ x.T + 1)


def test_block_scaled_products_keep_bf16_activations(run):
    scales = torch.randint(-9, 9, (16, 3)).float().exp2().bfloat16()
    weight = Quantized(MXFP4, torch.randint(16, (16, 96), dtype=torch.uint8), torch.ones(16), scales)
    x = (torch.randn(16, 128) * torch.logspace(-20, 20, 16)[:, None]).bfloat16().float()
    x[0] = 0
    body = "    tl.store(square, dot_mxfp4(codes, scales, row, 0, x, tl.zeros((16, 16), tl.float32), 96))"
    found = run("b200", ROWS + body, inputs=x, codes=split_parts(weight)[""], scales=scales, out=torch.zeros(16, 16))
    expected = weight.dequantize().double() @ x[:, :96].double().T
    assert ((found - expected).norm(dim=0) <= 1e-5 * expected.norm(dim=0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("target", [gpu.name for gpu in GPUS])
def test_a_model_with_each_targets_schedules(checkpoint, load, target):
    folder, ids = checkpoint("llama", num_hidden_layers=1), tiny.tokens(4)
    model = load(folder, f"emulated {target}", max_context=16)
    assert tiny.error(model.logits(ids, [3], stepwise=True), reference_logits(folder, ids)[3:]) < 0.02


def one_indexed_layer(tmp_path):
    layer = {"num_hidden_layers": 1, "layer_types": deepseek_v4.KINDS[1:2], "sliding_window": 3}
    return deepseek_v4.save(tmp_path / "v4", settings=deepseek_v4.TINY | layer | {"index_topk": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "algorithms"), [("v4", {"select", "hyper_connection"}), ("qwen3_5", {"delta_rule"})]
)
def test_operands_in_pieces_keep_the_result(checkpoint, load, tmp_path, family, algorithms):
    """The last piece of the indexer's 28 heads, and of a state's 72 columns, is part full."""
    folder = one_indexed_layer(tmp_path) if family == "v4" else checkpoint(family, num_hidden_layers=2)
    model, ids = load(folder, "emulated hygon-z100", max_context=64), tiny.tokens(20)
    schedules = [choice["schedule"] for choice in model.engine.device.plan["buckets"][-1]["choices"]]
    assert {schedule.split()[0] for schedule in schedules if "piece" in schedule} == algorithms
    assert tiny.error(model.logits(ids), reference_logits(folder, ids)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "qwen3_5", "deepseek_v4"])
def test_the_lightest_schedules_keep_the_result(checkpoint, load, tmp_path, monkeypatch, family):
    def lightest(schedule, problem, target):
        if isinstance(problem, Matmul):  # small tiles of these are slow to interpret, and tested with small models
            return schedule
        schedule = adapt(schedule, problem, target)
        while following := lighter(schedule, problem, target, shared=False):
            schedule = following
        return schedule

    monkeypatch.setattr("tscompile.passes.schedule.adapt", lightest)
    folder = one_indexed_layer(tmp_path) if family == "deepseek_v4" else checkpoint(family)
    model, ids = load(folder, "emulated hygon-z100", max_context=256), tiny.tokens(14 if family == "deepseek_v4" else 6)
    expected = reference_logits(folder, ids)
    assert tiny.error(model.logits(ids[:4], [3], stepwise=True), expected[3:4]) < 0.03
    model.engine.device.smallest_bucket = 256
    assert tiny.usual_error(model.logits(ids), expected) < 0.03


def test_a_step_with_no_more_programs_than_splits_computes_every_token(checkpoint, load, tmp_path):
    """As on a GPU with few multiprocessors."""
    folder, ids = checkpoint("deepseek_v3", num_hidden_layers=1), tiny.tokens(3)
    problem, schedule = (
        "latent attention 8 rows, 6 heads of 96+12 f32",
        "latent_attention m=2 n=16 warps=4 stages=1 splits=32",
    )
    (tmp_path / "s.json").write_text(json.dumps({problem: schedule}))
    model = load(folder, "emulated a10", max_context=16, schedules=tmp_path / "s.json")
    assert schedule in str(model.engine.device.plan["buckets"][1]["choices"])
    assert tiny.error(model.logits(ids), reference_logits(folder, ids)) < 1e-4
