"""`--dry-run` plans what the build would."""

import json

import pytest
from checkpoints import edited
from stand_ins import without_machine_code
from typer.testing import CliRunner

from tscompile import BuildError, build, summary
from tscompile.cli import app
from tscompile.forecast import forecast


def test_its_sizes_are_those_of_the_artifact(checkpoint, tmp_path):
    folder = checkpoint("llama")
    options = {"targets": ["h100"], "max_context": 2, "draft": folder, "sparse_attention": 512}
    with without_machine_code():
        (built,) = summary.summarise(build(folder, tmp_path / "m.tsa", **options))["targets"]
    (plan,) = forecast(folder, **options)
    assert (plan.weights, plan.kv_per_token) == (built["weight_bytes"], built["kv_bytes_per_token"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--max-context -5", "at least 2"),
        ("--sparse-attention 3", "from 512"),
        ("--draft ./absent", "does not exist"),
        ("--target onnx --kv-dtype int8", "Leave out --kv-dtype"),
        ("--quant int4 --calibration absent.txt", "cannot read the calibration text"),
    ],
)
def test_it_refuses_what_the_build_would(checkpoint, options, cause):
    error = CliRunner().invoke(app, ["build", str(checkpoint("llama")), "--dry-run", *options.split()]).exception
    assert isinstance(error, BuildError)
    assert cause in str(error)


def test_it_reads_a_quantizers_own_file(checkpoint, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16}
    within = edited(checkpoint, tmp_path / "within", "llama", quantization_config=settings)
    beside = edited(checkpoint, tmp_path / "beside", "llama")
    (plain,) = forecast(beside)
    (beside / "quantize_config.json").write_text(json.dumps(settings))
    assert forecast(beside)[0].weights == forecast(within)[0].weights < plain.weights


@pytest.mark.parametrize(("ignored", "cause"), [(3, "list of modules"), (["re:("], "is invalid")])
def test_a_bad_list_of_modules_is_named(checkpoint, tmp_path, ignored, cause):
    with pytest.raises(BuildError, match=cause):
        forecast(edited(checkpoint, tmp_path, "llama", quantization_config={"quant_method": "fp8", "ignore": ignored}))


def test_the_layer_for_multi_token_prediction_counts_as_the_build_would_count_it(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path, "qwen3_5", mtp_num_hidden_layers=1)
    (default,), (plain,) = forecast(folder), forecast(folder, draft="none")
    assert default.weights > plain.weights and default.kv_per_token > plain.kv_per_token
