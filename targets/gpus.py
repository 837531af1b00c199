"""The GPU targets."""

from dataclasses import replace
from pathlib import Path

from tscompile.targets.description import Gpu, Rates, read_schedules

_H100 = Gpu(
    name="h100",
    summary="NVIDIA H100",
    checked="run on hardware",
    requires={"capability": 90, "driver": 12000},
    rates=Rates(3.19e12, {"f32": 3e14, "bf16": 7e14, "fp8": 1.3e15, "int8": 1e14}, 1.5e-6, 1.3e12, 128),
    multiprocessors=132,
    memory=80 << 30,
    shared_bytes=227 * 1024,
    schedules=read_schedules(Path(__file__).with_name("h100.json")),
)

# Fastest first.
GPUS = (
    replace(
        _H100,
        name="h200",
        rates=replace(_H100.rates, bandwidth=4.3e12),
        summary="NVIDIA H200",
        memory=141 << 30,
        checked="compiled only",
        evidence="its code is the H100's",
    ),
    _H100,
)
