import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import triton
from checkpoints import edit_tensors, edited
from typer.testing import CliRunner

import tscompile
import tsrun
from tscompile.cli import app
from tscompile.targets import TARGETS, every, host
from tscompile.writer import ArtifactWriter
from tsrun.artifact import Artifact
from tsrun.schema import REFERENCE


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "tscompile", *arguments], capture_output=True, text=True)


def test_an_artifact_is_a_zip_whose_targets_share_weights(checkpoint, tmp_path):
    path = tscompile.build(checkpoint("llama"), tmp_path / "m.tsa", targets=["host", "h100", "h200"], max_context=16)
    assert zipfile.ZipFile(path).testzip() is None
    with Artifact(path) as artifact:
        assert all(artifact.read(member) for member in artifact.manifest["sha256"])
        h200, h100, _ = (artifact.plan(target)["weights"] for target in artifact.manifest["targets"])
        assert h200 == h100
    with tsrun.load(path, device="cpu") as model:
        assert model.target == host().name


def test_the_kernel_cache_changes_nothing_and_survives_damage(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TSCOMPILE_CACHE", str(tmp_path / "cache"))

    def build(**options):
        return tscompile.build(checkpoint("gpt2"), tmp_path / "m.tsa", max_context=2, **options).read_bytes()

    cold, entries = build(), sorted((tmp_path / "cache").glob("*/*"))
    stamps = [entry.stat().st_mtime_ns for entry in entries]
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    assert build() == cold
    assert [entry.stat().st_mtime_ns for entry in entries[1:]] == stamps[1:]
    assert build(fusion_depth=1) != cold


def test_a_failed_build_leaves_the_earlier_artifact(checkpoint, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    (output := tmp_path / "m.tsa").write_bytes(b"earlier")
    monkeypatch.setattr(ArtifactWriter, "finish", fail)
    with pytest.raises(tscompile.BuildError, match="No space left"):
        tscompile.build(checkpoint("llama"), output)
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_bytes() == b"earlier"


def test_logits_that_are_not_finite_are_reported_and_not_stored(checkpoint, tmp_path, caplog):
    folder = edited(checkpoint, tmp_path, "llama")
    edit_tensors(folder, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * np.nan})
    with Artifact(tscompile.build(folder, tmp_path / "m.tsa")) as artifact:
        assert REFERENCE not in artifact.manifest["sha256"]
    assert "NaN or infinite logits" in caplog.text
    checked = CliRunner().invoke(app, ["verify", f"{tmp_path}/m.tsa", "--against", str(folder), "--tokens=3", "--json"])
    assert json.loads(checked.stdout)["decode"]["mean_kl"] is None


def test_only_an_artifact_is_overwritten(checkpoint):
    with pytest.raises(tscompile.BuildError, match="cannot write"):
        tscompile.build(checkpoint("llama"), checkpoint("llama") / "model.safetensors")


def test_random_weights_need_only_a_config(checkpoint, tmp_path):
    (tmp_path / "config.json").write_bytes((checkpoint("llama") / "config.json").read_bytes())
    with tsrun.load(tscompile.build(tmp_path, tmp_path / "m.tsa", random_weights=True)) as model:
        assert model.info["random_weights"]
        assert 0.3 < np.std(model.logits(tiny.tokens(9))) < 3


def test_real_shapes_compile_to_hopper_instructions_that_fit(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 14336, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16", "max_position_embeddings": 8192}))
    path = tscompile.build(tmp_path, tmp_path / "m.tsa", targets=["h100"], random_weights=True)
    with Artifact(path) as artifact:
        kernels = artifact.plan(artifact.manifest["targets"][0])["kernels"].values()
        assert max(kernel["shared"] for kernel in kernels) <= TARGETS["h100"].shared_bytes
        for kernel in kernels:
            (tmp_path / "k.cubin").write_bytes(artifact.read(kernel["code"]))
            tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
            code = subprocess.check_output([tool, "-sass", tmp_path / "k.cubin"], text=True)
            assert "sm_90a" in code
            if re.match(r"(gemm|flash_attention) m=(64|128|256)", kernel["schedule"]):
                assert "HGMMA" in code
                assert "UTMALDG" in code
            if kernel["schedule"].startswith("gemv"):
                assert code.index("LDG.E.EF.128") < code.index("ACQBULK"), "weights must be requested before the wait"


def test_a_schedule_that_does_not_fit_is_refused(checkpoint, tmp_path):
    problem = "linear_add 16x48x192 bf16"
    (tmp_path / "s.json").write_text(json.dumps({problem: "gemm m=128 n=256 k=128 warps=8 stages=4"}))
    with pytest.raises(tscompile.BuildError, match="more shared memory"):
        options = {"targets": ["h100"], "max_context": 16, "schedules": tmp_path / "s.json"}
        tscompile.build(checkpoint("llama"), tmp_path / "m.tsa", **options)


def test_schedules_that_cannot_serve_are_reported(checkpoint, tmp_path, caplog):
    def build(target):
        options = {"targets": [target], "max_context": 16, "schedules": tmp_path / "s.json", "reference": False}
        tscompile.build(checkpoint("llama"), tmp_path / "m.tsa", **options)

    with pytest.raises(tscompile.BuildError, match=r"cannot read .*s\.json"):
        build("h100")
    (tmp_path / "s.json").write_text(json.dumps({"linear_add 16x48x192 bf16": "gemm"}))
    with pytest.raises(tscompile.BuildError, match=r"do not compile with .*s\.json"):
        build("h100")
    build("host")
    assert "has no schedule for these kernels" in caplog.text


def test_the_commands(checkpoint, tmp_path):
    built = command("build", checkpoint("qwen3"), "-o", tmp_path / "m.tsa", "--dump-ir", tmp_path / "ir")
    assert built.stdout == f"{tmp_path / 'm.tsa'}\n"
    assert "repeat_heads" in (tmp_path / "ir" / host().name / "00-model.txt").read_text()
    assert "left norm unfused" in next((tmp_path / "ir" / host().name / "bucket-64").glob("*-fuse.txt")).read_text()
    assert json.loads(command("inspect", tmp_path / "m.tsa", "--json").stdout)["model"]["family"] == "qwen3"
    assert "flash_attention" in command("inspect", tmp_path / "m.tsa").stdout
    assert [target["name"] for target in json.loads(command("targets", "--json").stdout)] == list(every())
    assert json.loads(command("verify", tmp_path / "m.tsa", "--against", checkpoint("qwen3"), "--json").stdout)[
        "passed"
    ]
    wrong = command("verify", tmp_path / "m.tsa", "--against", checkpoint("llama"))
    assert (wrong.returncode, "past the limit" in wrong.stderr) == (1, True)
    unknown = command("build", checkpoint("qwen3"), "--target", "z80")
    assert (unknown.returncode, unknown.stdout) == (1, "")
    assert unknown.stderr.startswith("error: there is no target named 'z80'")
