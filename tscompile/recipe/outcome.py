"""A recipe's result as files for CI: JSON, and a summary in Markdown."""

import json
import math
import re
from pathlib import Path
from typing import Any

RESULT, SUMMARY = "result.json", "summary.md"
METHODS = {"run": "run", "weights": "stored weights"}
REMEDIES = {"max_kl": "Use more bits, or raise the limit.", "max_mb": "Use fewer bits, or raise the limit."}


def _text(value: object) -> str:
    """A code span, in which a checkpoint's words can be neither markup nor a link."""
    return "`" + re.sub(r"[`|\s]+", " ", str(value)) + "`" if value else ""


def _against(gate: dict[str, Any], style: str) -> str:
    value = "not finite" if gate["value"] is None else format(gate["value"], style)
    return f"{value} ≤ {gate['limit']:g}" if gate["passed"] else f"**{value} > {gate['limit']:g}**"


def _row(build: dict[str, Any]) -> list[str]:
    gates = build["gates"]
    sizes = [_against(gate, ".1f") for gate in gates if gate["gate"] == "max_mb"]
    return [
        _text(build["name"]),
        f"**{build['status']}**" if build["status"] in ("failed", "rejected") else build["status"],
        _text((build["revision"] or "")[:12]),
        _text(build["licence"]),
        sizes[0] if sizes else f"{build['artifact']['bytes'] / 1e6:.1f}" if build["artifact"] else "",
        "; ".join(f"{_against(gate, '.2g')} ({METHODS[gate['method']]})" for gate in gates if "method" in gate),
        ", ".join(f"{package['format']} for {package['machine']}" for package in build["packages"]),
    ]


def as_markdown(result: dict[str, Any]) -> str:
    header = ["artifact", "status", "revision", "licence", "MB", "mean KL", "packages"]
    rows = [header, ["---"] * len(header), *map(_row, result["builds"])]
    errors = [f"- {_text(build['name'])}: {_text(build['error'])}" for build in result["builds"] if build["error"]]
    lines = [f"## tscompile: {'passed' if result['passed'] else 'failed'}", ""]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows), *[""] * bool(errors), *errors]) + "\n"


def causes(build: dict[str, Any]) -> list[str]:
    """Why a build did not pass."""
    missed = [
        f"{gate['value'] or math.inf:.4g} is past its {gate['gate']} of {gate['limit']:g}. {REMEDIES[gate['gate']]}"
        for gate in build["gates"]
        if not gate["passed"]
    ]
    return [build["error"]] if build["error"] else missed


def clear(folder: Path) -> None:
    """A run that stops early must not leave an earlier run's verdict."""
    for name in (RESULT, SUMMARY):
        (folder / name).unlink(missing_ok=True)


def write(result: dict[str, Any], folder: Path) -> None:
    (folder / RESULT).write_text(json.dumps(result, indent=2) + "\n", "utf-8")
    (folder / SUMMARY).write_text(as_markdown(result), "utf-8")
