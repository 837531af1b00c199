"""What is known of a chip."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from tscompile.errors import BuildError
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import DEFAULT_SEQUENCES, DType, Panels
from tsrun.schema import Backend, Requirements

SMALL_STEP = 64  # tokens up to which a step mostly waits for memory

Check = Literal["run on hardware", "run emulated", "compiled only"]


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
    checked: Check  # the strongest check that the target has had
    evidence: str = ""  # what that check executed, where it was not this chip
    requires: Requirements
    buckets: tuple[int, ...]  # a step runs in the smallest that holds its tokens
    max_sequences: int = DEFAULT_SEQUENCES  # in one step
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
    vendor: str = ""  # `host` picks a target that is tuned for one maker's cores only on those
    qemu_cpu: str = ""  # a model of qemu's with no more than the required features, for `verify --emulate`
    lanes: int  # f32 values in a vector: 16 with AVX-512, and otherwise 8, in two registers if need be
    registers: int  # vectors that the registers hold
    bf16_dot: bool = False
    int8_dot: bool = False
    buckets: tuple[int, ...] = (1, 64, 512)
    page_tokens: int = 64

    def matrix_layout(self, dtype: DType) -> Panels:
        return Panels(2 * self.lanes, 4 if dtype == "u8" else 2 if self.bf16_dot and dtype in ("bf16", "fp8") else 1)


# What kernels may use beyond plain Triton. Each has a portable form; docs/porting.md gives their meanings.
Feature = Literal["matrix", "dependent_launch", "tensor_maps", "ptx", "sdot4", "fp8", "fp8_fnuz", "fp4", "warp_groups"]


@dataclass(frozen=True)
class Tiling:
    """Bounds on the schedules of a chip on which the rules, which were measured on Hopper, have not run."""

    outputs: int  # the most values of a product that one program sums
    stages: int  # software pipeline depth
    warps: int = 16
    depth: int = 512  # of one turn of a matmul's inner loop


@dataclass(frozen=True, kw_only=True)
class Gpu(Target):
    backend = "cuda"
    triton: str = "cuda"  # Triton's back end
    architecture: int | str  # as Triton names it
    code: str = "cubin"  # the stage of Triton's output that the driver loads
    lanes: int = 32  # threads that run in step. A schedule's `warps` counts 32 threads on every chip.
    multiprocessors: int
    memory: int  # bytes
    shared_bytes: int  # for one program
    features: tuple[Feature, ...] = ()
    tiling: Tiling | None = None
    buckets: tuple[int, ...] = (1, 8, 16, 64, 256, 1024, 4096)
    page_tokens: int = 128

    def matrix_layout(self, dtype: DType) -> Panels:
        return Panels(1, 16)


@dataclass(frozen=True, kw_only=True)
class HipGpu(Gpu):
    backend = "hip"
    triton: str = "hip"
    code: str = "hsaco"
    lanes: int = 64


@dataclass(frozen=True, kw_only=True)
class Provider(Target):
    """An execution provider of onnxruntime, which chooses its own kernels."""

    backend = "onnx"
    memory: int = 0  # bytes, if it is known
    buckets: tuple[int, ...] = (1, 16, 256)
    page_tokens: int = 128

    def matrix_layout(self, dtype: DType) -> Panels:
        return Panels()


def read_schedules(path: Path) -> dict[str, Schedule]:
    """A file that `tscompile tune` wrote."""
    try:
        return {problem: Schedule.parse(text) for problem, text in json.loads(path.read_bytes()).items()}
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}. `tscompile tune` writes such a file.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise BuildError(f"{path} is not a file of schedules ({error}). `tscompile tune` writes one.") from None
