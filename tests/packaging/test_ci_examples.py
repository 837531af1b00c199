"""Runs the scripts of the GitHub Action and of the examples, as their runners would."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from programs import needs_tools, registry, run

from tscompile.targets import host

ROOT = Path(__file__).parents[2]
ACTION, WORKFLOW, GITLAB = (
    yaml.safe_load((ROOT / name).read_bytes())
    for name in ("action.yml", "examples/github-workflow.yml", "examples/gitlab-ci.yml")
)
STEPS = {step.get("name"): step for step in ACTION["runs"]["steps"] + WORKFLOW["jobs"]["build"]["steps"]}
BASH = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c"]
RECIPE = '[[model]]\nsource = "tiny"\nmax_context = 2\nverify = "none"\n'


@pytest.fixture
def repository(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint("llama"), tmp_path / "tiny")
    (tmp_path / "temp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path / "temp"))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    return tmp_path


def action_step(name, **inputs):
    values = {f"inputs.{key}": inputs.get(key, about["default"]) for key, about in ACTION["inputs"].items()}
    values["steps.python.outputs.python-path"] = sys.executable
    variables = {key: values[re.fullmatch(r"\$\{\{ (\S+) }}", value)[1]] for key, value in STEPS[name]["env"].items()}
    return subprocess.run([*BASH, STEPS[name]["run"]], env=os.environ | variables).returncode


@needs_tools
def test_actionlint_passes_the_workflow_and_the_actions_steps(tmp_path):
    for folder in (".git", ".github/workflows", "tscompile"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / "tscompile")
    shutil.copy(ROOT / "examples/github-workflow.yml", tmp_path / ".github/workflows")
    # actionlint reads only an action's metadata, so its steps are also checked as those of a workflow.
    trigger = {"workflow_call": {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}}
    job = {"runs-on": "ubuntu-24.04", "steps": ACTION["runs"]["steps"]}
    (tmp_path / ".github/workflows/steps.yml").write_text(yaml.safe_dump({"on": trigger, "jobs": {"steps": job}}))
    assert run("actionlint", cwd=tmp_path) == ""
    assert not any("${{" in step.get("run", "") for step in STEPS.values())


def test_the_action_takes_its_inputs_as_text_and_reports_a_failed_gate(repository):
    (repository / "temp/tscompile").symlink_to(sys.prefix)
    recipe, output = '-r "$(touch a)" `touch b`; *.toml', "--out $HOME 模型"
    (repository / recipe).write_text(RECIPE + "max_mb = 0.001")
    assert action_step("Build", recipe=recipe, output=output) == 1
    assert "**rejected**" in (repository / "summary").read_text()
    assert action_step("Build", locked="$(touch c)") == 1
    assert {path.name for path in repository.iterdir()} == {"tiny", "temp", "summary", recipe, output}


@needs_tools
def test_the_examples_build_and_publish(repository):
    (repository / "tscompile.toml").write_text(RECIPE + 'package = "oci"')
    run(*BASH, "\n".join(GITLAB["build"]["script"]))
    with registry(repository) as address:
        (settings := repository / ".config/containers").mkdir(parents=True)
        (settings / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
        variables = {"HOME": str(repository), "REGISTRY_AUTH_FILE": "auth.json"}
        variables |= {"CI_REGISTRY": address, "CI_REGISTRY_IMAGE": f"{address}/team/lab", "CI_REGISTRY_USER": "ci"}
        variables |= {"REGISTRY": address, "GITHUB_REPOSITORY": "Team/Hub", "GITHUB_ACTOR": "ci"}
        environment = os.environ | variables | {"CI_REGISTRY_PASSWORD": "made-up", "PASSWORD": "made-up"}
        for name, script in (("lab", "\n".join(GITLAB["publish"]["script"])), ("hub", STEPS["Publish"]["run"])):
            run(*BASH, script, env=environment)
            tags = run("skopeo", "list-tags", f"docker://{address}/team/{name}", env=environment)
            assert json.loads(tags)["Tags"] == [f"tiny-{host().name}"]


@pytest.mark.slow
def test_the_install_steps_give_the_command(repository, monkeypatch):
    """The requirements come from this environment."""
    shutil.copytree(ROOT, repository / "tscompile", symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    monkeypatch.setenv("GITHUB_ACTION_PATH", str(repository / "tscompile"))
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert action_step("Install") == 0
    installed = repository / "temp/tscompile"
    monkeypatch.setenv("PATH", str(installed / "bin"), prepend=os.pathsep)
    run(*BASH, "\n".join(GITLAB["build"]["before_script"]))
    (next(installed.glob("lib/*/site-packages")) / "requirements.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(next(installed.glob("lib/*/site-packages/pip")))  # one of the requirements is a newer pip
    (repository / "tscompile.toml").write_text(RECIPE + 'package = "exe"')
    assert action_step("Build") == 0
    assert (repository / f"dist/tiny-{host().name}.run").exists()
