"""The bytes of a weight: stored in the artifact, or made from a seed when it was built with `--random-weights`."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.schema import WeightEntry

PERIOD = 1_000_003  # prime, so that no two rows of a matrix are alike


@lru_cache(maxsize=32)
def _noise(dtype: str, mean: float, deviation: float) -> NDArray[np.uint8]:
    values = np.random.default_rng(0).standard_normal(PERIOD, np.float32) * np.float32(deviation) + np.float32(mean)
    if dtype == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    if dtype == "fp8":
        bits = (values / 256).astype(np.float16).view(np.uint16)
        size = bits >> 7 & 127
        return np.where(size, bits >> 8 & 128 | size, 0).astype(np.uint8)  # some GPUs read -0 as NaN
    if dtype == "u8":  # codes either side of the mean; two to a byte if they have four bits
        codes = values.round().clip(0, 2 * mean - 1).astype(np.uint8)
        return (codes | np.roll(codes, 1) << 4).astype(np.uint8) if mean == 8 else codes
    return values.astype({"f16": np.float16, "f32": np.float32, "i8": np.int8}[dtype]).view(np.uint8)


def read_weight(artifact: Artifact, weight: WeightEntry, start: int, buffer: memoryview) -> None:
    """Fills `buffer` with the weight's bytes from `start`."""
    if "member" in weight:
        artifact.read_into(buffer, artifact.span(weight["member"])[0] + start)
        return
    fill = weight["fill"]
    noise, rest = _noise(weight["dtype"], fill["mean"], fill["deviation"]), np.frombuffer(buffer, np.uint8)
    offset = (start + 4 * 7919 * fill["seed"]) % len(noise)
    while len(rest):
        part = noise[offset : offset + len(rest)]
        rest[: len(part)] = part
        rest, offset = rest[len(part) :], 0
