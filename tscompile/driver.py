"""A build from end to end: checkpoint, graph, passes, kernels, artifact."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tscompile import passes, provenance
from tscompile import targets as catalogue
from tscompile.codegen.backend import Backend
from tscompile.codegen.cache import replacing
from tscompile.codegen.cpu import CpuBackend
from tscompile.codegen.gpu.backend import GpuBackend
from tscompile.codegen.gpu.fitting import Fitting
from tscompile.drafts import NO_DRAFT, Draft, DraftCompilation, read_draft, serving, with_draft
from tscompile.errors import BuildError
from tscompile.expectation import expect_logits
from tscompile.frontend import PathLike, Source, read_source
from tscompile.ir import storage
from tscompile.ir.constants import Constant, Literal, Share
from tscompile.ir.graph import Graph, MemoryPlan
from tscompile.ir.ops import Add, Gather, Norm, Product, Route, expect
from tscompile.ir.printer import show
from tscompile.ir.shares import for_rank
from tscompile.ir.types import Weight
from tscompile.ir.weights import Reader, packed
from tscompile.parallel import Parallel
from tscompile.passes.half import refusal
from tscompile.passes.sparse import check_budget
from tscompile.progress import bar
from tscompile.quant.options import Lossy, Prepared
from tscompile.quant.store import Store
from tscompile.report.facts import bucket_facts, target_facts
from tscompile.targets import MAX_SEQUENCES, Cpu, Gpu, Provider, Target
from tscompile.writer import ArtifactWriter, to_json
from tsrun.schema import (
    FORMAT_VERSION,
    LATEST_FORMAT_VERSION,
    REFERENCE,
    Bucket,
    Fill,
    KernelEntry,
    Manifest,
    Plan,
    Reference,
    TargetEntry,
    WeightEntry,
)
from tsrun.text.vocabulary import take_apart

SHARED_READS = 4  # tensors kept while the ranks' shares of one weight are cut from them
RANDOM_CODES = {"int4": (8, 2.5), "int8": (128, 40), "fp4": (8, 3), "fp8": (0, 1)}  # mean, deviation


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
    """One target's part of a build."""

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


def _fill(graph: Graph, name: str, suffix: str, seed: int) -> Fill:
    """Values that keep activations near 1, since zeros or infinities would change the timing."""
    kind, reader = graph.type(name, Weight), graph.readers[name][0]
    mean, deviation = float(isinstance(reader.op, Norm) and reader.inputs[1] == name), 0.1
    if isinstance(reader.op, Route):  # a larger bias would send every token to the same experts
        deviation = 0.001
    if len(kind.shape) == 2:
        deviation = kind.shape[1] ** -0.5
        # A token's embedding must outweigh what layers add, or every token ends up alike and takes the same experts.
        if all(isinstance(node.op, Gather) for node in graph.readers[name]):
            deviation = 1
        elif isinstance(reader.op, Product) and any(
            isinstance(node.op, Add) for node in graph.readers[reader.outputs[0]]
        ):
            deviation /= 8
    for later in graph.readers[reader.outputs[0]]:
        if isinstance(later.op, Route) and later.op.named and later.inputs[1] == reader.outputs[0]:
            mean, deviation = later.op.experts / 2, later.op.experts / 5
    if format := kind.quantization:
        middle, spread = RANDOM_CODES[format.element]
        mean, deviation = {
            "": (middle, spread),
            "_rows": (deviation / spread, 0),
            "_scales": (1, 0 if format.mx else 0.1),
            "_zeros": (0, 1),
        }[suffix]
    return {"seed": seed, "mean": mean, "deviation": deviation}


def _check_fit(compilation: Compilation, kernels: dict[str, KernelEntry]) -> None:
    if isinstance(target := compilation.target, Gpu):
        for kernel in (kernels[launch["kernel"]] for bucket in compilation.buckets for launch in bucket["launches"]):
            if kernel["shared"] > target.shared_bytes:
                raise BuildError(
                    f"{kernel['name']} with `{kernel['schedule']}` needs more shared memory than {target.name} has. "
                    "Give it a smaller tile with --schedules; `tscompile tune` finds one."
                )


