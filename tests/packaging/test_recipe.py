import hashlib
import json
import shutil
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

import tscompile
from tscompile.checkpoint import source
from tscompile.cli import app
from tscompile.recipe import run
from tscompile.recipe.jobs import read_jobs
from tscompile.targets import host
from tsrun.artifact import Artifact

HOST = host().name
MODEL = '[[model]]\nsource = "tiny"\n'


@pytest.fixture
def folder(checkpoint, tmp_path):
    shutil.copytree(checkpoint("llama"), tmp_path / "tiny")
    return tmp_path


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def build(folder, recipe, *options):
    """The result's builds, by name."""
    (folder / "tscompile.toml").write_text(f"tokens = 20\n{recipe}")
    ended = invoke("build", "--recipe", folder / "tscompile.toml", *options)
    if not (folder / "dist/result.json").exists():
        raise ended.exception
    result = json.loads((folder / "dist/result.json").read_text())
    assert result["passed"] == (ended.exit_code == 0)
    assert ended.stdout == (folder / "dist/summary.md").read_text()
    return {entry["name"].replace(f"-{HOST}", ""): entry for entry in result["builds"]}


def statuses(*arguments):
    return [entry["status"] for entry in build(*arguments).values()]


def published(folder):
    return {path.name.replace(f"-{HOST}", "") for path in (folder / "dist").glob("tiny*")}


def test_a_matrix_is_built_once_and_again_only_where_something_changed(folder, monkeypatch):
    recipe = f'quant = ["none", "int8"]\n{MODEL}'
    first = build(folder, recipe)
    assert [entry["status"] for entry in first.values()] == ["built", "built"]
    assert 0 < first["tiny"]["gates"][0]["value"] < first["tiny-int8"]["gates"][0]["value"] < 0.005
    path = folder / "dist" / first["tiny-int8"]["artifact"]["path"]
    assert first["tiny-int8"]["artifact"]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert str(folder) not in json.dumps(first)

    with monkeypatch.context() as patch:
        patch.setattr(run, "verify", None)
        assert statuses(folder, recipe) == ["up to date", "up to date"]
        path.write_bytes(path.read_bytes()[:-1])
        assert statuses(folder, recipe) == ["up to date", "built"]  # to the same bytes, whose measurement stands
    assert statuses(folder, recipe + "calibrate.int8 = false") == ["up to date", "built"]
    (folder / "tiny/generation_config.json").write_text('{"eos_token_id": 7}')
    assert statuses(folder, MODEL) == ["built"]


def test_a_gate_keeps_an_artifact_and_its_packages_out_of_the_folder(folder):
    recipe = f'{MODEL}package = "exe"\n'
    assert build(folder, recipe)["tiny"]["packages"][0]["format"] == "exe"
    assert published(folder) == {"tiny.tsa", "tiny.run"}
    for gate in ("max_kl = 1e-12", "max_mb = 0.01"):
        entry = build(folder, recipe + gate)["tiny"]
        assert (entry["status"], entry["packages"], published(folder)) == ("rejected", [], set())
        assert [found["gate"] for found in entry["gates"] if not found["passed"]] == [gate.split()[0]]
        assert f"> {gate.split()[2]}**" in (folder / "dist/summary.md").read_text()
    assert statuses(folder, recipe + "max_mb = 5") == ["up to date"]
    assert published(folder) == {"tiny.tsa", "tiny.run"}


def test_a_draft_that_is_named_by_its_file_is_that_file(folder, monkeypatch):
    def record(model, output, draft, **options):
        raise tscompile.BuildError(str(draft))

    shutil.copy(folder / "tiny/model.safetensors", other := folder / "tiny/other.safetensors")
    monkeypatch.setattr(run, "build", record)
    assert build(folder, f'{MODEL}draft = "tiny/other.safetensors"')["tiny"]["error"] == str(other)


def test_a_failure_stops_no_other_build_and_stays_text(folder):
    shutil.copytree(folder / "tiny", folder / "bad")
    (folder / "bad/config.json").write_text('{"model_type": "`|<b>x"}')
    assert statuses(folder, f'[[model]]\nsource = "bad"\n{MODEL}') == ["failed", "built"]
    error = (folder / "dist/summary.md").read_text().splitlines()[-1]
    assert ("<b>x" in error, error.count("`"), "|" in error) == (True, 4, False)


