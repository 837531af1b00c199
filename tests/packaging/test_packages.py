"""Packages run under bubblewrap, in a root file system that holds only what the docs ask for."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from programs import listening, needs_tools, registry, run

import tscompile
from tscompile.packaging import conda, runtime
from tscompile.packaging.pins import PINS
from tsrun.artifact import Artifact
from tsrun.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests/fixtures/format-1/avx2.tsa"
EXPECTED = json.loads(TINY.with_name("expected.json").read_bytes())
ASK = ["generate", EXPECTED["messages"][0]["content"], "--max-tokens=8", "--temperature=0"]
REPLY = EXPECTED["avx2"]["text"] + "\n"
SHELL_TOOLS = ("sh", "dd", "mkdir", "mktemp", "mv", "rm", "tar", "uname", "wc")


def sandbox(root, *options):
    return ["bwrap", "--ro-bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--clearenv", *options]


def unpack(image, folder):
    """The image's root file system and its settings."""
    run("skopeo", "copy", "--src-tls-verify=false", "--dest-oci-accept-uncompressed-layers", image, f"oci:{folder}/o:a")
    run("umoci", "unpack", "--rootless", "--image", f"{folder}/o:a", folder / "bundle")
    return folder / "bundle/rootfs", json.loads(run("skopeo", "inspect", "--config", f"oci:{folder}/o:a"))


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    @cache
    def make(format, artifact=TINY):
        path = tmp_path_factory.mktemp("package") / f"我的 model.{format}"
        run(sys.executable, "-m", "tscompile", "package", artifact, "--format", format, "-o", path)
        return path

    return make


def bare_root(root, machine="x86_64"):
    """glibc 2.28, and a static BusyBox under the names that the script uses."""
    conda.install(machine, "glibc", root, "lib64/*.so.?", within=f"{machine}-conda-linux-gnu/sysroot")
    (root / "lib").symlink_to("lib64")
    for folder in ("bin", "dev", "home", "opt", "proc", "sys"):
        (root / folder).mkdir()
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in SHELL_TOOLS:
        (root / "bin" / name).symlink_to("busybox")
    return root


@needs_tools
def test_an_executable_runs_in_a_bare_root_with_glibc_2_28(package, tmp_path):
    (home := tmp_path / "home").mkdir()
    exe, root = package("exe"), bare_root(tmp_path / "root")
    command = sandbox(root, "--unshare-net", "--ro-bind", exe.parent, "/opt", "--setenv", "HOME", "/home")
    refused = subprocess.run([*command, f"/opt/{exe.name}", *ASK], capture_output=True, text=True)
    assert (refused.returncode, "Set TSRUN_CACHE" in refused.stderr) == (1, True)
    command += ["--bind", home, "/home", "--setenv", "PYTHONHOME", "/opt", f"/opt/{exe.name}"]
    with ThreadPoolExecutor() as pool:  # first starts that race
        assert list(pool.map(lambda _: run(*command, *ASK), range(3))) == [REPLY] * 3
    assert run(*command, "chat", *ASK[2:], input=ASK[1].encode()) == REPLY
    (unpacked,) = (home / ".cache/tsrun").iterdir()
    assert not [path for path in unpacked.rglob("*") if re.fullmatch("torch|tvm|triton|tscompile", path.name)]
    assert exe.stat().st_size - TINY.stat().st_size < 150e6
    for private in (sys.prefix, str(ROOT)):
        assert private.encode() not in exe.read_bytes()


@needs_tools
def test_an_image_serves_after_a_trip_through_a_registry(package, tmp_path):
    with registry(tmp_path) as address:
        image = f"docker://{address}/team/tiny:v1"
        run("skopeo", "copy", "--dest-tls-verify=false", "--preserve-digests", f"oci-archive:{package('oci')}", image)
        root, about = unpack(image, tmp_path)
    assert (about["architecture"], about["config"]["Cmd"][0]) == ("amd64", "serve")
    assert (root / "model.tsa").read_bytes() == TINY.read_bytes()
    command = [*sandbox(root, "--die-with-parent"), *about["config"]["Entrypoint"]]
    with listening(lambda port: [*command, "serve", "--host=127.0.0.1", f"--port={port}"]) as address:

        def chat(**options):
            body = {"model": "tiny", "messages": EXPECTED["messages"], "temperature": 0, "max_tokens": 8} | options
            url, headers = f"http://{address}/v1/chat/completions", {"Content-Type": "application/json"}
            with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
                return json.load(response)["choices"][0]["message"]["content"]

        assert chat() + "\n" == REPLY
        schema = {"name": "answer", "schema": {"type": "boolean"}}
        assert json.loads(chat(response_format={"type": "json_schema", "json_schema": schema})) in (True, False)


@needs_tools
def test_images_repeat_and_share_all_but_their_weights(package, tmp_path):
    again = tscompile.package(shutil.copy(TINY, tmp_path), tmp_path / "again.tar", format="oci")
    assert again.read_bytes() == package("oci").read_bytes()
    other = tscompile.package(TINY.with_name("h100.tsa"), tmp_path / "other.tar", format="oci")
    layers = [
        json.loads(run("skopeo", "inspect", "--config", name))["rootfs"]["diff_ids"]
        for name in (f"oci-archive:{again}", f"docker-archive:{other}")
    ]
    assert [ours == theirs for ours, theirs in zip(*layers, strict=True)] == [True, True, False]
    with tarfile.open(again) as archive:
        assert sum(archive.getmember("blobs/" + layer.replace(":", "/")).size for layer in layers[0][:2]) < 150e6


