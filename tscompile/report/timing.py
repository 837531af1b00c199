"""Joins a bucket's kernels with the times of `tsrun bench --profile`, and places them on a roofline."""

import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from tscompile.errors import BuildError
from tsrun.schema import Bucket, Plan

Profiles = dict[tuple[str, int], dict[str, Any]]  # by target and bucket


def read_profiles(paths: list[Path], plans: dict[str, Plan]) -> Profiles:
    found: Profiles = {}
    for path in paths:
        try:
            profile = json.loads(path.read_bytes())
            for bucket in profile["buckets"]:
                kernels = [(kernel["node"], kernel["kernel"], float(kernel["us"])) for kernel in bucket["kernels"]]
                numbers = {name: float(bucket[name]) for name in ("tokens", "start", "step_us")}
                if not all(0 <= value < math.inf for value in [*numbers.values(), *(us for *_, us in kernels)]):
                    raise ValueError("a time is negative or not finite")
                planned = plans[profile["target"]]["buckets"] if profile["target"] in plans else []
                launches = [launch for b in planned if b["tokens"] == bucket["bucket"] for launch in b["launches"]]
                if not kernels or {k[:2] for k in kernels} - {(it.get("node"), it["kernel"]) for it in launches}:
                    raise BuildError(f"{path} is the profile of another artifact. Measure this one.")
                found[profile["target"], bucket["bucket"]] = numbers | {"kernels": kernels}
        except (ValueError, LookupError, TypeError, RecursionError):
            raise BuildError(f"{path} is not a profile. `tsrun bench ARTIFACT --profile` prints one.") from None
    return found


def kernel_rows(plan: Plan, bucket: Bucket, facts: Any, profile: Any) -> list[dict[str, Any]]:
    """Launches that are no part of the graph, such as a GPU's sampler, have only a measured time."""
    by_node: dict[int, float] = {}
    others: dict[str, list[float]] = defaultdict(list)
    for node, symbol, us in profile["kernels"] if profile else ():
        if node is None:
            others[plan["kernels"][symbol]["name"]].append(us)
        else:
            by_node[node] = us
    rows: list[dict[str, Any]] = [] if facts else [dict(choice) for choice in bucket["choices"]]
    for kernel in facts["kernels"] if facts else ():
        times = [by_node[node] for node in kernel["nodes"] if node in by_node]
        row = kernel | {"count": len(kernel["nodes"]), "roofline_us": max(kernel["memory_us"], kernel["compute_us"])}
        rows.append(row | ({"measured_us": statistics.mean(times)} if times else {}))
    return rows + [
        {"problem": name, "count": len(us), "measured_us": statistics.mean(us)} for name, us in others.items()
    ]


def _labels(points: list[dict[str, Any]], width: float, height: float) -> dict[tuple[float, float], list[int]]:
    """Points that nearly cover each other share a label."""
    labels: dict[tuple[float, float], list[int]] = {}
    for point in sorted(points, key=lambda point: -point["x"]):
        x, y = point["x"], point.get("measured", point["predicted"])
        near = (place for place in labels if abs(place[0] - x) < width and abs(place[1] - y) < height)
        labels.setdefault(next(near, (x, y)), []).append(point["number"])
    return labels


def roofline(rows: list[dict[str, Any]], bandwidth: float, peaks: dict[str, float]) -> dict[str, Any] | None:
    """All in powers of ten: x is operations a byte, and y operations a second."""
    points = [
        {"number": number, "problem": row["problem"], "x": math.log10(row["operations"] / row["bytes"])}
        | {
            name: math.log10(1e6 * row["operations"] / row[f"{name}_us"])
            for name in ("predicted", "measured")
            if row.get(f"{name}_us")
        }
        for number, row in enumerate(rows, 1)
        if row.get("operations") and row["bytes"]
    ]
    if not points:
        return None
    slope, roofs = math.log10(bandwidth), defaultdict(list)
    for name, rate in peaks.items():
        roofs[math.log10(rate)].append(name)
    xs = [point["x"] for point in points] + [roof - slope for roof in roofs]
    ys = [point[name] for point in points for name in ("predicted", "measured") if name in point] + list(roofs)
    x, y = (math.floor(min(xs) - 0.1), math.ceil(max(xs) + 0.3)), (math.floor(min(ys) - 0.5), max(ys) + 0.25)
    return {
        "points": points,
        "labels": _labels(points, (x[1] - x[0]) / 25, (y[1] - y[0]) / 25),
        "slope": slope,
        "roofs": roofs,
        "x": x,
        "y": y,
    }
