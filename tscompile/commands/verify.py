"""`tscompile verify`."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from tscompile.commands.options import TOKENS, ArtifactPath, AsJson, Lora, Revision
from tsrun import Error


def verify(
    artifact: ArtifactPath,
    against: Annotated[str, Option(help="The model that the artifact was built from.")],
    revision: Revision = None,
    lora: Lora = None,
    text: Annotated[Path | None, Option(help="A UTF-8 file. Default: a built-in sample, repeated.")] = None,
    tokens: Annotated[int, Option(min=1, help="The most tokens to compare.")] = TOKENS,
    max_kl: Annotated[float | None, Option(help="Fail past this mean KL. Default: by device and format.")] = None,
    emulate: Annotated[bool, Option("--emulate", help="Run on a stand-in for the target's chip (slow).")] = False,
    weights: Annotated[bool, Option("--weights", help="Evaluate the stored weights; needs no device.")] = False,
    device: Annotated[str | None, Option(help="cpu, cuda[:N], hip[:N] or a target.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare an artifact's logits with those of transformers in fp32, or of onnxruntime for an ONNX model."""
    from tscompile.evaluation import verify_weights
    from tscompile.verify import verify as run

    if weights and emulate:
        raise Error("--weights runs no code, and --emulate runs all of it. Give only one of them.")
    if weights:
        verdict = verify_weights(artifact, against, text, tokens, device, revision, lora)
    else:
        verdict = run(artifact, against, text, tokens, emulate, device, revision, lora)
    limit, results = verdict.max_kl if max_kl is None else max_kl, verdict.paths
    worst = max(result.mean_kl for result in results.values())
    if as_json:
        paths = {  # JSON has no infinity
            name: {key: value if math.isfinite(value) else None for key, value in asdict(result).items()}
            for name, result in results.items()
        }
        about = {"target": verdict.target, "emulated": emulate, "executed": verdict.executed}
        print(json.dumps(about | {"max_kl": limit, "passed": worst <= limit} | paths))
    else:
        print(f"target {verdict.target}. Executed: {verdict.executed}.")
        for name, r in results.items():
            print(
                f"{name:16}{r.positions:6} positions  mean KL {r.mean_kl:.2e}  max {r.max_kl:.2e}  top-1 {r.top1:.1%}"
            )
    if not worst <= limit:
        raise Error(f"mean KL is {worst:.2e}, past the limit of {limit}. Check that --against names the same model.")
