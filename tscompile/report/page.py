"""One HTML page about an artifact, with no scripts and nothing to fetch."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import jinja2

from tscompile.outputs import check_output, replacing
from tscompile.report import tensors, timing
from tsrun.artifact import Artifact
from tsrun.schema import Plan, TargetEntry


def quantity(value: float, unit: str = "") -> str:
    prefix = next((power for power in range(5, 0, -1) if value >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{value / 1000**prefix:.3g} {['', *'kMGTP'][prefix]}{unit}".strip()


def duration(us: float) -> str:
    return f"{us:.1f} µs" if us < 1000 else f"{us / 1000:,.2f} ms"


def hue(name: str) -> int:
    """The same for a buffer in every layer."""
    return zlib.crc32(re.sub(r"\d", "", name).encode()) % 360


def _target(artifact: Artifact, target: TargetEntry, plan: Plan, profiles: timing.Profiles) -> dict[str, Any]:
    report = json.loads(artifact.read(target["report"])) if "report" in target else None
    buckets = []
    for bucket in plan["buckets"]:
        facts = report and next((facts for facts in report["buckets"] if facts["tokens"] == bucket["tokens"]), None)
        profile = profiles.get((target["name"], bucket["tokens"]))
        rows = timing.kernel_rows(plan, bucket, facts, profile)
        chart = report and timing.roofline(rows, report["bandwidth"], report["operations"])
        totals = {
            name: sum(row["count"] * row.get(f"{name}_us", 0) for row in rows)
            for name in ("roofline", "predicted", "measured")
        }
        buckets.append({**bucket, "facts": facts, "profile": profile, "rows": rows, "chart": chart, "totals": totals})
    return {**target, "plan": plan, "report": report, "buckets": buckets, "tensors": tensors.grid(plan)}


def write_page(path: Path, output: Path, profiles: list[Path]) -> None:
    check_output(output, ".html", ".htm")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tscompile.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"quantity": quantity, "duration": duration, "hue": hue, "short_name": tensors.short_name}
    with Artifact(path) as artifact:
        manifest = artifact.manifest
        plans = {target["name"]: artifact.plan(target) for target in manifest["targets"]}
        measured = timing.read_profiles(profiles, plans)
        targets = [_target(artifact, target, plans[target["name"]], measured) for target in manifest["targets"]]
        page = environment.get_template("page.html.j2").render(manifest, targets=targets, size=artifact.size)
    with replacing(output) as file:
        file.write(page.encode(errors="replace"))
