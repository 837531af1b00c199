"""Sizes of an artifact's packages, and the time from their start to a first token. Needs umoci and bubblewrap."""

import argparse
import itertools
import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

from engines import QUESTION
from measure import command_start, first_output, interleaved, report

import tscompile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("artifact", type=Path)
artifact = parser.parse_args().artifact
ASK = ["generate", QUESTION, "--max-tokens", "4"]

with tempfile.TemporaryDirectory() as scratch:
    exe, image = (tscompile.package(artifact, Path(scratch, format), format=format) for format in ("exe", "oci"))
    for path in (exe, image):
        print(f"{path.name}: {(path.stat().st_size - artifact.stat().st_size) / 1e6:.1f} MB besides the artifact")
    with tarfile.open(image) as archive:
        archive.extractall(f"{scratch}/layout", filter="data")
    subprocess.run(["umoci", "unpack", "--rootless", "--image", "layout:latest", "bundle"], cwd=scratch, check=True)
    entry = json.loads(Path(scratch, "bundle/config.json").read_bytes())["process"]["args"][:-3]
    container = ["bwrap", "--ro-bind", f"{scratch}/bundle/rootfs", "/", "--proc", "/proc", "--dev", "/dev"]
    fresh = itertools.count(1)
    cases = {
        "tsrun, installed": lambda: command_start(artifact),
        "exe": lambda: first_output(["env", f"TSRUN_CACHE={scratch}/0", exe, *ASK]),
        "exe, its first start": lambda: first_output(["env", f"TSRUN_CACHE={scratch}/{next(fresh)}", exe, *ASK]),
        "oci, under bubblewrap": lambda: first_output([*container, "--ro-bind", "/sys", "/sys", *entry, *ASK]),
    }
    report("process start to first token, s", interleaved(cases, 7))
