"""tsrun beside its peers on the CPU. Run it on an idle machine, and read the ratios.

Any other option, such as --quant int4, goes to `tscompile build`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from engines import ENGINES
from measure import TSCOMPILE, command_start, engine_start, interleaved, prompt, read_bandwidth, report


def build(model, artifact, cache, options):
    start = time.perf_counter()
    command, environment = (
        [*TSCOMPILE, "build", model, "-o", artifact, *options],
        os.environ | {"TSCOMPILE_CACHE": cache},
    )
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def peak_megabytes(artifact):
    """The resident memory of a process that generates 1,024 tokens."""
    program = "import sys, tsrun; tsrun.load(sys.argv[1]).generate('Hello', max_tokens=1024, ignore_eos=True)"
    status = subprocess.check_output(
        [sys.executable, "-c", f"{program}; print(open('/proc/self/status').read())", artifact]
    )
    return int(status.split(b"VmHWM:")[1].split()[0]) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", action="append", default=[], metavar="ENGINE=PATH", help=", ".join(ENGINES))
    parser.add_argument("--artifact", help="time this one, and build nothing")
    parser.add_argument("--rounds", type=int, default=7)
    options, build_options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        artifact = options.artifact or f"{folder}/model.tsa"
        if not options.artifact:
            cold, warm = (build(options.model, artifact, f"{folder}/cache", build_options) for _ in range(2))
            print(f"build: {cold:.1f} s with a cold kernel cache, {warm:.1f} s with a warm one")
        print(f"artifact: {Path(artifact).stat().st_size / 1e6:.1f} MB, peak RSS {peak_megabytes(artifact):.0f} MB")
        places = {"tsrun": ("tsrun", artifact)}
        for name, path in (peer.split("=", 1) for peer in options.peer):
            places[f"{name} {Path(path).name[:14]}"] = (name, path)

        starts = {"tsrun generate, with chat": partial(command_start, artifact)}
        starts |= {label: partial(engine_start, *place) for label, place in places.items()}
        report("process start to first token, s", interleaved(starts, options.rounds))

        engines = {label: ENGINES[name](path) for label, (name, path) in places.items()}
        cases = {label: lambda e=engine: 512 / e.time(prompt(512), 0)[0] for label, engine in engines.items()}
        report("prefill of 512 tokens, tokens/s", interleaved(cases, options.rounds))
        bandwidth = read_bandwidth(size := engines["tsrun"].model.engine.device.weight_bytes)
        for context in (1, 2048):
            cases = {
                label: lambda e=engine, n=context: 1 / e.time(prompt(n), 48)[1] for label, engine in engines.items()
            }
            cases["reading the weights alone"] = lambda: bandwidth() / size
            report(f"decode after {context} tokens, tokens/s", interleaved(cases, options.rounds))


if __name__ == "__main__":
    main()
