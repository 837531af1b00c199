"""The `tsrun` command. It uses argparse, as importing typer would be a third of the time to the first token."""

import json
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import tsrun
from tsrun import console
from tsrun.ranks import follow_unless_first
from tsrun.sampling import RANGES
from tsrun.server.settings import Settings

if TYPE_CHECKING:
    from tsrun.model import Model
    from tsrun.reply import Generation


def _load(given: Namespace) -> "Model":
    names = ("device", "threads", "max_memory", "host_cache", "prefix_cache", "speculate")
    return tsrun.load(given.artifact, **{name: getattr(given, name) for name in names})


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMGT])I?B?)?", text.upper())):
        raise ArgumentTypeError("give bytes, or a size such as 512M or 1.5G")
    return int(float(found[1]) * (1 << 10 * " KMGT".index(found[2] or " ")))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError("give a whole number, 0 or more")
    return int(text)


def _options(given: Namespace) -> Any:
    return {name: getattr(given, name) for name in (*RANGES, "max_tokens", "seed", "stop")}


def _opening(given: Namespace) -> list[dict[str, Any]]:
    return [] if given.system is None else [{"role": "system", "content": given.system}]


def _show(pieces: "Iterable[Generation]") -> str:
    text = []
    try:
        for piece in pieces:
            print(piece.reasoning, end="", file=sys.stderr, flush=True)
            print(piece.text, end="", flush=True)
            text.append(piece.text)
    finally:
        print()
    return "".join(text)


def generate(given: Namespace) -> None:
    """Answer one prompt."""
    if given.raw and given.system is not None:
        raise tsrun.RequestError("--system needs the chat template, which --raw turns off. Give only one of them.")
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if given.prompt == "-" else given.prompt
    prompt = text if given.raw else [*_opening(given), {"role": "user", "content": text}]
    with _load(given) as model:
        _show(model.stream(prompt, **_options(given)))


def chat(given: Namespace) -> None:
    """Talk to the model, one line a turn. /clear starts again; /exit or Ctrl-D ends."""
    model, options = _load(given), _options(given)
    model.request([{"role": "user", "content": "?"}], options)  # refuses before anything is typed
    messages, interactive = _opening(given), sys.stdin.isatty()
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
            messages = _opening(given)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _show(model.stream(asked, **options))}]
            except (tsrun.RequestError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"{str(error) or 'Interrupted.'} That turn was dropped; /clear starts again.", file=sys.stderr)


def serve(given: Namespace) -> None:
    """Serve OpenAI's API over HTTP."""
    from tsrun.server.process import serve as run

    if given.api_key == "":
        raise tsrun.RequestError("the API key is empty. Give one, or leave out --api-key and TSRUN_API_KEY.")
    run(lambda: _load(given), Settings(*(getattr(given, name) for name in Settings._fields)))


def bench(given: Namespace) -> None:
    """Time prefill and decode on random tokens."""
    from tsrun.bench import bench as measure
    from tsrun.profiling import profile

    with _load(given) as model:
        if given.profile:
            print(json.dumps(profile(model)))
            return
        result = measure(model, given.prompt_tokens, given.gen_tokens, given.batch, given.repeats)
    report = (
        "target {target}, batch {batch}\n"
        "prefill {prompt_tokens} tokens: {prefill_ms:.2f} ms, {prefill_tokens_per_s:,.0f} tokens/s\n"
        "decode {gen_tokens} tokens: {decode_ms_per_token:.3f} ms each, {decode_tokens_per_s:,.1f} tokens/s"
    )
    print(json.dumps(result) if given.json else report.format(**result))


def check(given: Namespace) -> None:
    """Check that this machine computes what the build expected."""
    from dataclasses import asdict

    from tsrun.artifact import Artifact
    from tsrun.check import check as replay

    with _load(given) as model, Artifact(given.artifact) as artifact:
        report = replay(model, artifact)
        errors = {tokens: error if error < float("inf") else None for tokens, error in report.errors.items()}
        print(json.dumps(asdict(report) | {"errors": errors, "passed": report.passed}) if given.json else report)
        if not report.passed:
            artifact.check()  # damage is the likelier cause, and has its own remedy
            raise tsrun.HardwareError(
                f"target {report.target} computes wrong results on this machine, and the file is intact. "
                "Use another target, and report this output with the names of the chip and its driver."
            )


def _add_generation_options(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: until the context is full")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; repeatable")
    sampling = parser.add_argument_group("sampling", "The checkpoint's own settings are the defaults.")
    for name, (low, high) in RANGES.items():
        kind = int if name == "top_k" else float
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=f"from {low} to {high}")
    sampling.add_argument("--seed", type=int, metavar="N", help="makes sampling repeat")


def _add_server_options(parser: ArgumentParser) -> None:
    parser.set_defaults(**Settings(api_key=os.environ.get("TSRUN_API_KEY"))._asdict())
    parser.add_argument("--host", help="the address to listen on; default: %(default)s")
    parser.add_argument("--port", type=_count, help="0 takes any free one; default: %(default)s")
    parser.add_argument("--api-key", metavar="KEY", help="what clients must send; default: $TSRUN_API_KEY, or none")
    parser.add_argument("--model-name", metavar="NAME", help="what clients ask for; default: the checkpoint's name")
    for name, kind, meaning in (
        ("--max-queue", _count, "requests that may wait beyond a full batch"),
        ("--max-body", _size, "bytes in a request"),
        ("--drain-seconds", _count, "time for requests to end after SIGTERM"),
    ):
        parser.add_argument(name, type=kind, metavar="N", help=f"{meaning}; default: %(default)s")


def _parser(artifact: str | None) -> ArgumentParser:
    root = ArgumentParser(prog="tsrun", description="Run a model that tscompile built.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[Namespace], None]) -> ArgumentParser:
        parser = commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        parser.set_defaults(command=function, artifact=artifact)
        if artifact is None:
            parser.add_argument("artifact", help="a .tsa file")
        parser.add_argument("--device", help="cpu, cuda[:N], hip[:N] or a target; default: the first that runs here")
        parser.add_argument("--threads", type=int, metavar="N", help="for a CPU target; default: one a core")
        parser.add_argument("--no-speculate", dest="speculate", action="store_false", help="verify no guessed tokens")
        memory = parser.add_argument_group("memory").add_argument
        memory("--max-memory", type=_size, metavar="SIZE", help="cap on weights, activations and KV cache, such as 8G")
        memory("--host-cache", type=_size, metavar="SIZE", help="host memory for pages evicted from a GPU; default: 4G")
        memory("--no-prefix-cache", dest="prefix_cache", action="store_false", help="compute every prompt in full")
        return parser

    parser = command(generate)
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    _add_generation_options(parser)
    _add_generation_options(command(chat))
    _add_server_options(command(serve))
    command(check).add_argument("--json", action="store_true", help="print JSON")
    parser = command(bench)
    for name, default in (("--prompt-tokens", 512), ("--gen-tokens", 128), ("--batch", 1), ("--repeats", 3)):
        parser.add_argument(name, type=int, default=default, metavar="N", help=f"default: {default}")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--profile", action="store_true", help="time each kernel instead, for `tscompile inspect`")
    return root


def main(artifact: str | None = None) -> None:
    """A package gives its own `artifact`, and its commands take none."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread a core, and tsrun uses no BLAS
    given = _parser(artifact).parse_args()
    console.run(lambda: follow_unless_first(given.artifact))
    console.run(lambda: given.command(given))
