"""One CPU artifact as it gets used: odd lengths, options, interfaces and busy cores. Run it on an idle machine."""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from engines import ENGINES, THREADS, Tsrun
from measure import TSRUN, WITH_BYTECODE, interleaved, prompt, report
from serve import serving

import tsrun

COUNT = 64
NOTES = {"type": "array", "minItems": COUNT, "items": {"type": "object", "additionalProperties": {"type": "string"}}}
OPTIONS = {
    "greedy": {},
    "temperature": {"temperature": 1},
    "top-p": {"temperature": 1, "top_p": 0.95},
    "top-k, top-p, penalty": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    "logprobs": {"logprobs": 5},
    "schema": {"json_schema": NOTES, "ignore_eos": False},
    "schema, top-p": {"json_schema": NOTES, "ignore_eos": False, "temperature": 1, "top_p": 0.95},
}


def _compare(engines, title, length, rounds):
    runs = interleaved({name: partial(e.time, prompt(length), 16) for name, e in engines.items()}, rounds)
    for index, part in enumerate(("first token", "later token")):
        report(f"{title}: {part}, ms", {name: [run[index] for run in each] for name, each in runs.items()}, 1e3)


def _engines(given):
    peers = (peer.split("=", 1) for peer in given.peer)
    return {"tsrun": Tsrun(given.artifact)} | {f"{n} {Path(path).name[:14]}": ENGINES[n](path) for n, path in peers}


def lengths(given):
    engines = _engines(given)
    for length in given.prompts:
        _compare(engines, f"Prompt of {length}", length, given.rounds)


@contextmanager
def _hogs(count):
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def busy(given):
    engines = _engines(given)
    for count in sorted({0, 1, THREADS}):
        with _hogs(count):
            _compare(engines, f"Prompt of 128 beside {count} busy processes", 128, given.rounds)


def options(given):
    def seconds(streams, settings):
        settings = {"max_tokens": COUNT, "temperature": 0, "top_k": 0, "top_p": 1, "ignore_eos": True} | settings
        sequences = [model.request(prompt(1), {"repetition_penalty": 1} | settings).sequence for _ in range(streams)]
        start = time.perf_counter()
        for sequence in sequences:
            model.engine.add(sequence)
        tokens = sum(1 for sequence in sequences for _ in model.engine.tokens(sequence))
        return (time.perf_counter() - start) / tokens

    with tsrun.load(given.artifact, prefix_cache=False, speculate=False) as model:
        for streams in (1, 17):
            cases = {name: partial(seconds, streams, settings) for name, settings in OPTIONS.items()}
            report(f"{streams} streams, ms a token", interleaved(cases, given.rounds), 1e3)


def interfaces(given):
    """Whole requests. The command's time includes its start and its end."""
    settings = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True, "speculate": False, "prefix_cache": False}

    def timed(action):
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    server_options = SimpleNamespace(artifact=given.artifact, threads=THREADS, max_memory=None)
    with serving(server_options) as server, tsrun.load(given.artifact) as model:
        for length in given.prompts:
            text = " the" * length
            command = [*TSRUN, "generate", given.artifact, text, "--raw", "--no-speculate", "--temperature", "0"]
            command += ["--max-tokens", str(COUNT)]
            actions = {
                "Python": partial(model.generate, text, **settings),
                "HTTP": partial(server.one, COUNT, prompt=text, prefix_cache=False),
                "command": partial(subprocess.run, command, capture_output=True, check=True, env=WITH_BYTECODE),
                "load and close": lambda: tsrun.load(given.artifact).close(),
            }
            cases = {name: partial(timed, action) for name, action in actions.items()}
            report(f"{length} tokens in and {COUNT} out, ms", interleaved(cases, given.rounds), 1e3)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (lengths, busy, options, interfaces)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--peer", action="append", default=[], metavar="ENGINE=PATH", help=", ".join(ENGINES))
    parser.add_argument("--prompts", nargs="+", type=int, default=[1, 37, 1000])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name](arguments)
