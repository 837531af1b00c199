"""The `tsrun` command."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import tsrun
from tsrun import console
from tsrun.sampling import RANGES

if TYPE_CHECKING:
    from tsrun.model import Generation

app = console.new_app("Run a model that tscompile built.")

ArtifactPath = Annotated[Path, Argument(help="A .tsa file.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or a target's name. Default: the first that runs here.")]
Threads = Annotated[int | None, Option(help="CPU threads. Default: one a core.")]
System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int | None, Option(help="The most tokens to generate. Default: until the context is full.")]
Stop = Annotated[list[str] | None, Option(help="End before this text. Repeatable.")]
SAMPLING = "Sampling (the checkpoint's own settings by default)"
Number = Annotated[float | None, Option(rich_help_panel=SAMPLING)]
Whole = Annotated[int | None, Option(rich_help_panel=SAMPLING)]


def _options(context: Context) -> Any:
    return {name: context.params[name] for name in (*RANGES, "max_tokens", "seed", "stop")}


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _show(pieces: "Iterable[Generation]") -> str:
    text = []
    try:
        for piece in pieces:
            print(piece.text, end="", flush=True)
            text.append(piece.text)
    finally:
        print()
    return "".join(text)


@app.command()
def generate(
    context: Context,
    artifact: ArtifactPath,
    prompt: Annotated[str, Argument(help="The text, or - to read it from standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: System = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    temperature: Number = None,
    top_k: Whole = None,
    top_p: Number = None,
    min_p: Number = None,
    repetition_penalty: Number = None,
    presence_penalty: Number = None,
    frequency_penalty: Number = None,
    seed: Whole = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Answer one prompt."""
    if raw and system is not None:
        raise tsrun.RequestError("--system needs the chat template, which --raw turns off. Give only one of them.")
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    model = tsrun.load(artifact, device=device, threads=threads)
    _show(model.stream(text if raw else [*_opening(system), {"role": "user", "content": text}], **_options(context)))


@app.command()
def chat(
    context: Context,
    artifact: ArtifactPath,
    system: System = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    temperature: Number = None,
    top_k: Whole = None,
    top_p: Number = None,
    min_p: Number = None,
    repetition_penalty: Number = None,
    presence_penalty: Number = None,
    frequency_penalty: Number = None,
    seed: Whole = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Talk to the model, one line a turn. /clear starts again; /exit or Ctrl-D ends."""
    model = tsrun.load(artifact, device=device, threads=threads)
    model.sequence([{"role": "user", "content": "?"}], _options(context))  # refuses before anything is typed
    messages, interactive = _opening(system), sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives `input` line editing)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/clear":
            messages = _opening(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _show(model.stream(asked, **_options(context)))}]
            except (tsrun.RequestError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"{str(error) or 'Interrupted.'} That turn was dropped; /clear starts again.", file=sys.stderr)


@app.command()
def bench(
    artifact: ArtifactPath,
    prompt_tokens: Annotated[int, Option(min=1)] = 512,
    gen_tokens: Annotated[int, Option(min=1)] = 128,
    batch: Annotated[int, Option(min=1, help="Sequences at once.")] = 1,
    repeats: Annotated[int, Option(min=1)] = 3,
    as_json: Annotated[bool, Option("--json")] = False,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Time prefill and decode on random tokens."""
    from tsrun.bench import bench as measure

    result = measure(tsrun.load(artifact, device=device, threads=threads), prompt_tokens, gen_tokens, batch, repeats)
    report = (
        "target {target}, batch {batch}\n"
        "prefill {prompt_tokens} tokens: {prefill_ms:.2f} ms, {prefill_tokens_per_s:,.0f} tokens/s\n"
        "decode {gen_tokens} tokens: {decode_ms_per_token:.3f} ms each, {decode_tokens_per_s:,.1f} tokens/s"
    )
    print(json.dumps(result) if as_json else report.format(**result))


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread a core, and tsrun uses no BLAS
    console.run(app)
