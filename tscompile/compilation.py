"""One target's part of a build: passes, then launches for each bucket."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

from tscompile import passes
from tscompile.codegen.backend import Backend
from tscompile.codegen.cpu import CpuBackend
from tscompile.codegen.gpu.backend import GpuBackend
from tscompile.codegen.gpu.fitting import Fitting
from tscompile.drafts import Draft, DraftCompilation
from tscompile.frontend import Source
from tscompile.ir.graph import Graph, MemoryPlan
from tscompile.ir.ops import expect
from tscompile.ir.printer import show
from tscompile.progress import bar
from tscompile.quant.options import Prepared
from tscompile.report.facts import bucket_facts
from tscompile.targets import Cpu, Gpu, Provider, Target
from tsrun.schema import Bucket


def _dumper(folder: Path | None, first: int) -> passes.Observer | None:
    if folder is None:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(first)

    def dump(stage: str, graph: Graph) -> None:
        (folder / f"{next(numbers):02}-{stage}.txt").write_text(show(graph), "utf-8")

    return dump


def _backend(target: Target, source: Source) -> Backend:
    if isinstance(target, Provider):
        from tscompile.codegen.onnx import OnnxBackend

        return OnnxBackend(target)
    if isinstance(target, Cpu):
        return CpuBackend(target)
    return GpuBackend(expect(target, Gpu), source.info["sampled_vocabulary"])


class Compilation:
    def __init__(
        self,
        source: Source,
        model: Prepared,
        target: Target,
        fusion_depth: int | None = None,
        dump: Path | None = None,
        draft: Draft | None = None,
    ) -> None:
        self.target, self._fusion_depth, self._dump = target, fusion_depth, dump
        self.backend = _backend(target, source)
        if observe := _dumper(dump, 0):
            observe("model", model.graph)
        self._passes = passes.target_passes(target, model.kv_ranges, model.sharding, model.attention_budget)
        self.graph = passes.run(model.graph, self._passes, observe)
        self.draft = draft and DraftCompilation(draft, self.graph, target)
        self.buckets: list[Bucket] = []
        self.page_bytes = self.state_pages = 0
        self._plain = model.graph
        self.facts: list[dict[str, Any]] = []

    @property
    def weighted(self) -> Graph:
        """A graph with every weight that the artifact stores, a draft's too."""
        return self.draft.with_model if self.draft else self.graph

    def add_bucket(self, tokens: int) -> Graph:
        observe = _dumper(self._dump and self._dump / f"bucket-{tokens}", 1 + len(self._passes))
        rewrites = passes.bucket_passes(self.target, tokens, self._fusion_depth)
        if self.draft:
            graph = self.draft.add_bucket(self.backend, tokens, rewrites, observe)
        else:
            graph = passes.run(self.graph, rewrites, observe)
        self.buckets.append(self.backend.lower(graph, tokens))
        memory = expect(graph.memory, MemoryPlan)
        self.page_bytes, self.state_pages = memory.page_bytes, memory.state_pages
        self.facts.append(bucket_facts(self._plain, graph, tokens, self.target))
        return graph

    def fit(self, progress: bool) -> None:
        """Lowers the buckets again with lighter schedules, until a GPU's compiled kernels fit it."""
        if not (isinstance(self.target, Gpu) and isinstance(self.backend, GpuBackend)):
            return
        fitting = Fitting(self.target)
        with bar(f"Fitting kernels to {self.target.name}", progress) as report:
            while changes := fitting.changes(self.backend, report):
                self.target = replace(self.target, schedules=self.target.schedules | changes)
                self.backend = GpuBackend(self.target, self.backend.sampled_vocabulary)
                buckets, self.buckets, self.facts = self.buckets, [], []
                for bucket in buckets:
                    self.add_bucket(bucket["tokens"])
