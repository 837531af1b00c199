import os
from dataclasses import replace
from functools import cache

os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton; kernels are compiled in other processes

import pytest
import tiny
import torch
from stand_ins import without_machine_code

import tscompile
import tsrun
from tscompile.checkpoint.source import locate
from tscompile.targets import TARGETS, Cpu
from tscompile.verify import load_emulated
from tsrun.devices import cpu_shortfall

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--as-ptx", metavar="TARGET", help="have the H100's tests run an older NVIDIA target's PTX")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a model in `tiny.MODELS`. Tests must not change it."""
    return cache(lambda name, **changes: tiny.save(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    @cache
    def build(folder, target="host", **options):
        return tscompile.build(folder, tmp_path_factory.mktemp("built") / "model.tsa", targets=[target], **options)

    return build


@pytest.fixture
def load(artifact, request, monkeypatch, tmp_path):
    """Builds and loads a checkpoint for a target that this machine or qemu has, or for `emulated [GPU]`."""
    models = []

    def build_and_load(folder, target="host", **options):
        if target == "h100" and not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
            pytest.skip("needs a Hopper GPU")
        if target == "h100" and (older := request.config.getoption("--as-ptx")):
            monkeypatch.setitem(TARGETS, target := older, replace(TARGETS[older], code="ptx"))
            monkeypatch.setattr("tsrun.devices.cuda.runs_on", lambda built, found: built < found)
        cpu = TARGETS.get(target)
        if isinstance(cpu, Cpu) and not cpu.qemu_cpu and (shortfall := cpu_shortfall(cpu.requires)):
            pytest.skip(shortfall)
        if isinstance(cpu, Cpu) and (cpu.checked == "run emulated" or cpu_shortfall(cpu.requires)):
            models.append(load_emulated(artifact(folder, target, **options)))
        elif target.startswith("emulated"):
            path, gpus = tmp_path / f"emulated{len(models)}.tsa", target.split()[1:] or ["h100"]
            with without_machine_code():
                tscompile.build(folder, path, targets=gpus, **options)
            models.append(load_emulated(path))
        else:
            models.append(tsrun.load(artifact(folder, target, **options)))
        return models[-1]

    yield build_and_load
    for model in models:
        model.close()


@pytest.fixture(scope="session")
def hub():
    return cache(lambda name: str(locate(name).folder))


@pytest.fixture(scope="session")
def smol(hub):
    return hub("HuggingFaceTB/SmolLM2-135M-Instruct")
