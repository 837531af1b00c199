"""Each chip as data. Passes ask about these properties, never about a name or the attached hardware."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from tscompile.errors import BuildError
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import DType, Panels
from tsrun.devices import cpu_shortfall
from tsrun.schema import Backend, Requirements

MAX_SEQUENCES = 64  # in one step


@dataclass(frozen=True)
class Rates:
    """What kernels achieve, for the cost model. A CPU's are those of two Zen 5 cores."""

    bandwidth: float  # bytes a second
    operations: dict[str, float]  # a second, by the type of a matmul's operands
    launch: float  # seconds that each kernel adds
    decode: float  # quantized values turned into floats a second
    decode_rows: int  # rows that one decoding serves


@dataclass(frozen=True, kw_only=True)
class Target:
    backend: ClassVar[Backend]
    name: str
    summary: str
    checked: str  # the strongest check that the target has had
    requires: Requirements
    buckets: tuple[int, ...]  # a step runs in the smallest that holds its tokens
    page_tokens: int
    rates: Rates
    schedules: dict[str, Schedule] = field(default_factory=dict, repr=False)  # measured ones, by problem

    def matrix_layout(self, dtype: DType) -> Panels:
        """The order in which this chip's matmuls read a weight, and its attention a page."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Cpu(Target):
    backend = "cpu"
    triple: str
    llvm_cpu: str
    llvm_features: tuple[str, ...] = ()
    lanes: int  # f32 values in a vector register
    registers: int
    bf16_dot: bool = False
    int8_dot: bool = False
    buckets: tuple[int, ...] = (1, 64, 512)
    page_tokens: int = 64

    def matrix_layout(self, dtype: DType) -> Panels:
        return Panels(2 * self.lanes, 4 if dtype == "u8" else 2 if self.bf16_dot and dtype == "bf16" else 1)


@dataclass(frozen=True, kw_only=True)
class Gpu(Target):
    backend = "cuda"
    multiprocessors: int
    shared_bytes: int  # for one program
    buckets: tuple[int, ...] = (1, 16, 64, 256, 1024, 4096)
    page_tokens: int = 128

    def matrix_layout(self, dtype: DType) -> Panels:
        return Panels(1, 16)


def read_schedules(path: Path) -> dict[str, Schedule]:
    """A file that `tscompile tune` wrote."""
    try:
        return {problem: Schedule.parse(text) for problem, text in json.loads(path.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise BuildError(f"{path} is not a file of schedules ({error}). `tscompile tune` writes one.") from None


_X86_V3 = ["avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"]
_X86_V4 = [*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"]

_AVX512 = Cpu(
    name="x86-64-avx512",
    summary="x86-64 with AVX-512: Skylake-SP and later",
    checked="run on hardware",
    requires={"machine": "x86_64", "features": _X86_V4},
    triple="x86_64-linux-gnu",
    llvm_cpu="x86-64-v4",
    lanes=16,
    registers=32,
    rates=Rates(70e9, {"f32": 4.5e11, "bf16": 4.5e11, "int8": 6e11}, 3e-7, 5e10, 12),
)
_H100 = Gpu(
    name="h100",
    summary="NVIDIA H100",
    checked="run on hardware",
    requires={"capability": 90, "driver": 12000},
    rates=Rates(3.19e12, {"f32": 3e14, "bf16": 7e14, "fp8": 1.3e15, "int8": 1e14}, 1.5e-6, 1.3e12, 128),
    multiprocessors=132,
    shared_bytes=227 * 1024,
    schedules=read_schedules(Path(__file__).with_name("h100.json")),
)

# Fastest first: this is the order in which `host` and `tsrun` try them.
TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        replace(
            _H100,
            name="h200",
            rates=replace(_H100.rates, bandwidth=4.3e12),
            summary="NVIDIA H200",
            checked="compiled only; its code is the H100's",
        ),
        _H100,
        replace(
            _AVX512,
            name="x86-64-avx512-bf16",
            summary="x86-64 with AVX-512 and its bf16 and int8 dot products: Zen 4, Sapphire Rapids and later",
            requires={"machine": "x86_64", "features": [*_X86_V4, "avx512_bf16", "avx512_vnni"]},
            llvm_features=("+avx512bf16", "+avx512vnni"),
            bf16_dot=True,
            int8_dot=True,
            rates=replace(_AVX512.rates, operations={"f32": 4.5e11, "bf16": 9e11, "int8": 1.4e12}),
        ),
        _AVX512,
        replace(
            _AVX512,
            name="x86-64-avx2",
            summary="x86-64 with AVX2 and FMA: Haswell, Zen and later",
            requires={"machine": "x86_64", "features": _X86_V3},
            llvm_cpu="x86-64-v3",
            lanes=8,
            registers=16,
            rates=replace(_AVX512.rates, operations={"f32": 2.2e11, "bf16": 2.2e11, "int8": 3e11}),
        ),
    )
}


def host() -> Target | None:
    """The fastest CPU target that this machine runs."""
    cpus = (target for target in TARGETS.values() if isinstance(target, Cpu))
    return next((target for target in cpus if not cpu_shortfall(target.requires)), None)


def find(name: str) -> Target:
    if target := host() if name == "host" else TARGETS.get(name):
        return target
    cause = "this machine's processor has no target" if name == "host" else f"there is no target named {name!r}"
    raise BuildError(f"{cause}. Choose from: {', '.join(TARGETS)}.")
