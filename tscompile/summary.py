"""What `tscompile inspect` says of an artifact."""

from collections import Counter
from pathlib import Path
from typing import Any

from tsrun.artifact import Artifact
from tsrun.schema import Bucket, Plan


def _bucket(plan: Plan, bucket: Bucket) -> dict[str, Any]:
    counts = Counter(launch["kernel"] for launch in bucket["launches"])
    kernels = [
        {"name": plan["kernels"][symbol]["name"], "schedule": plan["kernels"][symbol]["schedule"], "launches": count}
        for symbol, count in counts.items()
    ]
    return {"tokens": bucket["tokens"], "arena_bytes": bucket["arena_bytes"], "kernels": kernels}


def summarise(path: Path) -> dict[str, Any]:
    with Artifact(path) as artifact:
        manifest, targets = artifact.manifest, []
        for target in manifest["targets"]:
            plan = artifact.plan(target)
            targets.append(
                {
                    **{key: value for key, value in target.items() if key != "plan"},
                    "weight_bytes": sum(weight["bytes"] for weight in plan["weights"].values()),
                    "weight_dtypes": sorted({weight["dtype"] for weight in plan["weights"].values()}),
                    "kv_bytes_per_token": plan["page_bytes"] // plan["page_tokens"],
                    "page_tokens": plan["page_tokens"],
                    "buckets": [_bucket(plan, bucket) for bucket in plan["buckets"]],
                }
            )
        model = {key: value for key, value in manifest["model"].items() if key != "chat"}
        model["chat_template"] = manifest["model"]["chat"]["template"] is not None
        about = {key: value for key, value in manifest.items() if key in ("format", "tools", "options")}
        return {**about, "bytes": artifact.size, "model": model, "targets": targets}


def as_text(summary: dict[str, Any]) -> str:
    model = summary["model"]
    lines = [
        f"{model['name']}: {model['family']}, {model['parameters']:,} parameters"
        + ", RANDOM WEIGHTS" * model["random_weights"],
        f"context {model['max_context']:,}, vocabulary {model['vocabulary']:,}, "
        f"{'a' if model['chat_template'] else 'no'} chat template",
        f"format {summary['format']}, {summary['bytes'] / 1e6:,.1f} MB, built with "
        + ", ".join(f"{tool} {number}" for tool, number in summary["tools"].items()),
    ]
    for target in summary["targets"]:
        lines += [
            "",
            f"target {target['name']} ({target['checked']})",
            f"  weights {target['weight_bytes'] / 1e6:,.1f} MB",
            f"  KV cache {target['kv_bytes_per_token']:,} bytes a token, in pages of {target['page_tokens']}",
        ]
        for bucket in target["buckets"]:
            lines.append(f"  bucket {bucket['tokens']}: {bucket['arena_bytes'] / 1e6:,.1f} MB of activations")
            lines += [f"    {k['launches']:4} x {k['name']:40} {k['schedule']}".rstrip() for k in bucket["kernels"]]
    return "\n".join(lines)
