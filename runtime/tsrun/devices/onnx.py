"""Runs an ONNX target through onnxruntime, with its weights and KV cache bound in the provider's memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.devices.host_sampled import HostSampled
from tsrun.devices.weights import read_weight
from tsrun.errors import Error, HardwareError
from tsrun.schema import Bucket, TargetEntry
from tsrun.step import SEQUENCE_FIELDS, Step

COPY_KERNEL = "copy"
CAPACITY, CONTEXT = "capacity", "context"  # the graphs' named sizes: pages in the cache, and pages that a step reads
UPDATED = ".updated"  # ends the name of the output for a cache
CACHE_TOKENS = 32768  # unless a memory limit is given, as onnxruntime does not tell a device's size
SMALLEST_CONTEXT = 1024
CPU, CANN = "CPUExecutionProvider", "CANNExecutionProvider"
MEMORIES = {CANN: "cann", "CUDAExecutionProvider": "cuda", "TensorrtExecutionProvider": "cuda"}  # else the host's
DTYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32}


def _providers(runtime: Any, wanted: str | None) -> list[str]:
    """Those to try, in onnxruntime's own order. Azure's would send the work away."""
    available = [name for name in runtime.get_available_providers() if name != "AzureExecutionProvider"]
    if wanted and wanted not in available:
        package = " (the onnxruntime-cann package has it)" * (wanted == CANN)
        raise HardwareError(f"needs {wanted}{package}, and this onnxruntime has {', '.join(available)}")
    return [wanted] if wanted else available


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # onnxruntime's exceptions have no base of their own
        raise HardwareError(f"{failure}. onnxruntime said: {' '.join(str(error).split())[:500]}") from error


class OnnxDevice(HostSampled):
    shared_step = 256

    def __init__(
        self, artifact: Artifact, target: TargetEntry, threads: int | None, ordinal: int, provider: str | None = None
    ) -> None:
        super().__init__(artifact.plan(target), artifact.manifest["model"])
        try:
            import onnxruntime
        except ImportError:
            raise HardwareError("needs onnxruntime: install tsrun[onnx], or your provider's own build") from None
        self._runtime, self._artifact, self._threads, self._ordinal = onnxruntime, artifact, threads, ordinal
        self.idle_pages = self.page_capacity = min(self.most_pages, CACHE_TOKENS // self.plan["page_tokens"])
        self._sessions: dict[tuple[str, int], tuple[Any, Any]] = {}
        self._bound: dict[str, Any] = {}
        wanted = provider or target["requires"].get("provider") or os.environ.get("TSRUN_ONNX_PROVIDER")
        providers = _providers(onnxruntime, wanted)
        with _explained("could not start its provider"):
            self.provider: str = self._open(COPY_KERNEL, 0, providers).get_providers()[0]
        if self.provider not in providers:  # onnxruntime falls back to the CPU by itself
            raise HardwareError(f"needs {wanted}, which did not start. Check the device and its driver")
        self._reserve()

    def _reserve(self) -> None:
        """Which cached tokens overflowed f16. Padding rows write to one more page."""
        self._spoiled = np.zeros((self.page_capacity + 1, self.plan["page_tokens"]), bool)

    def limit_memory(self, memory: int) -> None:
        """The limit may also enlarge the cache. A step can read all of it, and needs scratch space in proportion."""
        self.page_capacity, page = self.most_pages, self.plan["page_bytes"]
        super().limit_memory(memory)
        pages = (memory - self.weight_bytes - self.arena_bytes) // (page + self.plan["buckets"][-1]["scratch_per_page"])
        self.idle_pages = self.page_capacity = max(1, min(self.most_pages, pages))
        self._reserve()

    def _open(self, kernel: str, context: int, providers: list[str]) -> Any:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = self._threads or 0
        options.add_session_config_entry("session.force_spinning_stop", "1")  # each session has its own threads
        # Further levels would fuse standard operators into some that only onnxruntime knows.
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_free_dimension_override_by_name(CAPACITY, self.page_capacity + 1)
        options.add_free_dimension_override_by_name(CONTEXT, context)
        settings: dict[str, dict[str, object]] = {name: {"device_id": self._ordinal} for name in MEMORIES}
        settings[CANN]["precision_mode"] = "must_keep_origin_dtype"  # by default it would compute f32 in f16
        model = self._artifact.read(self.plan["kernels"][kernel]["code"])
        chosen = [(name, settings.get(name, {})) for name in providers]
        session = self._runtime.InferenceSession(model, options, chosen)
        session.disable_fallback()
        return session

    def _array(self, argument: Any) -> NDArray[Any]:
        """A weight, or an empty cache."""
        if not (weight := self.plan["weights"].get(argument.name)):
            return np.zeros((*self._spoiled.shape, argument.shape[2]), np.float16)
        if "member" in weight:
            return np.ndarray(
                argument.shape, DTYPES[argument.type], self._artifact.mapping, self._artifact.span(weight["member"])[0]
            )
        array = np.empty(argument.shape, DTYPES[argument.type])
        read_weight(self._artifact, weight, 0, array.data.cast("B"))
        return array

    def _session(self, kernel: str, context: int) -> tuple[Any, Any]:
        """A session whose sizes are all fixed, and its binding of all that lasts from step to step."""
        if (kernel, context) not in self._sessions:
            session = self._open(kernel, context, [self.provider])
            binding, place = session.io_binding(), (MEMORIES.get(self.provider, "cpu"), self._ordinal)
            for argument in (argument for argument in session.get_inputs() if argument.type in DTYPES):
                if (name := argument.name) not in self._bound:
                    self._bound[name] = self._runtime.OrtValue.ortvalue_from_numpy(self._array(argument), *place)
                binding.bind_ortvalue_input(name, self._bound[name])
                if name not in self.plan["weights"]:
                    binding.bind_ortvalue_output(name + UPDATED, self._bound[name])
            self._sessions[kernel, context] = session, binding
        return self._sessions[kernel, context]

    def _run(self, kernel: str, context: int, inputs: dict[str, Any], outputs: dict[str, NDArray[Any]]) -> None:
        with _explained(f"{self.provider} could not run the model. If memory ran out, give a lower --max-memory"):
            session, binding = self._session(kernel, context)
            for name in {argument.name for argument in session.get_inputs()} & inputs.keys():
                binding.bind_cpu_input(name, inputs[name])
            for name, array in outputs.items():
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

    def _contexts(self) -> list[int]:
        """The counts of pages that steps are compiled for, each four times the last."""
        counts = [SMALLEST_CONTEXT // self.plan["page_tokens"]]
        while counts[-1] < self.page_capacity:
            counts.append(4 * counts[-1])
        return [*counts[:-1], self.page_capacity]

    def prepare(self) -> None:
        """An accelerator's provider compiles a graph when it first runs, which no request should wait for."""
        if self.provider != CPU:
            self.copy_page(0, 0)
            for bucket in self.plan["buckets"]:
                for context in self._contexts():
                    self._step(Step(self.plan["page_tokens"]), bucket, [], context)

    def _step(self, step: Step, bucket: Bucket, pages: list[int], context: int) -> NDArray[np.float32]:
        size, tokens, rows = step.page_tokens, bucket["tokens"], [output.row for output in step.outputs]

        def padded(words: list[int], length: int, filler: int = 0) -> NDArray[np.int32]:
            return np.array(words + [filler] * (length - len(words)), np.int32)

        positions, columns = padded(step.positions, tokens), {page: column for column, page in enumerate(pages)}
        leads = np.full((tokens, context), -1, np.int32)
        for first, count, own in _sequences(step):
            starts = size * np.arange(len(own))
            leads[first : first + count, [columns[page] for page in own]] = positions[first:][:count, None] - starts
        slots = np.divmod(padded(step.slots, tokens, self.page_capacity * size).astype(np.int64), size)
        most = min(tokens, self.plan["max_sequences"])
        inputs = {
            "tokens": padded(step.tokens, tokens),
            "positions": positions,
            "slots": np.stack(slots, 1),
            "outputs": padded(rows, most),
            "pages": padded(pages, context),
            "leads": leads,
        }
        logits, fits = np.empty((most, self.vocabulary), np.float32), np.empty((tokens, 1), np.int32)
        self._run(bucket["launches"][0]["kernel"], context, inputs, {"logits": logits, "fits": fits})
        self._spoiled[slots] = fits[:, 0] == 0
        spoiled = self._spoiled[pages]
        earliest = np.where(spoiled.any(1), spoiled.argmax(1), np.iinfo(np.int32).max)
        logits = logits[: len(rows)]
        logits[(leads[rows, : len(pages)] >= earliest).any(1)] = np.nan
        return logits

    def logits(self, step: Step) -> NDArray[np.float32]:
        """They are NaN from a token whose keys or values overflowed to the end of its sequence."""
        pages = list(dict.fromkeys(page for *_, own in _sequences(step) for page in own))
        context = next(count for count in self._contexts() if count >= len(pages))
        return self._step(step, self.bucket_for(step), pages, context)

    def copy_page(self, source: int, destination: int) -> None:
        inputs = {"source": np.array([source], np.int32), "destination": np.array([[destination]], np.int64)}
        self._run(COPY_KERNEL, 0, inputs, {})
        self._spoiled[destination] = self._spoiled[source]

    def commit_pages(self, count: int) -> None:
        """The cache has a fixed size."""

    def clear_pages(self, pages: list[int]) -> None:
        """The cache never holds NaN."""

    def close(self) -> None:
        super().close()
        self._sessions.clear()
        self._bound.clear()


def _sequences(step: Step) -> Iterator[tuple[int, int, list[int]]]:
    """Each one's first row, its count of rows, and its pages so far."""
    for first, count, end, first_page in np.reshape(step.sequences, (-1, len(SEQUENCE_FIELDS))).tolist():
        yield first, count, step.pages[first_page : first_page - (-end // step.page_tokens)]