@needs_tools
@pytest.mark.slow
def test_packages_for_aarch64_run_under_qemu(package, checkpoint, artifact, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "tiny")
    with Artifact(TINY) as released:
        (folder / "tokenizer.json").write_text(Tokenizer(released).vocabulary.whole().to_str())
    ask = [*ASK, "--raw", "--threads=2"]
    reply = run(sys.executable, "-m", "tsrun", ask[0], artifact(folder), *ask[1:])
    exe, image = (package(format, artifact(folder, "kunpeng920")) for format in ("exe", "oci"))
    qemu = ["--ro-bind", shutil.which("qemu-aarch64"), "/sys/qemu", "/sys/qemu", "-cpu", "neoverse-n1"]

    root, about = unpack(f"oci-archive:{image}", tmp_path)
    assert about["architecture"] == "arm64"
    assert run(*sandbox(root, "--tmpfs", "/sys", *qemu), *about["config"]["Entrypoint"], *ask) == reply

    # With no binfmt_misc, the script's last line needs qemu in front of it.
    root, script = bare_root(tmp_path / "root", "aarch64"), exe.read_bytes()[:4096].decode()
    command = sandbox(root, "--tmpfs", "/sys", *qemu[:3], "--tmpfs", "/home", "--ro-bind", exe.parent, "/opt")
    command += ["--setenv", "HOME", "/home"]
    refused = subprocess.run([*command, f"/opt/{exe.name}", *ask], capture_output=True, text=True)
    assert "needs an aarch64 processor" in refused.stderr
    script = script.replace("$(uname -m)", "aarch64").replace("\nexec ", f"\nexec {' '.join(qemu[3:])} ")
    assert run(*command, "/bin/sh", "-c", script, f"/opt/{exe.name}", *ask) == reply


@pytest.mark.slow
def test_the_runtime_repeats_from_an_empty_cache(package, tmp_path, monkeypatch):
    earlier = package("exe")
    monkeypatch.setenv("TSCOMPILE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    umask = os.umask(0o077)
    try:
        assert tscompile.package(TINY, tmp_path / "again", format="exe").read_bytes() == earlier.read_bytes()
    finally:
        os.umask(umask)


def test_a_truncated_executable_says_so(package, tmp_path):
    (cut := tmp_path / "cut").write_bytes(package("exe").read_bytes()[:-1])
    environment = os.environ | {"TSRUN_CACHE": str(tmp_path / "cache")}
    result = subprocess.run(["sh", cut, *ASK], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"error: {cut} is truncated. Copy it again.\n")
    assert not list((tmp_path / "cache").iterdir())


def test_refusals_leave_files_alone(package, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    (damaged := tmp_path / "damaged.tsa").write_bytes(TINY.read_bytes()[:4096] + b"x" + TINY.read_bytes()[4097:])
    for artifact, output, options, cause in (
        (TINY, notes, {}, "cannot write"),
        (damaged, damaged, {}, "cannot write"),
        (TINY, tmp_path / "new", {"format": "deb"}, "Choose from: exe, oci"),
        (TINY, tmp_path / "new", {"machine": "aarch64"}, "no code for aarch64"),
        (TINY, tmp_path / "new", {"machine": "z80"}, "made for x86_64 and aarch64"),
        (package("exe"), tmp_path / "new", {}, "already a package"),
        (damaged, tmp_path / "new", {}, "does not match its hash"),
    ):
        with pytest.raises(tscompile.errors.Error, match=cause):
            tscompile.package(artifact, output, **{"format": "exe"} | options)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "damaged.tsa"}
    assert notes.read_text() == "mine"


def test_a_mirror_must_supply_the_pinned_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("TSCOMPILE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TSCOMPILE_CONDA_CHANNEL", tmp_path.as_uri())
    with pytest.raises(tscompile.BuildError, match="cannot download"):
        conda.install("x86_64", "libffi", tmp_path / "root")
    (file := tmp_path / PINS["x86_64"]["conda"]["libffi"]["file"]).parent.mkdir()
    file.write_bytes(b"other")
    with pytest.raises(tscompile.BuildError, match="pinned hash"):
        conda.install("x86_64", "libffi", tmp_path / "root")


def test_a_mirrors_password_is_sent_and_never_shown(tmp_path, monkeypatch):
    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")))
            self.send_error(403)

    logins = []
    monkeypatch.setenv("TSCOMPILE_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        for channel, cause in ((f"http://me:made%40up@127.0.0.1:{server.server_port}", "403"), ("t/made", "not an")):
            monkeypatch.setenv("TSCOMPILE_CONDA_CHANNEL", channel)
            with pytest.raises(tscompile.BuildError, match=cause) as raised:
                conda.install("x86_64", "libffi", tmp_path / "root")
            assert "made" not in str(raised.value)
    assert logins == [b"me:made@up"]


def test_the_runtime_has_one_set_of_requirements():
    whole, alone = (tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in (ROOT, ROOT / "runtime"))
    lines = (runtime.TSRUN / "requirements.txt").read_text().split()
    assert {*lines} <= {*whole["dependencies"]}
    assert whole["version"] == alone["version"]
    for pins in PINS.values():
        versions = dict(line.split()[0].lower().replace("_", "-").split("==") for line in pins["wheels"])
        assert all(versions[wanted.name] in wanted.specifier for wanted in map(Requirement, lines))


@pytest.mark.slow
def test_the_runtime_installs_alone(tmp_path):
    shutil.copytree(ROOT / "runtime", tmp_path / "runtime")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "./runtime", cwd=tmp_path, env=environment)
    assert run(tmp_path / "venv/bin/tsrun", ASK[0], TINY, *ASK[1:], env=environment) == REPLY
    assert not re.search("torch|tvm|triton", run(tmp_path / "venv/bin/pip", "list", env=environment))