def write_artifact(
    output: Path,
    source: Source,
    read: Reader,
    compilations: list[Compilation],
    options: dict[str, object],
    progress: bool,
    reference: Reference | None = None,
    ranks: int | None = None,
) -> None:
    """Weights are read, packed and written one at a time."""
    stored: dict[tuple[Constant, Weight], str] = {}  # the stem of each weight's members
    entries: list[TargetEntry] = []
    with replacing(output) as file, ArtifactWriter(file) as writer:
        for compilation in compilations:
            target, graph = compilation.target, compilation.graph
            with bar(f"Compiling kernels for {target.name}", progress) as report:
                kernels, members = compilation.backend.compile(report)
            _check_fit(compilation, kernels)
            for member, data in members.items():
                writer.add(member, data)
            weights: dict[str, WeightEntry] = {}
            weighted = compilation.draft.with_model if compilation.draft else graph
            for name, constant in weighted.constants.items():
                kind = weighted.type(name, Weight)
                own = [for_rank(constant, rank) for rank in range(ranks)] if ranks else [constant]
                for suffix, part in kind.parts.items():
                    entry = WeightEntry(
                        name=str(constant), type=str(part if suffix else kind), dtype=part.dtype, bytes=part.bytes
                    )
                    if source.tensors or isinstance(own[0].source if isinstance(own[0], Share) else own[0], Literal):
                        names = [stored.setdefault((each, kind), f"weights/{len(stored)}") + suffix for each in own]
                        entry["member"] = names[0]
                        if len(set(names)) > 1:
                            entry["members"] = names
                    else:
                        entry["fill"] = _fill(weighted, name, suffix, len(weights))
                    weights[name + suffix] = entry
            plan: Plan = {
                "page_tokens": target.page_tokens,
                "page_bytes": compilation.page_bytes,
                "state_pages": compilation.state_pages,
                "max_sequences": MAX_SEQUENCES,
                "weights": weights,
                "kernels": kernels,
                "buckets": compilation.buckets,
            }
            if compilation.draft:
                plan["draft"] = compilation.draft.entry
            writer.add(graph_member := f"graphs/{target.name}.json", to_json(storage.to_data(graph)))
            facts = target_facts(target, compilation.facts)
            writer.add(report_member := f"reports/{target.name}.json", to_json(facts))
            writer.add(member := f"plans/{target.name}.json", to_json(plan))
            entries.append(
                TargetEntry(
                    name=target.name,
                    backend=target.backend,
                    requires=compilation.backend.requirements(kernels),
                    checked=target.checked,
                    evidence=target.evidence,
                    plan=member,
                    graph=graph_member,
                    report=report_member,
                )
            )
        for member, data in take_apart(source.tokenizer).items() if source.tokenizer else ():
            writer.add(member, data)
        if reference:
            writer.add(REFERENCE, to_json(reference))
        sources = {}
        for role, location in source.locations.items():
            sources[role], licences = provenance.describe(location)
            for member, data in licences.items():
                writer.add(f"licences/{role}/{member}", data)
        with bar("Writing weights", progress) as report:
            done, total = 0, sum(kind.bytes for _, kind in stored)
            read = lru_cache(SHARED_READS if ranks else 0)(read)
            for (constant, kind), member in stored.items():
                for suffix, pieces in packed(constant, kind, read):
                    writer.add_pieces(member + suffix, pieces)
                report(done := done + kind.bytes, total)
        manifest: Manifest = {
            "format": LATEST_FORMAT_VERSION if ranks or compilations[0].state_pages else FORMAT_VERSION,
            "tools": provenance.tool_versions(),
            "options": options,
            "sources": sources,
            "model": source.info,
            "targets": entries,
            "sha256": writer.sha256,
        }
        writer.finish({**manifest, "ranks": ranks} if ranks else manifest)


def _check_output(path: Path) -> Path:
    if path.is_dir() or not path.parent.is_dir() or (path.exists() and path.suffix != ".tsa"):
        raise BuildError(
            f"cannot write to {path}. Name a new file, or a .tsa file to replace, in a folder that exists."
        )
    return path


