"""Times each kernel of each bucket in its place in a step, so that caches hold what they would."""

import random
import statistics
import time
from collections.abc import Callable
from itertools import groupby
from typing import Any

from tsrun.model import Model
from tsrun.schema import Bucket

CONTEXT = 1024  # the mean position of a step's tokens, as the build's predictions assume
SECONDS, FEWEST, MOST = 0.3, 3, 200  # of each measurement's rounds


def _medians(measure: Callable[[], list[float]]) -> list[float]:
    """In microseconds, after a round that warms up."""
    measure()
    rounds, deadline = list[list[float]](), time.monotonic() + SECONDS
    while len(rounds) < FEWEST or (len(rounds) < MOST and time.monotonic() < deadline):
        rounds.append(measure())
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _run_step(model: Model, tokens: int) -> tuple[int, int]:
    """Leaves the device with a step of as many tokens and outputs as fit. Gives its first position and its tokens."""
    most, room = model.engine.device.plan["max_sequences"], model.context - 1
    count = min(tokens, room)
    start = min(CONTEXT - count // 2, room - count)
    start *= start >= most
    earlier = range(max(0, start - most), start)  # a step's fill of outputs, so that it ends before ours
    ids = random.Random(0).choices(range(model.info["sampled_vocabulary"]), k=start + count)
    model.logits(ids, [*earlier, *range(start + count - min(count, most), start + count)])
    return start, count


def _bucket(model: Model, bucket: Bucket) -> dict[str, Any]:
    device, launches = model.engine.device, bucket["launches"]
    start, count = _run_step(model, bucket["tokens"])
    groups = [list(group) for _, group in groupby(launches, lambda launch: launch.get("node", id(launch)))]
    *times, _, idle = _medians(device.stopwatch([*groups, [], []]))  # an empty group gives the cost of timing
    kernels = [
        {"node": first.get("node"), "kernel": first["kernel"], "us": max(us - idle, 0)}
        for (first, *_), us in zip(groups, times, strict=True)
    ]
    (whole,) = _medians(device.stopwatch([launches]))
    return {
        "bucket": bucket["tokens"],
        "tokens": count,
        "start": start,
        "step_us": max(whole - idle, 0),
        "kernels": kernels,
    }


def profile(model: Model) -> dict[str, Any]:
    """A bucket is left out if the context is too short to reach it."""
    buckets = model.engine.device.plan["buckets"]
    smaller = [0, *(bucket["tokens"] for bucket in buckets)]
    reached = [bucket for bucket, least in zip(buckets, smaller, strict=False) if model.context - 1 > least]
    return {"target": model.target, "buckets": [_bucket(model, bucket) for bucket in reached]}
