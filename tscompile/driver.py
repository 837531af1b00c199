"""A build from end to end: checkpoint, graph, passes, kernels, artifact."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from tscompile import passes
from tscompile import targets as catalogue
from tscompile.codegen.backend import Backend
from tscompile.codegen.cache import replacing
from tscompile.codegen.cpu import CpuBackend
from tscompile.codegen.gpu.backend import GpuBackend
from tscompile.errors import BuildError
from tscompile.frontend import PathLike, Source, read_source
from tscompile.ir.constants import Constant, Literal
from tscompile.ir.graph import Graph, MemoryPlan
from tscompile.ir.ops import Norm, expect
from tscompile.ir.printer import show
from tscompile.ir.quantized import Data
from tscompile.ir.types import Weight
from tscompile.ir.weights import materialise, pack
from tscompile.progress import bar
from tscompile.targets import MAX_SEQUENCES, Cpu, Gpu, Target
from tscompile.writer import ArtifactWriter, to_json
from tsrun.schema import FORMAT_VERSION, TOKENIZER, Bucket, Fill, Plan, TargetEntry, WeightEntry


def _dumper(folder: Path | None, first: int) -> passes.Observer | None:
    if folder is None:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(first)

    def dump(stage: str, graph: Graph) -> None:
        (folder / f"{next(numbers):02}-{stage}.txt").write_text(show(graph), "utf-8")

    return dump


class Compilation:
    """One target's part of a build."""

    def __init__(
        self, source: Source, target: Target, fusion_depth: int | None = None, dump: Path | None = None
    ) -> None:
        self.target, self._fusion_depth, self._dump = target, fusion_depth, dump
        self.backend: Backend = (
            CpuBackend(target)
            if isinstance(target, Cpu)
            else GpuBackend(expect(target, Gpu), source.info["sampled_vocabulary"])
        )
        if observe := _dumper(dump, 0):
            observe("model", source.graph)
        self.graph = passes.run(source.graph, passes.target_passes(target), observe)
        self.buckets: list[Bucket] = []
        self.page_bytes = 0

    def add_bucket(self, tokens: int) -> Graph:
        observe = _dumper(self._dump and self._dump / f"bucket-{tokens}", 1 + len(passes.target_passes(self.target)))
        graph = passes.run(self.graph, passes.bucket_passes(self.target, tokens, self._fusion_depth), observe)
        self.buckets.append(self.backend.lower(graph, tokens))
        self.page_bytes = expect(graph.memory, MemoryPlan).page_bytes
        return graph


def _fill(graph: Graph, name: str, seed: int) -> Fill:
    """Values that keep activations near 1, since zeros or infinities would change the timing."""
    shape, reader = graph.type(name, Weight).shape, graph.readers[name][0]
    is_gain = isinstance(reader.op, Norm) and reader.inputs[1] == name
    return {"seed": seed, "mean": float(is_gain), "deviation": shape[1] ** -0.5 if len(shape) == 2 else 0.1}


def _versions() -> dict[str, str]:
    found = {}
    for package in ("tscompile", "apache-tvm", "triton", "torch"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:  # a GPU build needs no TVM
            continue
    return found


def write_artifact(
    output: Path, source: Source, compilations: list[Compilation], options: dict[str, object], progress: bool
) -> None:
    """Weights are read, packed and written one at a time."""

    def read(name: str) -> Data:
        assert source.tensors
        return source.tensors.read(name)

    stored: dict[tuple[Constant, Weight], str] = {}
    entries: list[TargetEntry] = []
    with replacing(output) as file, ArtifactWriter(file) as writer:
        for compilation in compilations:
            target, graph = compilation.target, compilation.graph
            with bar(f"Compiling kernels for {target.name}", progress) as report:
                kernels, members = compilation.backend.compile(report)
            for member, data in members.items():
                writer.add(member, data)
            weights: dict[str, WeightEntry] = {}
            for name, constant in graph.constants.items():
                kind = graph.type(name, Weight)
                weights[name] = {"name": str(constant), "type": str(kind), "dtype": kind.dtype, "bytes": kind.bytes}
                if source.tensors or isinstance(constant, Literal):
                    weights[name]["member"] = stored.setdefault((constant, kind), f"weights/{len(stored)}")
                else:
                    weights[name]["fill"] = _fill(graph, name, len(weights))
            plan: Plan = {
                "page_tokens": target.page_tokens,
                "page_bytes": compilation.page_bytes,
                "max_sequences": MAX_SEQUENCES,
                "weights": weights,
                "kernels": kernels,
                "buckets": compilation.buckets,
            }
            writer.add(member := f"plans/{target.name}.json", to_json(plan))
            entries.append(
                TargetEntry(
                    name=target.name,
                    backend=target.backend,
                    requires=target.requires,
                    checked=target.checked,
                    plan=member,
                )
            )
        if source.tokenizer:
            writer.add(TOKENIZER, source.tokenizer)
        with bar("Writing weights", progress) as report:
            done, total = 0, sum(kind.bytes for _, kind in stored)
            for (constant, kind), member in stored.items():
                packed = pack(materialise(constant, read), kind)
                writer.add(member, packed.view(torch.uint8).numpy().data)
                report(done := done + kind.bytes, total)
        writer.finish(
            {
                "format": FORMAT_VERSION,
                "tools": _versions(),
                "options": options,
                "model": source.info,
                "targets": entries,
                "sha256": writer.sha256,
            }
        )


def _check_output(path: Path) -> Path:
    if path.is_dir() or not path.parent.is_dir() or (path.exists() and path.suffix != ".tsa"):
        raise BuildError(
            f"cannot write to {path}. Name a new file, or a .tsa file to replace, in a folder that exists."
        )
    return path


def build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    targets: Sequence[str] = ("host",),
    max_context: int | None = None,
    fusion_depth: int | None = None,
    random_weights: bool = False,
    schedules: PathLike | None = None,
    dump_ir: PathLike | None = None,
    progress: bool = False,
    **reading: Any,
) -> Path:
    """Compiles `model`, a Hub id or a folder, and returns the artifact's path. The options are those of the command."""
    for option, value, least in (("max_context", max_context, 2), ("fusion_depth", fusion_depth, 0)):
        if value is not None and not (isinstance(value, int) and value >= least):
            raise BuildError(f"{option} is {value!r}; give a whole number of at least {least}.")
    names = {catalogue.find(name).name for name in ([targets] if isinstance(targets, str) else targets or ["host"])}
    measured = catalogue.read_schedules(Path(schedules)) if schedules else {}
    path = _check_output(Path(output)) if output else None
    source = read_source(model, max_context, random_weights, **reading)
    path = path or _check_output(Path(f"{source.info['name'].rpartition('/')[2]}.tsa"))
    compilations = []
    for target in (target for target in catalogue.TARGETS.values() if target.name in names):
        if isinstance(target, Gpu):
            target = replace(target, schedules=target.schedules | measured)
        compilation = Compilation(source, target, fusion_depth, Path(dump_ir, target.name) if dump_ir else None)
        for tokens in target.buckets:
            compilation.add_bucket(tokens)
            if tokens >= source.info["max_context"]:
                break
        compilations.append(compilation)
    try:
        write_artifact(path, source, compilations, {"fusion_depth": fusion_depth}, progress)
    except OSError as error:
        raise BuildError(f"cannot build {path}: {error}. Check the free space and permissions there.") from error
    return path
