"""Lowers a GPU target's buckets to launches, and compiles their kernels side by side."""

import atexit
import json
import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import joblib

from tscompile.codegen import cache
from tscompile.codegen.backend import Backend, Frame, Progress
from tscompile.codegen.gpu import compiler, programs
from tscompile.codegen.gpu.porting import port
from tscompile.codegen.gpu.rendering import Program
from tscompile.codegen.gpu.sampler import guided_bytes, sampler
from tscompile.codegen.spec import Spec
from tscompile.ir.graph import Graph
from tscompile.ir.schedule import Schedule
from tscompile.ir.types import Tensor, round_up
from tscompile.passes.memory import ALIGNMENT, SAMPLER_SCRATCH
from tscompile.passes.problems import Problem, Reduce, problem_of
from tscompile.targets import Gpu
from tsrun.schema import Argument, Bucket, KernelEntry, Launch, Requirements, SumEntry


def _skip_teardown() -> None:
    """In a worker. After a Gluon kernel, Triton's bindings would print a page about their own leaks at exit."""
    atexit.register(os._exit, 0)


def compile_programs(wanted: Iterable[Program], target: Gpu, progress: Progress) -> dict[str, bytes]:
    """What `compiler.compile_kernel` gives for each program, by symbol."""
    context = (version("triton"), Path(compiler.__file__).read_bytes())
    chip = compiler.Chip(target.triton, target.architecture, target.lanes, target.code)
    jobs = {p.symbol: (p.name, p.source, p.signature, p.warps, p.stages, chip) for p in wanted}
    keys = {symbol: cache.digest(context, job) for symbol, job in jobs.items()}
    results = {symbol: entry for symbol, key in keys.items() if (entry := cache.fetch(key))}
    if missing := [symbol for symbol in jobs if symbol not in results]:
        # Always in other processes: this one may have Triton set up as an interpreter.
        count = max(2, min(len(missing), joblib.cpu_count()))
        workers = joblib.Parallel(count, return_as="generator", batch_size=1, initializer=_skip_teardown)
        compiled = workers(joblib.delayed(compiler.compile_kernel)(*jobs[symbol]) for symbol in missing)
        for symbol, entry in zip(missing, compiled, strict=True):
            results[symbol] = cache.store(keys[symbol], entry)
            progress(len(results), len(jobs))
    return results


