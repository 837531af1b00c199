import json
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from programs import run
from typer.testing import CliRunner

import tscompile
import tsrun
from tscompile.cli import app
from tscompile.report import tensors
from tscompile.report.page import write_page
from tsrun.artifact import Artifact
from tsrun.profiling import profile

RELEASED = Path(__file__).parents[1] / "fixtures/format-1/avx2.tsa"
HOSTILE = '"><img src=x onerror=alert(1)></title><script>{{ 7*7 }}模型'


class Page(HTMLParser):
    def __init__(self, artifact, folder, *profiles):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        write_page(artifact, folder / "page.html", list(profiles))
        self.feed((folder / "page.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data + " "


def read(path):
    with Artifact(path) as artifact:
        target = artifact.manifest["targets"][0]
        return artifact.plan(target), json.loads(artifact.read(target["report"]))


def test_the_page_stands_alone_and_model_text_stays_text(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "tiny")
    (folder / "README.md").write_text(f"---\nlicense: {json.dumps(HOSTILE)}\n---\n")
    page = Page(tscompile.build(folder, tmp_path / "m.tsa", name=HOSTILE), tmp_path)
    assert page.text.count(HOSTILE) == 3  # the title, the heading and the licence
    assert not {"script", "img", "link"} & {*page.tags}
    assert not {"src", "href", "onerror"} & {name for name, _ in page.attributes}
    assert re.search(r"Layer 0, before and after fusion\s+18 operations.*5 kernels", page.text, re.DOTALL)
    assert page.tags.count("rect") == sum(len(bucket["buffers"]) for bucket in read(tmp_path / "m.tsa")[1]["buckets"])


def test_the_facts_are_those_of_the_shapes(checkpoint, artifact):
    plan, report = read(artifact(checkpoint("llama")))
    down = tensors.grid(plan)["rows"]["mlp.down_proj"]
    assert (list(down), down[0]["values"]) == ([0, 1], 48 * 75)
    assert 16 <= down[0]["bits"] == 8 * down[0]["bytes"] / (48 * 75)
    kernel = next(kernel for kernel in report["buckets"][1]["kernels"] if "64x48x75" in kernel["problem"])
    assert (kernel["bytes"], kernel["operations"]) == (down[0]["bytes"], 2 * 64 * 48 * 75)


@pytest.mark.parametrize("target", ["host", "h100"])
def test_a_profile_times_every_kernel_and_leaves_the_model_whole(target, checkpoint, artifact, load, tmp_path):
    model, path = load(checkpoint("llama"), target), artifact(checkpoint("llama"), target)
    before, found = model.logits([1, 2, 3]), profile(model)
    assert (model.logits([1, 2, 3]) == before).all()
    for bucket, facts in zip(found["buckets"], read(path)[1]["buckets"], strict=True):
        nodes = [kernel["node"] for kernel in bucket["kernels"] if kernel["node"] is not None]
        assert nodes == sorted(node for kernel in facts["kernels"] for node in kernel["nodes"])
        assert bucket["tokens"] == facts["tokens"]
        for kernel in bucket["kernels"]:
            kernel["us"] = 777
    (tmp_path / "profile.json").write_text(json.dumps(found), "utf-16")  # as PowerShell redirects it
    page = Page(path, tmp_path, tmp_path / "profile.json")
    assert page.text.count("777.0 µs") >= sum(len(facts["kernels"]) for facts in read(path)[1]["buckets"])
    with pytest.raises(tscompile.BuildError, match="another artifact"):
        Page(RELEASED, tmp_path, tmp_path / "profile.json")


def test_the_profiled_step_is_the_last_that_the_device_ran(monkeypatch):
    with tsrun.load(RELEASED) as model:
        device, steps, timed = model.engine.device, [], []
        logits = device.logits
        monkeypatch.setattr(device, "logits", lambda step: steps.append(step) or logits(step))
        monkeypatch.setattr(device, "stopwatch", lambda groups: timed.append(steps[-1]) or (lambda: [0] * len(groups)))
        found = [(bucket["start"], bucket["tokens"]) for bucket in profile(model)["buckets"]]
    assert found == [(step.positions[0], len(step.tokens)) for step in timed[::2]] == [(158, 1), (95, 64), (0, 159)]


def test_the_commands_on_an_artifact_of_the_first_release(tmp_path):
    def inspect(*options):
        return CliRunner().invoke(app, ["inspect", str(RELEASED), *map(str, options)])

    (measured := tmp_path / "p.json").write_text(run(sys.executable, "-m", "tsrun", "bench", RELEASED, "--profile"))
    assert inspect("--html", tmp_path / "p.html", "--profile", measured).exit_code == 0
    assert "measured, a whole step" in (tmp_path / "p.html").read_text()
    assert "cannot write" in str(inspect("--html", measured).exception)
    assert "needs --html" in str(inspect("--profile", measured).exception)
    assert "not a profile" in str(inspect("--html", tmp_path / "q.html", "--profile", tmp_path / "p.html").exception)
