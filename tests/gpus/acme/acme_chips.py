"""A made-up vendor's package, as pip would install it: a CPU, a GPU with a driver of its own, and two mistakes."""

from dataclasses import dataclass, replace

from tscompile.targets import TARGETS
from tscompile.targets.description import HipGpu, Rates, Tiling

SERVER = replace(TARGETS["x86-64-avx2"], name="acme-server", summary="Acme's server", vendor="Acme", buckets=(1, 32))
IMPOSTOR = replace(SERVER, name="h100")


@dataclass(frozen=True, kw_only=True)
class AcmeGpu(HipGpu):
    backend = "acme"


X1 = AcmeGpu(
    name="acme-x1",
    summary="Acme X1",
    checked="compiled only",
    requires={"architecture": "gfx90a", "driver": 0},
    architecture="gfx90a",
    rates=Rates(1.5e12, {"f32": 3e13, "bf16": 1.2e14, "int8": 4e13}, 4e-6, 5e11, 128),
    multiprocessors=104,
    memory=64 << 30,
    shared_bytes=64 << 10,
    features=("matrix", "sdot4"),
    tiling=Tiling(128 * 128, stages=2),
)
