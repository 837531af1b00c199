"""The `tscompile` command."""

import json
import logging
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import tscompile
from tscompile import summary
from tscompile.targets import TARGETS, host
from tsrun import Error, console
from tsrun.artifact import Artifact

app = Typer(
    help="Compile a language model ahead of time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

SCHEDULES = Path("schedules.json")

ModelName = Annotated[str, Argument(help="A folder, a weights file, or [modelscope:]owner/name[/file] on a hub.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a model on a hub.")]
Lora = Annotated[str | None, Option(help="A PEFT LoRA adapter for the model: a folder or a Hub id.")]
ArtifactPath = Annotated[Path, Argument(help="A .tsa file.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@app.command()
def build(
    model: ModelName,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: the model's name, with .tsa.")] = None,
    target: Annotated[list[str] | None, Option(help="See `tscompile targets`. Repeatable. Default: host.")] = None,
    revision: Revision = None,
    lora: Lora = None,
    quant: Annotated[str | None, Option(help="Quantize the weights: int8, int4 or fp8.")] = None,
    kv_dtype: Annotated[str | None, Option(help="Quantize the KV cache: int8.")] = None,
    bits: Annotated[float | None, Option(help="With --quant: the mean bits a weight to aim for.")] = None,
    calibration: Annotated[Path | None, Option(help="With --quant: a UTF-8 text file to calibrate on.")] = None,
    no_calibration: Annotated[bool, Option("--no-calibration", help="With --quant: plain rounding.")] = False,
    max_context: Annotated[int | None, Option(help="The most tokens in a sequence. Default: the model's.")] = None,
    fusion_depth: Annotated[int | None, Option(help="The most operations to fuse in a row; 0 is none.")] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="For benchmarks; needs only config.json.")] = False,
    schedules: Annotated[Path | None, Option(help="A file from `tscompile tune`.")] = None,
    dump_ir: Annotated[Path | None, Option(help="Write the graph after each pass into this folder.")] = None,
) -> None:
    """Compile a model into an artifact."""
    optional: dict[str, Any] = {"quant": quant, "kv_dtype": kv_dtype, "bits": bits, "calibration": calibration}
    optional |= {"calibrate": False if no_calibration else None, "revision": revision, "lora": lora}
    path = tscompile.build(
        model,
        output,
        targets=target or ["host"],
        max_context=max_context,
        fusion_depth=fusion_depth,
        random_weights=random_weights,
        schedules=schedules,
        dump_ir=dump_ir,
        progress=True,
        **{name: value for name, value in optional.items() if value is not None},
    )
    print(path)


@app.command()
def targets(as_json: AsJson = False) -> None:
    """List the chips that a model can be compiled for."""
    here = host()
    rows = [
        {"name": t.name, "backend": t.backend, "summary": t.summary, "checked": t.checked, "requires": t.requires}
        | {"evidence": t.evidence, "host": t is here}
        for t in TARGETS.values()
    ]
    lines = (f"{t.name + ' (host)' * (t is here):26} {t.checked:16} {t.summary}" for t in TARGETS.values())
    print(json.dumps(rows, indent=2) if as_json else "\n".join(lines))


@app.command()
def inspect(
    artifact: ArtifactPath,
    check: Annotated[bool, Option("--check", help="First check every member, weights too, against its hash.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show an artifact's model, targets, memory and kernels."""
    if check:
        with Artifact(artifact) as opened:
            opened.check()
            print(f"All {len(opened.manifest['sha256'])} members match their hashes.", file=sys.stderr)
    about = summary.summarise(artifact)
    print(json.dumps(about, indent=2) if as_json else summary.as_text(about))


@app.command()
def verify(
    artifact: ArtifactPath,
    against: Annotated[str, Option(help="The model that the artifact was built from.")],
    revision: Revision = None,
    lora: Lora = None,
    text: Annotated[Path | None, Option(help="A UTF-8 file. Default: a built-in sample, repeated.")] = None,
    tokens: Annotated[int, Option(min=1, help="The most tokens to compare.")] = 768,
    max_kl: Annotated[float | None, Option(help="Fail past this mean KL. Default: by device and format.")] = None,
    emulate: Annotated[bool, Option("--emulate", help="Run a GPU target in Triton's interpreter (slow).")] = False,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N or a target's name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare an artifact's logits with those of transformers in fp32, or of onnxruntime for an ONNX model."""
    from tscompile.verify import verify as run

    target, usual, results = run(artifact, against, text, tokens, emulate, device, revision, lora)
    limit = usual if max_kl is None else max_kl
    worst = max(result.mean_kl for result in results.values())
    if as_json:
        paths = {name: asdict(result) for name, result in results.items()}
        print(json.dumps({"target": target, "emulated": emulate, "max_kl": limit, "passed": worst <= limit} | paths))
    else:
        print(f"target {target}{', run from source in the Triton interpreter' * emulate}")
        for name, r in results.items():
            print(
                f"{name:16}{r.positions:6} positions  mean KL {r.mean_kl:.2e}  max {r.max_kl:.2e}  top-1 {r.top1:.1%}"
            )
    if not worst <= limit:
        raise Error(f"mean KL is {worst:.2e}, past the limit of {limit}. Check that --against names the same model.")


@app.command()
def tune(
    model: ModelName,
    target: Annotated[str, Option(help="A GPU target that this machine has.")],
    output: Annotated[Path, Option("--output", "-o", help="Schedules are added to this file.")] = SCHEDULES,
    quant: Annotated[str | None, Option(help="Tune for this weight format: int8, int4 or fp8.")] = None,
    kv_dtype: Annotated[str | None, Option(help="Tune for an int8 KV cache.")] = None,
    bucket: Annotated[list[int] | None, Option(help="Tune only this token bucket. Repeatable.")] = None,
    seconds: Annotated[float, Option(min=0, help="Stop measuring after this long.")] = 600,
) -> None:
    """Measure schedules on the GPU, for `build --schedules`."""
    from tscompile.tune import tune as run

    run(model, target, output, bucket or [], seconds, quant=quant, kv_dtype=kv_dtype)
    print(output)


def main() -> None:
    log = logging.getLogger("tscompile")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that a half-written file is removed
    console.run(app)
