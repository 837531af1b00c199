"""Ranks on this CPU, over MPI."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ranked import assert_match, folder_of, options

import tsrun
from tsrun.artifact import Artifact

slow = pytest.mark.slow
MPIRUN = Path(sysconfig.get_path("scripts"), "mpirun")
QUICK = [("llama", 2, None), ("deepseek_v3", 4, "int4"), ("qwen3_5", 4, None)]
EVERY = [
    (name, ranks, quant) for name in ("llama", "deepseek_v3", "qwen3_5") for ranks in (2, 4) for quant in (None, "int4")
]
EVERY += [("llama", 3, "int8"), ("qwen3_moe", 2, "fp8"), ("gpt2", 2, None), ("deepseek_v4", 2, None)]


@pytest.fixture
def pair(checkpoint, artifact):
    return artifact(checkpoint("llama"), "host", tp=2, **options(None))


def descendants(pid):
    children = [int(n) for task in Path(f"/proc/{pid}/task").iterdir() for n in (task / "children").read_text().split()]
    return [found for child in children for found in (child, *descendants(child))]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_ended(pids):
    for _ in range(600):
        if not any(map(alive, pids)):
            return
        time.sleep(0.05)
    pytest.fail(f"{list(filter(alive, pids))} are still running")


def load_watched(path):
    """With the processes that loading it started. The last is a rank."""
    before = descendants(os.getpid())
    return tsrun.load(path), [pid for pid in descendants(os.getpid()) if pid not in before]


@pytest.mark.parametrize(("name", "ranks", "quant"), [pytest.param(*c, marks=[slow] * (c not in QUICK)) for c in EVERY])
def test_ranks_match_one(checkpoint, load, tmp_path, name, ranks, quant):
    folder = folder_of(name, checkpoint, tmp_path)
    many, one = (load(folder, **more, **options(quant)) for more in ({"tp": ranks}, {}))
    assert_match(many, one, folder, quant, 50, decoded=8)


def test_only_sharded_artifacts_have_a_format_that_older_readers_refuse(checkpoint, artifact, pair):
    for path, format in ((pair, 2), (artifact(checkpoint("llama"), "host", **options(None)), 1)):
        assert json.loads(zipfile.ZipFile(path).read("manifest.json"))["format"] == format


def test_a_rank_has_matrices_of_its_own(pair):
    members = []
    for rank in (0, 1):
        with Artifact(pair, rank) as opened:
            weights = opened.plan(opened.manifest["targets"][0])["weights"].values()
            members.append({weight["member"] for weight in weights if "," in weight["type"]})
    assert members[0] and members[0].isdisjoint(members[1])


def test_a_dead_rank_fails_requests_and_ends_the_others(pair):
    model, started = load_watched(pair)
    with model:
        stream = model.stream([1, 2, 3], ignore_eos=True, speculate=False)
        next(stream)
        os.kill(started[-1], signal.SIGKILL)
        with pytest.raises(tsrun.HardwareError, match="has stopped"):
            list(stream)
        assert_ended(started)
        with pytest.raises(tsrun.HardwareError, match="has stopped"):
            model.generate([1, 2, 3])


def test_a_suspended_rank_fails_requests_and_ends_with_the_others(pair, monkeypatch):
    monkeypatch.setattr("tsrun.ranks.processes.WATCH_SECONDS", 0.05)
    model, started = load_watched(pair)
    with model:
        time.sleep(0.3)  # ranks that only make no progress are left alone
        stream = model.stream([1, 2, 3], ignore_eos=True, speculate=False)
        next(stream)
        os.kill(started[-1], signal.SIGSTOP)
        with pytest.raises(tsrun.HardwareError, match=r"rank \d stayed suspended by a signal"):
            list(stream)
        assert_ended(started)


def test_ranks_end_with_the_process_that_started_them(pair):
    script = "import sys, tsrun; model = tsrun.load(sys.argv[1]); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, pair], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        started = descendants(owner.pid)
        owner.kill()
    assert len(started) > 2
    assert_ended(started)


def test_under_mpirun_the_first_rank_answers(pair, tmp_path):
    script = (
        "import sys, numpy, tsrun; numpy.save(sys.argv[2], tsrun.load(sys.argv[1]).logits([5, 6, 7])); print('done')"
    )
    command = [sys.executable, "-c", script, pair, tmp_path / "logits.npy"]
    assert subprocess.check_output([MPIRUN, "-n", "2", *command], text=True, timeout=120) == "done\n"
    model, started = load_watched(pair)
    with model:
        np.testing.assert_array_equal(np.load(tmp_path / "logits.npy"), model.logits([5, 6, 7]))
    assert_ended(started)


def test_mpirun_with_another_count_is_refused(pair):
    command = [MPIRUN, "-n", "3", sys.executable, "-m", "tsrun", "bench", pair]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode and result.stderr.count("built for 2 ranks, and MPI has 3") == 1
