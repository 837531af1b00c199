"""What the back ends share: turning the values of a planned graph into launch arguments."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable

from tscompile.codegen.spec import Spec
from tscompile.ir.graph import INPUTS, Graph, Kernel, MemoryPlan, Node
from tscompile.ir.ops import Banked, expect
from tscompile.ir.types import Tensor, Weight
from tscompile.passes.cost import predicted_seconds
from tscompile.passes.memory import scratch_bytes, scratch_name
from tscompile.passes.problems import problem_of
from tscompile.targets import Target
from tsrun.schema import Argument, Bucket, Choice, KernelEntry, Launch, Requirements
from tsrun.step import COUNTS, field_offsets

Progress = Callable[[int, int], None]  # done, total


class Frame:
    """Where the values of one bucket's graph live."""

    def __init__(self, graph: Graph, tokens: int) -> None:
        self.graph, self.tokens = graph, tokens
        self.memory = expect(graph.memory, MemoryPlan)

    def field(self, name: str) -> Argument:
        return ["step", field_offsets(self.tokens, self.graph.sequences)[name]]

    def count(self, name: str) -> Argument:
        return ["step", self.field("counts")[1] + 4 * COUNTS.index(name)]

    def place(self, name: str) -> Argument:
        if name in INPUTS:
            return self.field(name)
        if name in self.memory.page:
            return ["cache", self.memory.page[name]]
        return ["arena", self.memory.arena[name]] if name in self.memory.arena else [name, 0]

    def arguments(self, node: Node, spec: Spec) -> dict[str, Argument]:
        """By parameter name, in the order of `parameter_dtypes`."""
        places = {"count": self.count("sequences" if is_attention(spec) else spec.rows)}
        for parameter, name in zip(spec.parameters, node.inputs + node.outputs, strict=True):
            places |= {parameter + suffix: self.place(name + suffix) for suffix in _arrays(spec, parameter)}
        places |= {name: self.field(name) for name in ("sequences", "pages")}
        places |= {"scratch": self.place(scratch_name(node)), "world": self.place("world")}
        return {name: places[name] for name in parameter_dtypes(spec)}


def is_attention(spec: Spec) -> bool:
    return spec.schedule.algorithm.endswith(("_attention", "delta_rule", "pool", "select"))


def _arrays(spec: Spec, parameter: str) -> dict[str, str]:
    """The dtype of each array behind a value, by the suffix of its name."""
    kind = spec.types[parameter]
    if isinstance(kind, Weight):
        return {suffix: part.dtype for suffix, part in kind.parts.items()}
    return {"": getattr(kind, "dtype", "i32")}


def _scratch_dtype(spec: Spec) -> str:
    copies_inputs = isinstance(op := spec.anchor.op, Banked) and op.arithmetic != "int8"
    return spec.type(spec.anchor.inputs[0], Tensor).dtype if copies_inputs else "f32"


def parameter_dtypes(spec: Spec) -> dict[str, str]:
    """A kernel's pointers, in order."""
    dtypes = {"count": "i32"}
    dtypes |= {name + suffix: dtype for name in spec.parameters for suffix, dtype in _arrays(spec, name).items()}
    if is_attention(spec):
        dtypes |= {"sequences": "i32", "pages": "i32"}
    if spec.schedule.algorithm == "all_reduce":
        dtypes["world"] = "i64"
    return dtypes | {"scratch": _scratch_dtype(spec)} if scratch_bytes(spec.types, spec.kernel, 1, 1) else dtypes


class Backend(ABC):
    """Collects the kernels of one target's buckets, then compiles each distinct one."""

    target: Target

    def lower(self, graph: Graph, tokens: int) -> Bucket:
        frame = Frame(graph, tokens)
        kernels = Counter((problem_of(graph, node, tokens), expect(node.op, Kernel).schedule) for node in graph.nodes)
        choices = [
            Choice(
                problem=str(problem),
                schedule=str(schedule),
                count=count,
                predicted_us=round(1e6 * predicted_seconds(problem, self.target), 1),
            )
            for (problem, schedule), count in kernels.items()
        ]
        return {
            "tokens": tokens,
            "arena_bytes": frame.memory.arena_bytes,
            "logits_offset": frame.memory.arena[graph.result],
            "logits_stride": graph.type(graph.result, Tensor).stride,
            "launches": self.launches(frame),
            "choices": choices,
        }

    def requirements(self, kernels: dict[str, KernelEntry]) -> Requirements:
        """What a machine needs to run the compiled kernels."""
        return self.target.requires

    @abstractmethod
    def launches(self, frame: Frame) -> list[Launch]: ...

    @abstractmethod
    def compile(self, progress: Progress) -> tuple[dict[str, KernelEntry], dict[str, bytes]]:
        """The kernels by the name that launches use, and the artifact members that hold them."""