def choose_targets(names: Sequence[str]) -> list[Target]:
    """In the catalogue's order, fastest first."""
    found = {catalogue.find(name).name for name in ([names] if isinstance(names, str) else names or ["host"])}
    return [target for target in catalogue.every().values() if target.name in found]


def build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    targets: Sequence[str] = ("host",),
    quant: str | None = None,
    bits: float | None = None,
    kv_dtype: str | None = None,
    calibration: PathLike | None = None,
    calibrate: bool = True,
    draft: PathLike | None = None,
    sparse_attention: int | None = None,
    tp: int = 1,
    expert_loads: PathLike | None = None,
    max_context: int | None = None,
    fusion_depth: int | None = None,
    random_weights: bool = False,
    reference: bool = True,
    schedules: PathLike | None = None,
    name: str | None = None,
    dump_ir: PathLike | None = None,
    progress: bool = False,
    **reading: Any,
) -> Path:
    """Compiles `model`, a Hub id or a folder, and returns the artifact's path. The options are those of the command."""
    for option, value, least in (("max_context", max_context, 2), ("fusion_depth", fusion_depth, 0)):
        if value is not None and not (isinstance(value, int) and value >= least):
            raise BuildError(f"{option} is {value!r}; give a whole number of at least {least}.")
    chosen = choose_targets(targets)
    lossy, parallel = Lossy(quant, bits, kv_dtype, calibration, calibrate), Parallel(chosen, tp, expert_loads)
    for target in chosen:
        if isinstance(target, Provider) and (quant or kv_dtype):
            raise refusal(target, "dequantization", f"Leave out {'--quant' if quant else '--kv-dtype'}.")
        if isinstance(target, Provider):
            if draft not in (None, NO_DRAFT):
                raise refusal(target, "a draft model", "Leave out --draft.")
            draft = NO_DRAFT
    if sparse_attention is not None:
        check_budget(sparse_attention, chosen, {"--kv-dtype": kv_dtype, "--tp": parallel.ranks})
    measured = catalogue.read_schedules(Path(schedules)) if schedules else {}
    path = _check_output(Path(output)) if output else None
    source = read_source(model, max_context, random_weights, head=draft is None, **reading)
    drafter = read_draft(draft, source)
    source.info["name"] = name or source.info["name"]
    path = path or _check_output(Path(f"{source.info['name'].rpartition('/')[2]}.tsa"))
    options: dict[str, object] = {"quant": quant, "bits": bits, "kv_dtype": kv_dtype, "fusion_depth": fusion_depth}
    try:
        with closing(Store(path.parent)) as store, closing(Store(path.parent)) as draft_store:
            prepared, compilations, second = lossy.apply(serving(source, drafter), store, progress), [], None
            prepared = parallel.apply(prepared)
            if drafter:
                prepared, second = with_draft(prepared, drafter, lossy, draft_store, progress)
                options["draft"] = drafter.info["name"]
            if sparse_attention:
                prepared = replace(prepared, attention_budget=sparse_attention)
                options["sparse_attention"] = sparse_attention
            for target in chosen:
                if isinstance(target, Gpu):
                    target = replace(target, schedules=target.schedules | measured)
                dump = Path(dump_ir, target.name) if dump_ir else None
                compilations.append(compilation := Compilation(source, prepared, target, fusion_depth, dump, second))
                for tokens in target.buckets:
                    compilation.add_bucket(tokens)
                    if tokens >= source.info["max_context"]:
                        break
                compilation.fit(progress)
            options |= {"calibrated": prepared.calibrated, "max_context": max_context}
            options |= provenance.file_options(calibration=calibration, schedules=schedules)
            if parallel.ranks:
                options |= {"tp": tp} | provenance.file_options(expert_loads=expert_loads)
            if source.tensors and (prepared.calibrated or kv_dtype):
                options["calibrated_on"] = provenance.arithmetic(quant)
            expected = None
            if reference and source.tensors:
                with bar("Computing reference logits", progress) as report:
                    expected = expect_logits(source, prepared, report)
            write_artifact(path, source, prepared.read, compilations, options, progress, expected, parallel.ranks)
    except OSError as error:
        raise BuildError(f"cannot build {path}: {error}. Check the free space and permissions there.") from error
    return path
