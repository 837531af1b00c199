"""tsrun's CUDA and HIP drivers, on recording libraries that are compiled against the vendors' headers."""

import ctypes
import struct
import subprocess
import sys
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from unittest.mock import Mock

import msgpack
import pytest
import tiny
import triton
from stand_ins import without_machine_code

import tscompile
import tsrun
from tscompile.codegen.gpu.emulator import EmulatedDriver
from tscompile.targets import TARGETS, every, host
from tscompile.targets.plugins import installed
from tscompile.verify import reference_logits
from tsrun.artifact import Artifact
from tsrun.devices.cuda import Cuda, CudaDriver
from tsrun.devices.driver import Call, Sum
from tsrun.devices.hip import Hip, HipDriver
from tsrun.ranks import nccl
from tsrun.ranks.device import Ranks
from tsrun.ranks.rank import Rank

HEADERS = Path(triton.__file__).parent / "backends"
FLAGS = {
    "cuda": [f"-I{HEADERS}/nvidia/include"],
    "rocm": [f"-I{HEADERS}/amd/include", "-D__HIP_PLATFORM_AMD__"],
    "dtk": [f"-I{HEADERS}/amd/include", "-D__HIP_PLATFORM_AMD__", "-DDTK"],
}
POINTER = ctypes.c_void_p
ON_LAUNCH = ctypes.CFUNCTYPE(
    None, POINTER, POINTER, ctypes.POINTER(ctypes.c_uint), ctypes.c_int, ctypes.POINTER(POINTER)
)


@pytest.fixture(scope="session")
def recorder(tmp_path_factory):
    @cache
    def compile_library(kind):
        path = tmp_path_factory.mktemp(kind) / "lib/libamdhip64.so"
        path.parent.mkdir()
        source = Path(__file__).with_name("recorder.c")
        compiler = [sys.executable, "-m", "ziglang", "cc", "-O1", "-shared", "-fPIC"]
        subprocess.run([*compiler, *FLAGS[kind], source, "-o", path], check=True)
        return path

    return compile_library


def code_object_metadata(code):
    """The ELF note that ROCm's loader reads."""
    name = code.index(b"AMDGPU\0\0")
    size, kind = struct.unpack_from("<II", code, name - 8)
    assert kind == 32  # NT_AMDGPU_METADATA
    return msgpack.unpackb(code[name + 8 : name + 8 + size])


