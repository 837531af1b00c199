import subprocess
import sys

import pytest

from tscompile import BuildError
from tscompile.outputs import replacing
from tscompile.tune import tune
from tsrun.devices.cuda import CudaDriver

WRITE = """
import pathlib, sys
from tscompile.outputs import replacing
with replacing(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_the_scratch_folder_of_a_killed_process_is_removed_and_no_other(tmp_path):
    def scratch_after_a_write():
        with replacing(tmp_path / "ours"):
            pass
        return {path.name for path in tmp_path.glob(".tscompile-*")}

    (tmp_path / ".tscompile-notes").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITE, tmp_path / "theirs"], **pipes) as other:
        other.stdout.readline()
        assert len(scratch_after_a_write()) == 2
        other.kill()
        other.wait()
    assert scratch_after_a_write() == {".tscompile-notes"}


def test_tuning_checks_its_output_and_its_driver_before_it_reads_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(CudaDriver, "api", type(CudaDriver.api)(str(tmp_path / "absent.so")))
    with pytest.raises(BuildError, match="Run it on a machine with that GPU"):
        tune(tmp_path, "h100", tmp_path / "schedules.json", [], 1)
    with pytest.raises(BuildError, match="cannot write to"):
        tune(tmp_path, "h100", tmp_path / "absent/schedules.json", [], 1)