class GpuBackend(Backend):
    target: Gpu

    def __init__(self, target: Gpu, sampled_vocabulary: int) -> None:
        self.target, self.sampled_vocabulary = target, sampled_vocabulary
        self.programs: dict[str, Program] = {}
        self.users: dict[tuple[Problem, Schedule], set[str]] = defaultdict(set)  # the symbols that each choice led to
        self._rendered: dict[tuple[Spec, int], list[Program]] = {}

    def _launch(self, program: Program, places: dict[str, Argument]) -> Launch:
        self.programs[program.symbol] = program
        places |= {region: [region, 0] for region in ("feed", "seen", "results", "reports")}
        # NAME_start is a plain pointer to an operand that is also read through a tensor map.
        arguments = [
            places[name.removesuffix("_start")] + program.tensor_maps.get(name, []) for name in program.signature
        ]
        return {"kernel": program.symbol, "grid": program.grid, "arguments": arguments}

    def lower(self, graph: Graph, tokens: int) -> Bucket:
        bucket, arena = super().lower(graph, tokens), Frame(graph, tokens).memory.arena
        nodes = [launch.get("node", len(graph.nodes)) for launch in bucket["launches"]]
        for index, node in enumerate(graph.nodes):
            if isinstance(problem := problem_of(graph, node, tokens), Reduce):
                entry = SumEntry(
                    before=bisect(nodes, index),
                    terms=arena[node.inputs[0]],
                    result=arena[node.outputs[0]],
                    length=problem.rows * problem.terms.stride,
                    dtype=problem.terms.dtype,
                )
                bucket.setdefault("sums", []).append(entry)
        self._add_guided(bucket, Frame(graph, tokens))
        return bucket

    def _add_guided(self, bucket: Bucket, frame: Frame) -> None:
        """Its buffers follow the logits and the sampler's scratch, over activations that are no longer needed."""
        graph, memory, places = frame.graph, frame.memory, dict[str, Argument]()
        end = max(memory.arena[name] + size for name, size, _, last in memory.buffers if last == len(graph.nodes))
        logits, rows = graph.type(graph.result, Tensor), graph.row_limit("outputs", frame.tokens)
        for name, size in guided_bytes(logits, self.sampled_vocabulary, rows).items():
            places[name] = ["arena", start := round_up(end, ALIGNMENT)]
            end = start + size
        extra = max(0, end - bucket["arena_bytes"])
        bucket["arena_bytes"] += extra
        bucket["guided"] = {
            "extra_bytes": extra,
            "after": sum("node" in launch for launch in bucket["launches"]),
            "guides_offset": places["guides"][1],
            "launches": self._sampler(frame, places),
        }

    def launches(self, frame: Frame) -> list[Launch]:
        graph, launches = frame.graph, []
        for index, node in enumerate(graph.nodes):
            spec = Spec.of(graph, node)
            places = frame.arguments(node, spec) | {"positions": frame.field("positions")}
            if anchor := spec.kernel.anchor:
                places["x_scales"] = places.get(anchor.inputs[0], [])  # they are in the padding of its rows
            key = (spec, graph.row_limit(spec.rows, frame.tokens))
            if key not in self._rendered:
                self._rendered[key] = [port(p, self.target) for p in programs.render(spec, key[1], self.target)]
                choice = (problem_of(graph, node, frame.tokens), spec.schedule)
                self.users[choice].update(program.symbol for program in self._rendered[key])
            launches += [self._launch(program, places) | {"node": index} for program in self._rendered[key]]
        return launches + self._sampler(frame, {"scores": frame.place(graph.result)})

    def _sampler(self, frame: Frame, buffers: dict[str, Argument]) -> list[Launch]:
        graph = frame.graph
        places = {"count": frame.count("outputs"), "ticket": frame.count("ticket"), "sampling": frame.field("sampling")}
        places |= {name: frame.field(name) for name in ("tokens", "outputs")}
        places |= {"logits": frame.place(graph.result), "scratch": frame.place(SAMPLER_SCRATCH)}
        logits, rows = graph.type(graph.result, Tensor), graph.row_limit("outputs", frame.tokens)
        sampling = sampler(logits, self.sampled_vocabulary, rows, graph.sequences, guided="guides" in buffers)
        return [self._launch(port(program, self.target), places | buffers) for program in sampling]

    def compile(self, progress: Progress) -> tuple[dict[str, KernelEntry], dict[str, bytes]]:
        compiled = compile_programs(self.programs.values(), self.target, progress)
        kernels: dict[str, KernelEntry] = {}
        members: dict[str, bytes] = {}
        architecture, suffix = self.target.architecture, self.target.code
        folder = f"sm_{architecture}" if self.target.triton == "cuda" else architecture
        for symbol, program in self.programs.items():
            header, _, code = compiled[symbol].partition(b"\n")
            stem = f"code/{folder}/{symbol}"
            kernels[symbol] = json.loads(header)
            kernels[symbol].update(
                {"name": program.name, "schedule": program.schedule, "code": f"{stem}.{suffix}", "source": f"{stem}.py"}
            )
            kernels[symbol]["signature"] = list(program.signature.values())
            members |= {f"{stem}.{suffix}": code, f"{stem}.py": program.source.encode()}
        return kernels, members

    def requirements(self, kernels: dict[str, KernelEntry]) -> Requirements:
        target, needs = self.target, self.target.requires.copy()
        needs["driver"] = max(entry.get("driver", 0) for entry in (needs, *kernels.values()))
        needs["shared"] = min(target.shared_bytes, max(kernel["shared"] for kernel in kernels.values()))
        needs["multiprocessors"] = target.multiprocessors
        return needs
