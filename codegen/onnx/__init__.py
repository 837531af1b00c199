"""The ONNX back end: a graph of standard operators for each bucket, which an execution provider compiles.

Weights and the KV cache are inputs. So buckets share them on the device, and no graph nears protobuf's limit of 2 GB.
"""

from tscompile.codegen.backend import Backend, Frame, Progress
from tscompile.codegen.onnx.decoder import copy_model, scratch_per_page, step_model
from tscompile.ir.graph import Graph
from tscompile.targets import Provider
from tsrun.devices.onnx import COPY_KERNEL
from tsrun.schema import Bucket, KernelEntry, Launch


class OnnxBackend(Backend):
    def __init__(self, target: Provider) -> None:
        self.target = target
        self._models: dict[str, bytes] = {}

    def lower(self, graph: Graph, tokens: int) -> Bucket:
        bucket = super().lower(graph, tokens)
        bucket["scratch_per_page"] = scratch_per_page(graph, tokens)
        return bucket

    def launches(self, frame: Frame) -> list[Launch]:
        self._models[COPY_KERNEL] = copy_model(frame.graph)
        self._models[name := f"step-{frame.tokens}"] = step_model(frame.graph, frame.tokens, self.target)
        return [{"kernel": name, "grid": [], "arguments": []}]

    def compile(self, progress: Progress) -> tuple[dict[str, KernelEntry], dict[str, bytes]]:
        members = {name: f"code/{self.target.name}/{name}.onnx" for name in self._models}
        progress(1, 1)
        kernels = {name: KernelEntry(name=name, schedule="", code=member) for name, member in members.items()}
        return kernels, {member: self._models[name] for name, member in members.items()}
