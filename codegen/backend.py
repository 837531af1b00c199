"""What the back ends share: turning the values of a planned graph into launch arguments."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tscompile.codegen.spec import Spec
from tscompile.ir.graph import INPUTS, Graph, MemoryPlan, Node
from tscompile.ir.ops import expect
from tscompile.ir.types import Tensor
from tscompile.passes.memory import scratch_name
from tscompile.targets import MAX_SEQUENCES
from tsrun.schema import Argument, Bucket, KernelEntry, Launch
from tsrun.step import COUNTS, field_offsets

Progress = Callable[[int, int], None]  # done, total


class Frame:
    """Where the values of one bucket's graph live."""

    def __init__(self, graph: Graph, tokens: int) -> None:
        self.graph, self.tokens = graph, tokens
        self.memory = expect(graph.memory, MemoryPlan)

    def field(self, name: str) -> Argument:
        return ["step", field_offsets(self.tokens, MAX_SEQUENCES)[name]]

    def count(self, name: str) -> Argument:
        return ["step", self.field("counts")[1] + 4 * COUNTS.index(name)]

    def place(self, name: str) -> Argument:
        if name in INPUTS:
            return self.field(name)
        if name in self.memory.page:
            return ["cache", self.memory.page[name]]
        return ["arena", self.memory.arena[name]] if name in self.memory.arena else [name, 0]

    def arguments(self, node: Node, spec: Spec) -> dict[str, Argument]:
        """By parameter name, in the order of `parameter_names`."""
        places = {"count": self.count("sequences" if is_attention(spec) else spec.rows)}
        places |= zip(spec.parameters, map(self.place, node.inputs + node.outputs), strict=True)
        places |= {name: self.field(name) for name in ("sequences", "pages")}
        places["scratch"] = self.place(scratch_name(node))
        return {name: places[name] for name in parameter_names(spec)}


def is_attention(spec: Spec) -> bool:
    return spec.schedule.algorithm in ("split_attention", "flash_attention")


def parameter_names(spec: Spec) -> list[str]:
    extra = ["sequences", "pages"] * is_attention(spec) + ["scratch"] * bool(spec.schedule.splits)
    return ["count", *spec.parameters, *extra]


class Backend(ABC):
    """Collects the kernels of one target's buckets, then compiles each distinct one."""

    def lower(self, graph: Graph, tokens: int) -> Bucket:
        frame = Frame(graph, tokens)
        return {
            "tokens": tokens,
            "arena_bytes": frame.memory.arena_bytes,
            "logits_offset": frame.memory.arena[graph.result],
            "logits_stride": graph.type(graph.result, Tensor).stride,
            "launches": self.launches(frame),
        }

    @abstractmethod
    def launches(self, frame: Frame) -> list[Launch]: ...

    @abstractmethod
    def compile(self, progress: Progress) -> tuple[dict[str, KernelEntry], dict[str, bytes]]:
        """The kernels by the name that launches use, and the artifact members that hold them."""