def test_a_gpu_artifact_is_checked_by_its_weights_where_it_cannot_run(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (entry,) = build(folder, f'{MODEL}targets = "h100"\nmax_context = 16').values()
    assert [(gate["method"], gate["passed"]) for gate in entry["gates"]] == [("weights", True)]
    path = folder / "dist" / entry["artifact"]["path"]
    assert json.loads(invoke("verify", path, "--against", folder / "tiny", "--weights", "--json").stdout)["passed"]


def test_a_hub_model_stays_at_its_pin(folder, monkeypatch):
    def download(repository, revision, patterns):
        asked.append(revision)
        return str(folder / (revision or head))

    def commit():
        with Artifact(next((folder / "dist").glob("*.tsa"))) as artifact:
            return artifact.manifest["sources"]["model"]["revision"]

    old, new, asked = "a" * 40, "b" * 40, []
    for name in (old, new):
        shutil.copytree(folder / "tiny", folder / name)
    monkeypatch.setattr(source, "_from_hugging_face", download)
    recipe, head = '[[model]]\nsource = "me/tiny"\n', old
    with pytest.raises(tscompile.BuildError, match="no pin for me/tiny@main"):
        build(folder, recipe, "--locked")
    assert statuses(folder, recipe) == ["built"]
    assert json.loads((folder / "tscompile.lock").read_text()) == {"me/tiny@main": old}
    head, asked = new, []
    assert (statuses(folder, recipe, "--locked"), commit(), asked) == (["up to date"], old, [])
    assert (statuses(folder, recipe, "--update"), commit()) == (["built"], new)


@pytest.mark.slow
def test_an_adapter_is_merged_and_verified(folder):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(folder / "tiny", "qwen3"))
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained(folder / "adapter")
    assert statuses(folder, f'{MODEL}lora = "adapter"') == ["built"]
    assert statuses(folder, f'{MODEL}lora = "adapter"\nverify = "weights"') == ["up to date"]


@pytest.mark.slow
def test_a_draft_counts_among_the_inputs(folder):
    tiny.save(folder / "small", "llama", num_hidden_layers=1)
    recipe = f'{MODEL}draft = "small"\nmax_context = 30'
    assert [statuses(folder, recipe) for _ in range(2)] == [["built"], ["up to date"]]
    tiny.save(folder / "small", "llama", num_hidden_layers=1, rms_norm_eps=0.1)
    assert statuses(folder, recipe) == statuses(folder, f'{MODEL}draft = "none"') == ["built"]


def test_a_recipe_from_windows_expands_in_order(folder):
    recipe = (
        f'targets = ["h100", ["x86-64-avx2", "h100"]]\nbits.int4 = 5\n{MODEL}name = "助手"\nquant = ["none", "int4"]'
    )
    (path := folder / "r.toml").write_text(recipe, "utf-8-sig", newline="\r\n")
    assert [(job.name, job.build.get("bits")) for job in read_jobs(path)] == [
        ("助手-h100", None),
        ("助手-x86-64-avx2+h100", None),
        ("助手-h100-int4", 5),
        ("助手-x86-64-avx2+h100-int4", 5),
    ]


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("", "lists no models"),
        ('[model]\nsource = "tiny"', r"\[\[model\]\]"),
        ("[[model]]\nsource = tiny", "line 2"),
        ("[[model]]\nname = 'a'", "no source"),
        (MODEL + "target = 'h100'", "Did you mean targets"),
        (MODEL + "targets = ['z80']", "no target named"),
        (MODEL + "targets = []", "is empty"),
        (MODEL + "quant = ['int3']", "none, int8"),
        (MODEL + "max_kl = '0.1'", "Give a number"),
        (MODEL + "max_kl = nan", "above 0"),
        (MODEL + "max_context = true", "whole number"),
        (MODEL + "max_mb.int44 = 1", "Did you mean int4"),
        (MODEL + "bits = 5", "int4"),
        (MODEL + "text = 'absent.txt'", "not a file"),
        (MODEL + "name = '..'", "cannot start a file"),
        (MODEL + "package = 'deb'", "exe, oci"),
        (MODEL + MODEL, "twice"),
    ],
)
def test_a_faulty_recipe_is_refused_before_any_build(folder, recipe, cause):
    (folder / "r.toml").write_text(recipe)
    with pytest.raises(tscompile.BuildError, match=cause):
        read_jobs(folder / "r.toml")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--recipe=r", "--quant=int4"], "--quant cannot go"), (["m", "--locked"], "--locked needs"), ([], "nothing to")],
)
def test_options_are_never_ignored(arguments, cause):
    assert cause in str(invoke("build", *arguments).exception)


def test_the_example_recipe_is_valid():
    assert len(read_jobs(Path(__file__).parents[2] / "examples/tscompile.toml")) == 4
