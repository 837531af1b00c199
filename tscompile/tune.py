"""Measures candidate schedules on the attached GPU.

Kernels overlap their neighbours, so each candidate is timed inside a whole step, with the best found so far elsewhere.
"""

import itertools
import json
import logging
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tscompile import targets
from tscompile.assembly import write_artifact
from tscompile.compilation import Compilation
from tscompile.errors import BuildError
from tscompile.frontend import PathLike, read_source
from tscompile.ir.graph import Graph
from tscompile.ir.ops import expect
from tscompile.ir.schedule import Schedule
from tscompile.outputs import check_output, replacing
from tscompile.passes.candidates import candidates
from tscompile.passes.memory import plan_memory
from tscompile.passes.problems import problem_of
from tscompile.passes.schedule import choose_schedules, schedule_for
from tscompile.progress import bar
from tscompile.quant.options import Lossy
from tscompile.quant.store import Store
from tscompile.targets import Gpu
from tsrun import HardwareError, load
from tsrun.devices import driver_class
from tsrun.devices.gpu import GpuDevice
from tsrun.pages import Lease
from tsrun.sampling import Sampling
from tsrun.schema import Bucket
from tsrun.step import Output, Step

log = logging.getLogger("tscompile")

CONTEXT = 1088  # tokens ahead of a decoding step
WORTHWHILE = 0.998  # a candidate must beat the holder by more than noise


class Search:
    """The candidates for one bucket, and the best of them so far."""

    def __init__(self, compilation: Compilation, tokens: int, context: int) -> None:
        self._count = min(tokens, context)  # a table of positions ends with the context
        self._start = min(CONTEXT * (tokens <= targets.SMALL_STEP), context - self._count)
        self.compilation, self.tokens, self.target = compilation, tokens, expect(compilation.target, Gpu)
        self.graph: Graph = compilation.add_bucket(tokens)
        problems = dict.fromkeys(problem_of(self.graph, node, tokens) for node in self.graph.nodes)
        self.best = {str(problem): schedule_for(problem, self.target) for problem in problems}
        # The few output rows of a large step are too small a part of it to measure there.
        own = [problem for problem in problems if problem.rows == tokens]
        self.options = {str(problem): options for problem in own if (options := candidates(problem, self.target))}
        for row in itertools.zip_longest(*self.options.values()):  # so that the artifact holds every candidate
            bucket = self.lower({problem: option for problem, option in zip(self.options, row, strict=True) if option})
            compilation.buckets[-1]["arena_bytes"] = max(compilation.buckets[-1]["arena_bytes"], bucket["arena_bytes"])

    def lower(self, changes: dict[str, Schedule]) -> Bucket:
        graph = choose_schedules(self.graph, replace(self.target, schedules=self.best | changes), self.tokens)
        return self.compilation.backend.lower(plan_memory(graph, self.tokens), self.tokens)

    def _seconds(self, device: GpuDevice, bucket: Bucket) -> float:
        """For one step; infinite if a kernel does not fit the chip."""
        if any(
            device.plan["kernels"][launch["kernel"]]["shared"] > self.target.shared_bytes
            for launch in bucket["launches"]
        ):
            return float("inf")
        replay, repeats = device.record(bucket), 8 if self.tokens == 1 else 1
        times: list[float] = []
        while len(times) < 3 or sum(times) * repeats < 0.04:
            start = time.perf_counter()
            for _ in range(repeats):
                replay()
            device.driver.mark(0)()
            times.append((time.perf_counter() - start) / repeats)
        return statistics.median(times[1:])

    def _prepare(self, device: GpuDevice) -> None:
        """Leaves a step on the device for the replays to run."""
        start, count, step = self._start, self._count, Step(self.target.page_tokens)
        pages = list(range((start + count) // step.page_tokens + 1))
        state = list(range(len(pages), len(pages) + device.state_pages))
        stops = Lease(state=state).stops(start, start + count)
        step.add(random.Random(0).choices(range(device.vocabulary), k=count), start, pages, stops)
        step.outputs.append(Output(count - 1, 0, Sampling(), 0))
        device.commit_pages(len(pages) + len(state))
        device.submit(step)()

    def run(self, device: GpuDevice) -> Iterator[None]:
        """Tries every option once, yielding after each."""
        self._prepare(device)
        for problem, options in self.options.items():
            times = {}
            for option in options:
                times[option] = self._seconds(device, self.lower({problem: option}))
                log.debug(f"{problem}: {option}: {times[option] * 1e3:.4f} ms")
                yield
            finalists = [self.best[problem], *sorted(times, key=times.__getitem__)[:2]]
            buckets = [self.lower({problem: option}) for option in finalists]
            rounds = [[self._seconds(device, bucket) for bucket in buckets] for _ in range(2)]
            held, *others = map(statistics.mean, zip(*rounds, strict=True))
            if min(others) < held * WORTHWHILE:
                self.best[problem] = finalists[1 + others.index(min(others))]
            log.info(f"{problem}: {self.best[problem]} ({min(held, *others) * 1e3:.3f} ms a step)")


def tune(model: PathLike, target_name: str, output: Path, buckets: Sequence[int], seconds: float, **lossy: Any) -> None:
    """Adds what it finds to the schedules in `output`. Measuring stops after `seconds`."""
    target = targets.find(target_name)
    if not isinstance(target, Gpu):
        raise BuildError(f"{target.name} has no schedules to measure. Name a GPU target.")
    if unknown := set(buckets) - set(target.buckets):
        raise BuildError(f"{target.name} has no bucket {min(unknown)}. Choose from {target.buckets}.")
    found = targets.read_schedules(output) if output.exists() else {}
    check_output(output, ".json", output.suffix)  # whatever its name, it holds schedules
    try:
        driver_class(target.backend).api.library  # noqa: B018
    except HardwareError as error:
        raise BuildError(f"tuning for {target.name} {error}. Run it on a machine with that GPU.") from None
    source = read_source(model, None, random_weights=True)
    with closing(Store()) as store:
        prepared = Lossy(**lossy).apply(source, store, progress=False)
    compilation = Compilation(source, prepared, replace(target, schedules=target.schedules | found))
    for tokens in (wanted := sorted(set(buckets or target.buckets))):
        compilation.add_bucket(tokens)
    compilation.fit(progress=True)  # the search starts from schedules that fit
    compilation = Compilation(source, prepared, compilation.target)
    searches = [Search(compilation, tokens, source.info["max_context"]) for tokens in wanted]
    with tempfile.TemporaryDirectory() as folder:
        write_artifact(Path(folder, "candidates.tsa"), source, prepared.read, [compilation], {}, progress=True)
        with load(Path(folder, "candidates.tsa")) as loaded, bar("Measuring") as report:
            device, deadline = expect(loaded.engine.device, GpuDevice), time.monotonic() + seconds
            total = sum(len(options) for search in searches for options in search.options.values())
            for done, _ in enumerate(itertools.chain.from_iterable(search.run(device) for search in searches), 1):
                report(done, total)
                if time.monotonic() > deadline:
                    log.warning(f"Time ran out after {done} of {total} candidates.")
                    break
    found |= {problem: search.best[problem] for search in searches for problem in search.options}
    with replacing(output) as file:
        file.write(json.dumps({problem: str(found[problem]) for problem in sorted(found)}, indent=2).encode() + b"\n")
