"""Puts compiled targets, weights and text files together as an artifact."""

from functools import lru_cache
from pathlib import Path

from tscompile import provenance
from tscompile.compilation import Compilation
from tscompile.errors import BuildError
from tscompile.fills import fill
from tscompile.frontend import Source
from tscompile.ir import storage
from tscompile.ir.constants import Constant, Literal, Share
from tscompile.ir.shares import for_rank
from tscompile.ir.types import Weight
from tscompile.ir.weights import Reader, packed
from tscompile.outputs import replacing
from tscompile.progress import bar
from tscompile.report.facts import target_facts
from tscompile.targets import Gpu
from tscompile.writer import ArtifactWriter, to_json
from tsrun.schema import (
    FORMAT_VERSION,
    LATEST_FORMAT_VERSION,
    REFERENCE,
    KernelEntry,
    Manifest,
    Plan,
    Reference,
    TargetEntry,
    WeightEntry,
)
from tsrun.text.vocabulary import take_apart

SHARED_READS = 4  # tensors kept while the ranks' shares of one weight are cut from them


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
            weighted = compilation.weighted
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
                        entry["fill"] = fill(weighted, name, suffix, len(weights))
                    weights[name + suffix] = entry
            plan: Plan = {
                "page_tokens": target.page_tokens,
                "page_bytes": compilation.page_bytes,
                "state_pages": compilation.state_pages,
                "max_sequences": target.max_sequences,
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