class Gpu:
    """A pretended GPU. It runs, in Triton's interpreter, exactly the launches and arguments that the library got."""

    def __init__(self, library, target, **changes):
        self.library, self.graphs, self.dependent, self.errors = library, defaultdict(list), [], []
        name = (ctypes.c_char * 64).in_dll(library, "architecture")
        name.value = str(changes.pop("architecture", target.architecture)).encode()
        facts = {"capability": target.requires.get("capability", 0), "multiprocessors": target.multiprocessors}
        facts |= {"init_status": 0}
        facts |= {"shared_limit": target.shared_bytes, "version": 13000 if target.backend == "cuda" else 70_100_000}
        for fact, value in (facts | changes).items():
            self.number(fact).value = value

    def number(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def execute(self, artifact):
        self.artifact, self.emulator = artifact, EmulatedDriver()
        kernels = artifact.plan(artifact.manifest["targets"][0])["kernels"]
        self.kernels = [(symbol, kernel, artifact.read(kernel["code"])) for symbol, kernel in kernels.items()]
        self.hooks = {"on_launch": ON_LAUNCH(self.launch), "on_replay": ctypes.CFUNCTYPE(None, POINTER)(self.replay)}
        for name, hook in self.hooks.items():
            POINTER.in_dll(self.library, name).value = ctypes.cast(hook, POINTER).value

    def launch(self, graph, image, shape, dependent, parameters):
        sizes = (entry for entry in self.kernels if ctypes.string_at(image, 64) == entry[2][:64])
        symbol, kernel, code = next(entry for entry in sizes if ctypes.string_at(image, len(entry[2])) == entry[2])
        values, arguments = (parameters[index] for index in range(1000)), []
        for kind in kernel["signature"]:
            arguments.append(tuple((ctypes.c_uint64 * (1 if "*" in kind else 4)).from_address(next(values))))
            if "*" not in kind:
                kinds = (ctypes.c_int32, ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)
                assert [kind.from_address(next(values)).value for kind in kinds] == [*arguments[-1][1:], 1]
        assert [ctypes.string_at(next(values), 8) for _ in range(2)] == [bytes(8)] * 2
        assert shape[3:5] == [kernel["threads"], kernel["shared"]]
        if kernel["code"].endswith(".hsaco"):
            (about,) = code_object_metadata(code)["amdhsa.kernels"]
            given = [entry for entry in about[".args"] if not entry[".value_kind"].startswith("hidden")]
            layout = [(entry[".offset"], entry[".size"], entry[".value_kind"]) for entry in given]
            assert layout == [(8 * index, 8, "global_buffer") for index in range(len(arguments) + 2)]
            assert (about[".name"], about[".wavefront_size"]) == (kernel["name"], 64)
            assert (about[".max_flat_workgroup_size"], about[".group_segment_fixed_size"]) == (shape[3], 0)
        self.dependent.append(dependent)
        self.graphs[graph].append(Call(symbol, kernel, shape[:3], arguments))

    def replay(self, graph):
        self.emulator.record(self.artifact, self.graphs[graph])()


@pytest.fixture
def pretend(recorder, monkeypatch):
    gpus = []

    def install(name, **changes):
        target = TARGETS[name]
        kind = "cuda" if target.backend == "cuda" else "dtk" if name.startswith("hygon") else "rocm"
        driver, api = (CudaDriver, Cuda) if kind == "cuda" else (HipDriver, Hip)
        monkeypatch.setattr(driver, "api", api(str(recorder(kind))))
        gpus.append(Gpu(driver.api.library, target, **changes))
        return gpus[-1]

    yield install
    for gpu in gpus:
        for hook in ("on_launch", "on_replay"):
            POINTER.in_dll(gpu.library, hook).value = None
        assert gpu.number("failed_line").value == 0, "a call broke the rule on that line of recorder.c"
        assert gpu.number("live").value == 0, "something was not released"


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # from the hooks
@pytest.mark.parametrize(
    "name",
    ["mi300", *(pytest.param(n, marks=pytest.mark.slow) for n in ("h100", "mi350", "hygon-z100", "a100", "b200"))],
)
def test_a_model_runs_through_the_driver(checkpoint, artifact, pretend, name):
    folder, ids = checkpoint("llama", num_hidden_layers=1), tiny.tokens(5)
    path, expected, gpu = artifact(folder, name, max_context=16), reference_logits(folder, ids), pretend(name)
    with Artifact(path) as opened, tsrun.load(path) as model:
        gpu.execute(opened)
        assert tiny.error(model.logits(ids), expected) < 0.02
        first, _ = model.generate(ids, max_tokens=2, temperature=0, ignore_eos=True).token_ids
        assert first == expected[-1].argmax()
        device = model.engine.device
        device.commit_pages(2)
        device.copy_page(0, ~0)
        device.copy_page(~0, 1)
        size = device.plan["page_bytes"]
        pages = device.driver.read(device.addresses["cache"], 2 * size)
        assert any(pages) and pages[:size] == pages[size:]
    assert sum(gpu.dependent) == (len(gpu.dependent) - len(gpu.graphs)) * (name in ("h100", "b200"))


def test_no_kernel_starts_early_after_a_sum_over_ranks(checkpoint, artifact, pretend):
    path, gpu = artifact(checkpoint("llama", num_hidden_layers=1), "h100", max_context=16), pretend("h100")
    with Artifact(path) as opened, tsrun.load(path) as model:
        gpu.execute(opened)
        device, entry = model.engine.device, {"terms": 0, "result": 256, "length": 64, "dtype": "f32"}
        device.driver.join(gpu.dependent.append, lambda: None)
        device.record(device.plan["buckets"][0] | {"sums": [entry | {"before": 2}]})
        arena = device.addresses["arena"]
    assert gpu.dependent[:5] == [0, 1, Sum(arena, arena + 256, 64, "f32"), 0, 1]


@pytest.fixture(scope="session")
def several(checkpoint, tmp_path_factory):
    @cache
    def build(*targets, **options):
        with without_machine_code():
            path = tmp_path_factory.mktemp("several") / "model.tsa"
            return tscompile.build(checkpoint("llama"), path, targets=targets, max_context=16, **options)

    return build


EVERY_KIND = ("host", "b200", "h100", "h20", "l40s", "rtx4090", "a10", "a100", "mi350", "mi300", "hygon-z100")


@pytest.mark.parametrize(
    ("attached", "changes", "chosen"),
    [
        *((name, {}, name) for name in EVERY_KIND[1:]),
        ("h800", {}, "h100"),
        ("a800", {}, "a100"),
        ("l40s", {"multiprocessors": 92}, "rtx4090"),  # an L20
        ("b200", {"capability": 120}, "host"),
        ("mi300", {"architecture": "gfx90a"}, "host"),
    ],
)
def test_the_best_of_several_targets_is_chosen(several, pretend, monkeypatch, caplog, attached, changes, chosen):
    monkeypatch.setattr(CudaDriver, "api", Cuda())  # even on a machine with a GPU
    pretend(attached, **changes)
    with tsrun.load(several(*EVERY_KIND)) as model:
        assert model.target == (host().name if chosen == "host" else chosen)
    assert ("passed over" in caplog.text) == (chosen == "host")


@pytest.mark.parametrize(
    ("attached", "changes", "device", "cause"),
    [
        ("b200", {"version": 12040}, None, "target b200 needs a driver for CUDA 12.8 or later"),
        ("mi300", {"architecture": "gfx90a"}, None, "target mi300 needs a gfx942 GPU, and GPU 0 is gfx90a"),
        ("h100", {"init_status": 803}, None, "cuInit: misuse (error 803)"),  # the library and the kernel's part differ
        ("h100", {"init_status": 100}, None, None),  # a driver, and no GPU
        ("mi300", {"init_status": 101}, None, None),
        ("b200", {"version": 12040}, "cpu", None),
        (None, {}, None, None),
    ],
)
def test_a_gpu_that_is_passed_over_is_reported(several, pretend, monkeypatch, caplog, attached, changes, device, cause):
    path = several(*EVERY_KIND)
    monkeypatch.setattr(CudaDriver, "api", Cuda())
    monkeypatch.setattr(HipDriver, "api", Hip())
    if attached:
        pretend(attached, **changes)
    caplog.clear()
    with tsrun.load(path, device=device) as model:
        assert model.target == host().name
    assert [cause in notice and host().name in notice for notice in caplog.messages] == [True] * bool(cause)
    assert "is not installed" not in caplog.text  # of the other vendor


def test_ranks_report_a_gpu_that_is_passed_over(several, recorder, pretend, monkeypatch, caplog):
    path = several("host", "mi350", tp=2)
    pretend("mi300")
    monkeypatch.setenv("ROCM_PATH", str(recorder("rocm").parents[1]))  # for the ranks' processes
    caplog.clear()
    with tsrun.load(path) as model:
        assert model.target == host().name
    (notice,) = caplog.messages
    assert "target mi350" in notice


def test_no_rank_waits_in_nccl_for_one_that_lacks_it(several, pretend, monkeypatch):
    """As under mpirun, where the first rank answers before it hears the others. Each has a machine of its own."""
    machines = {Rank(0, 0, 1): Mock(**{"get.return_value": b""}), Rank(1, 0, 1): nccl.Nccl()}

    def answer(rank, name, *arguments):
        monkeypatch.setitem(nccl.LIBRARIES, "cu", machines[rank])
        assert name != "join", "it would never return"
        return rank.answer(name, arguments)

    team = Mock(ask=partial(answer, next(iter(machines))), ask_all=lambda *call: [answer(r, *call) for r in machines])
    team.close = partial(team.ask_all, "close")
    pretend("a100")
    with Artifact(several("a100", tp=2)) as artifact, pytest.raises(tsrun.HardwareError, match=r"rank 1: .* libnccl"):
        Ranks.open(artifact, team, "cuda", 0, None, None)


def test_gpu_targets_share_one_copy_of_the_weights(several):
    with Artifact(several(*EVERY_KIND)) as artifact:
        first, *others = (artifact.plan(t)["weights"] for t in artifact.manifest["targets"] if t["backend"] != "cpu")
        assert others == [first] * (len(EVERY_KIND) - 2)


def test_code_runs_on_a_later_gpu_of_its_generation(several, pretend):
    pretend("rtx4090")
    with tsrun.load(several(*EVERY_KIND), device="a10") as model:
        assert model.target == "a10"


@pytest.mark.parametrize(
    ("attached", "changes", "device", "cause"),
    [
        ("a100", {}, "l40s", "needs compute capability 8.9, and GPU 0 has 8.0"),
        ("b200", {}, "h100", "needs compute capability 9.0, and GPU 0 has 10.0"),
        ("a10", {}, "a100", "needs 166,912 bytes of shared memory, and GPU 0 has 101,376"),
        ("b200", {"version": 12040}, "b200", "needs a driver for CUDA 12.8 or later, and this one is for CUDA 12.4"),
        ("mi300", {}, "mi350", "needs a gfx950 GPU, and GPU 0 is gfx942"),
        ("mi350", {"version": 60_400_000}, "hip", "needs HIP 7.0 or later, and this is HIP 6.4"),
        ("mi300", {}, "hip:1", "hipDeviceGet: invalid device"),
        ("h100", {}, "cuda:1", "cuDeviceGet: invalid device"),
    ],
)
def test_a_gpu_that_falls_short_is_told_why(several, pretend, attached, changes, device, cause):
    pretend(attached, **changes)
    with pytest.raises(tsrun.HardwareError, match=cause):
        tsrun.load(several(*EVERY_KIND), device=device)


def test_another_package_adds_targets_and_a_driver(checkpoint, pretend, monkeypatch, tmp_path, caplog):
    folder, ids = checkpoint("llama", num_hidden_layers=1), tiny.tokens(2)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("acme"))
        patch.setattr("tscompile.targets.installed", cache(installed.__wrapped__))
        assert [name for name in every() if "acme" in name or name == "h100"] == ["acme-x1", "h100", "acme-server"]
        assert "acme-unfinished" in caplog.text and "h100 (acme_chips:IMPOSTOR): that name is taken" in caplog.text
        with without_machine_code():
            path = tscompile.build(folder, tmp_path / "m.tsa", targets=["acme-server", "acme-x1"], max_context=2)
        pretend("mi300", architecture="gfx90a")
        patch.setattr("acme_driver.AcmeDriver.api", HipDriver.api)
        with tsrun.load(path) as model:
            assert (model.target, type(model.engine.device.driver).__name__) == ("acme-x1", "AcmeDriver")
    with pytest.raises(tsrun.HardwareError, match="driver for acme, which is not installed"):
        tsrun.load(path, device="acme")
    with tsrun.load(path) as model:  # a CPU target needs nothing of its package to run
        assert model.target == "acme-server"
        assert tiny.error(model.logits(ids), reference_logits(folder, ids)) < 0.02
