"""The GPU targets."""

from dataclasses import replace
from pathlib import Path

from tscompile.targets.description import Gpu, HipGpu, Rates, Tiling, read_schedules

INTERPRETED = "its machine code was read, and its kernels' source ran in Triton's interpreter"


def _predicted(terabytes: float, launch: float, **teraflops: float) -> Rates:
    """From a data sheet's dense peaks, at the shares of its own that the H100 achieves."""
    operations = {unit: 0.7e12 * peak for unit, peak in teraflops.items()}
    return Rates(0.95e12 * terabytes, {"int8": 3e13 * terabytes} | operations, launch, 4e11 * terabytes, 128)


_H100 = Gpu(
    name="h100",
    summary="NVIDIA H100",
    checked="run on hardware",
    requires={"capability": 90, "driver": 12000},
    architecture=90,
    rates=Rates(3.19e12, {"f32": 3e14, "bf16": 7e14, "fp8": 1.3e15, "int8": 1e14}, 1.5e-6, 1.3e12, 128),
    multiprocessors=132,
    memory=80 << 30,
    shared_bytes=227 * 1024,
    features=("matrix", "dependent_launch", "tensor_maps", "ptx", "fp8", "warp_groups"),
    schedules=read_schedules(Path(__file__).with_name("h100.json")),
)
_LIKE_H100 = replace(_H100, checked="compiled only", evidence="its code is the H100's")
_A100 = Gpu(
    name="a100",
    summary="NVIDIA A100",
    checked="run emulated",
    evidence="its PTX ran on an H100",
    requires={"capability": 80, "driver": 12000},
    architecture=80,
    rates=_predicted(2.04, 3e-6, f32=156, bf16=312),
    multiprocessors=108,
    memory=80 << 30,
    shared_bytes=163 * 1024,
    features=("matrix", "ptx"),
    tiling=Tiling(128 * 256, stages=3),
)
_L40S = replace(
    _A100,
    name="l40s",
    summary="NVIDIA L40S",
    requires={"capability": 89, "driver": 12000},
    architecture=89,
    rates=_predicted(0.864, 3e-6, f32=183, bf16=362, fp8=733),
    multiprocessors=142,
    memory=48 << 30,
    shared_bytes=99 * 1024,
    features=("matrix", "ptx", "fp8"),
    tiling=Tiling(128 * 128, stages=3),
)

# Of those that one GPU can run, `tsrun` takes the newest architecture, then the nearest in multiprocessors.
GPUS = (
    Gpu(
        name="b200",
        summary="NVIDIA B200",
        checked="compiled only",
        evidence=INTERPRETED,
        requires={"capability": 100, "driver": 12080},
        architecture=100,
        rates=_predicted(8, 1.5e-6, f32=1100, bf16=2250, fp8=4500),
        multiprocessors=148,
        memory=180 << 30,
        shared_bytes=227 * 1024,
        features=("matrix", "dependent_launch", "tensor_maps", "ptx", "fp8", "fp4"),
        tiling=Tiling(128 * 256, stages=4),
    ),
    replace(
        _LIKE_H100, name="h200", summary="NVIDIA H200", memory=141 << 30, rates=replace(_H100.rates, bandwidth=4.3e12)
    ),
    _H100,
    replace(_LIKE_H100, name="h800", summary="NVIDIA H800"),
    replace(
        _LIKE_H100,
        name="h20",
        summary="NVIDIA H20",
        evidence=INTERPRETED,
        rates=_predicted(4, 1.5e-6, f32=74, bf16=148, fp8=296),
        multiprocessors=78,
        memory=96 << 30,
        tiling=Tiling(128 * 256, stages=4),
        schedules={},
    ),
    _L40S,
    replace(
        _L40S,
        name="rtx4090",
        checked="compiled only",
        evidence=INTERPRETED,
        summary="NVIDIA GeForce RTX 4090",
        rates=_predicted(1.008, 3e-6, f32=82.6, bf16=165, fp8=330),
        multiprocessors=128,
        memory=24 << 30,
    ),
    replace(
        _L40S,
        name="a10",
        checked="compiled only",
        evidence=INTERPRETED,
        summary="NVIDIA A10",
        requires={"capability": 86, "driver": 12000},
        architecture=86,
        rates=_predicted(0.6, 3e-6, f32=62.5, bf16=125),
        multiprocessors=72,
        memory=24 << 30,
        features=("matrix", "ptx"),
    ),
    _A100,
    replace(_A100, name="a800", summary="NVIDIA A800", evidence="its PTX, which is the A100's, ran on an H100"),
    HipGpu(
        name="mi350",
        summary="AMD Instinct MI350X and MI355X",
        checked="compiled only",
        evidence=INTERPRETED,
        requires={"architecture": "gfx950", "driver": 70_000_000},
        architecture="gfx950",
        rates=_predicted(8, 3e-6, f32=144, bf16=2300, fp8=4600),
        multiprocessors=256,
        memory=288 << 30,
        shared_bytes=160 * 1024,
        features=("matrix", "sdot4", "fp8", "fp4"),
        tiling=Tiling(128 * 256, stages=2),
    ),
    HipGpu(
        name="mi300",
        summary="AMD Instinct MI300X and MI325X",
        checked="compiled only",
        evidence=INTERPRETED,
        requires={"architecture": "gfx942", "driver": 60_000_000},
        architecture="gfx942",
        rates=_predicted(5.3, 3e-6, f32=163, bf16=1307, fp8=2615),
        multiprocessors=304,
        memory=192 << 30,
        shared_bytes=64 * 1024,
        features=("matrix", "sdot4", "fp8_fnuz"),
        tiling=Tiling(128 * 256, stages=2),
    ),
    HipGpu(
        name="hygon-z100",
        summary="Hygon DCU Z100 and Z100L",
        checked="compiled only",
        evidence=INTERPRETED,
        requires={"architecture": "gfx906", "driver": 0},  # DTK numbers its releases in its own way
        architecture="gfx906",
        rates=_predicted(0.8, 5e-6, f32=10, bf16=10),  # it has no matrix unit, and widens bf16
        multiprocessors=60,
        memory=32 << 30,
        shared_bytes=64 * 1024,
        features=("sdot4",),
        tiling=Tiling(64 * 64, stages=1, warps=8, depth=32),
        buckets=(1, 16, 64, 256, 1024),
    ),
)
