"""What `tscompile inspect` says of an artifact."""

from pathlib import Path
from typing import Any

from tsrun.artifact import Artifact


def summarise(path: Path) -> dict[str, Any]:
    with Artifact(path) as artifact:
        manifest, targets = artifact.manifest, []
        for target in manifest["targets"]:
            plan = artifact.plan(target)
            targets.append(
                {
                    **{key: value for key, value in target.items() if key not in ("plan", "graph", "report")},
                    "weight_bytes": sum(weight["bytes"] for weight in plan["weights"].values()),
                    "weights": {w["name"]: w["type"] for w in reversed(plan["weights"].values())},
                    "kv_bytes_per_token": plan["page_bytes"] // plan["page_tokens"],
                    "state_bytes_per_sequence": plan["page_bytes"] * plan.get("state_pages", 0),
                    "page_tokens": plan["page_tokens"],
                    "buckets": [
                        {key: value for key, value in bucket.items() if key in ("tokens", "arena_bytes", "choices")}
                        for bucket in plan["buckets"]
                    ],
                }
            )
        model = {key: value for key, value in manifest["model"].items() if key != "chat"}
        model["chat_template"] = manifest["model"]["chat"]["template"] is not None
        about = {key: value for key, value in manifest.items() if key in ("format", "tools", "options", "sources")}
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
    if ranks := summary["options"].get("tp"):
        lines.append(f"{ranks} ranks; the sizes below are for each")
    if draft := summary["options"].get("draft"):
        lines.append(f"drafts with {draft}")
    if budget := summary["options"].get("sparse_attention"):
        lines.append(f"sparse attention over {budget:,} tokens")
    for role, source in summary.get("sources", {}).items():
        place = " at ".join(filter(None, (source["repository"], source["revision"]))) or "a folder"
        lines.append(f"{role} from {place}, licence {source['licence'] or 'not declared'}")
    for target in summary["targets"]:
        lines += [
            "",
            f"target {target['name']} ({target['checked']})",
            f"  weights {target['weight_bytes'] / 1e6:,.1f} MB",
            f"  KV cache {target['kv_bytes_per_token']:,} bytes a token, in pages of {target['page_tokens']}",
        ]
        if state := target["state_bytes_per_sequence"]:
            lines.append(f"  recurrent state {state / 1e6:,.1f} MB a sequence, and as much for each snapshot")
        for bucket in target["buckets"]:
            predicted = sum(choice["count"] * choice["predicted_us"] for choice in bucket["choices"]) / 1e3
            arena = bucket["arena_bytes"] / 1e6
            lines.append(f"  bucket {bucket['tokens']}: {arena:,.1f} MB of activations, predicted {predicted:,.2f} ms")
            for choice in bucket["choices"]:
                lines.append("    {count:3} x {predicted_us:8.1f} us  {problem}: {schedule}".format(**choice))
    return "\n".join(lines)
