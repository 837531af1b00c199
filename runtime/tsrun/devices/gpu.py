"""Runs a GPU target on any driver: each bucket is one recorded graph that ends by sampling, or two if guided."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tsrun.artifact import Artifact
from tsrun.devices.base import Device
from tsrun.devices.driver import Call, Driver, Sum, Transfer
from tsrun.devices.vendor import VendorDriver
from tsrun.devices.weights import read_weight
from tsrun.errors import HardwareError
from tsrun.sampling import MOST_LOGPROBS, Logprob
from tsrun.schema import Bucket, Launch, TargetEntry
from tsrun.step import REPORT, Guide, Step, encode_guides, mask_bytes

WEIGHT_ALIGNMENT = 512
TICKETS = 16  # steps whose results may be uncollected, those of a draft model included
HOST_CACHE = 4 << 30
MOST_COMMITTED_AHEAD = 2 << 30


class GpuDevice(Device):
    depth = 2
    shared_step = 1024
    draft_costs = (0.25, 0.02)

    def __init__(self, artifact: Artifact, target: TargetEntry, driver: Driver, host_cache: int | None = None) -> None:
        self.driver, self._artifact = driver, artifact
        self._graphs: dict[int, Callable[[], None]] = {}
        self._halves: dict[int, tuple[Bucket, Callable[[], None]]] = {}  # a bucket less its sampler, and the guided one
        self._await_sample: Callable[[], None] = lambda: None
        self._ticket = self._committed_pages = 0
        self._host_slots: dict[int, int] = {}
        self._await_weights: Callable[[], None] = lambda: None
        try:
            super().__init__(artifact.plan(target), artifact.manifest["model"])
            self.host_pages = (HOST_CACHE if host_cache is None else host_cache) // self.plan["page_bytes"]
            self.penalises_drafts = any(kernel["name"] == "count_drafts" for kernel in self.plan["kernels"].values())
            self.takes_guides = "guided" in self.plan["buckets"][0]
            self._allocate()
        except BaseException:
            self.close()
            raise

    def _allocate(self) -> None:
        driver, plan, seats = self.driver, self.plan, self.plan["max_sequences"]
        free, needed = driver.free_memory(), self.least_bytes
        if free < needed:
            raise HardwareError(f"needs {needed / 1e9:.1f} GB of GPU memory, and {free / 1e9:.1f} GB is free")
        self.idle_pages = self.page_capacity = self.pages_within(free)
        address = driver.allocate(self.weight_bytes + WEIGHT_ALIGNMENT * len(plan["weights"]))
        self.addresses, transfers = {}, []
        for region, weight in plan["weights"].items():
            self.addresses[region] = address
            transfers.append(Transfer(address, weight["bytes"], partial(read_weight, self._artifact, weight)))
            address += -(-weight["bytes"] // WEIGHT_ALIGNMENT) * WEIGHT_ALIGNMENT
        self._await_weights = driver.start_transfers(transfers)
        self.addresses |= {
            "step": driver.allocate(self.step_bytes),
            "arena": driver.reserve(self.arena_bytes),
            "feed": driver.allocate(4 * (3 * seats + 1)),  # each seat's last token, one for `logits`, and guesses
            "seen": driver.reserve(4 * seats * self.vocabulary),
            "results": driver.allocate_shared(4 * seats * (TICKETS + 1)),
        }

    def _reserve_cache(self) -> None:
        """As late as it can be, so after `limit_memory`: on some drivers a reservation takes its memory at once."""
        if "cache" not in self.addresses:
            self.addresses["cache"] = self.driver.reserve(self.page_capacity * self.plan["page_bytes"])

    def record(self, bucket: Bucket) -> Callable[[], None]:
        self._reserve_cache()
        unused = bucket["guided"].get("extra_bytes", 0) if "guided" in bucket else 0
        self.driver.commit(self.addresses["arena"], bucket["arena_bytes"] - unused)
        calls, arena = list[Call | Sum](self._calls(bucket["launches"])), self.addresses["arena"]
        for sum in reversed(bucket.get("sums", [])):
            calls.insert(sum["before"], Sum(arena + sum["terms"], arena + sum["result"], sum["length"], sum["dtype"]))
        return self.driver.record(self._artifact, calls)

    def stopwatch(self, groups: list[list[Launch]]) -> Callable[[], list[float]]:
        if not isinstance(self.driver, VendorDriver):
            return super().stopwatch(groups)
        return self.driver.stopwatch(self._artifact, list(map(self._calls, groups)))

    def _calls(self, launches: list[Launch]) -> list[Call]:
        return [
            Call(
                launch["kernel"],
                self.plan["kernels"][launch["kernel"]],
                launch["grid"],
                [(self.addresses[region] + offset, *shape) for region, offset, *shape in launch["arguments"]],
            )
            for launch in launches
        ]

    def _launch(self, step: Step, bucket: Bucket, ticket: int) -> None:
        self._last_bucket = bucket
        if id(bucket) not in self._graphs:
            self._graphs[id(bucket)] = self.record(bucket)
            self._await_weights()
        self.driver.write(self.addresses["step"], step.encode(bucket["tokens"], self.plan["max_sequences"], ticket))
        self._graphs[id(bucket)]()

    def _start(self, step: Step, bucket: Bucket) -> None:
        self._ticket = (self._ticket + 1) % TICKETS
        self._launch(step, bucket, self._ticket)

    def _collector(self, wait: Callable[[], None], count: int) -> Callable[[], list[int]]:
        results = self.addresses["results"] + 4 * self._ticket * self.plan["max_sequences"]

        def collect() -> list[int]:
            wait()
            return list((ctypes.c_int32 * count).from_address(results))

        return collect

    def submit(self, step: Step) -> Callable[[], list[int]]:
        self._start(step, self.bucket_for(step))
        return self._collector(self.driver.mark(self._ticket), len(step.outputs))

    def _halve(self, bucket: Bucket) -> tuple[Bucket, Callable[[], None]]:
        if "reports" not in self.addresses:  # not at the start, as pinning memory is slow
            seats, guide = self.plan["max_sequences"], 8 + mask_bytes(self.sampled_vocabulary)
            self._staging = self.driver.allocate_shared(seats * guide)
            self.addresses["reports"] = self.driver.allocate_shared(seats * REPORT.size)
        self.driver.commit(self.addresses["arena"], bucket["arena_bytes"])
        guided, model = bucket["guided"], bucket.copy()
        model["launches"] = bucket["launches"][: guided["after"]]
        return model, self.driver.record(self._artifact, [*self._calls(guided["launches"])])

    def forward(self, step: Step) -> None:
        bucket = self.bucket_for(step)
        if id(bucket) not in self._halves:
            self._halves[id(bucket)] = self._halve(bucket)
        model, self._sampler = self._halves[id(bucket)]
        self._start(step, model)

    def sample(self, guides: list[Guide]) -> Callable[[], list[Logprob]]:
        data = encode_guides(guides, self.sampled_vocabulary)
        self._await_sample()  # a rank that is never asked for its samples may still be copying the last guides
        ctypes.memmove(self._staging, data, len(data))
        place = self.addresses["arena"] + self._last_bucket["guided"]["guides_offset"]
        self.driver.copy(place, self._staging, len(data))
        self._sampler()
        self._await_sample = self.driver.mark(self._ticket)
        tokens = self._collector(self._await_sample, len(guides))
        return lambda: [self._report(row, token, guides[row].top) for row, token in enumerate(tokens())]

    def _report(self, row: int, token: int, top: int | None) -> Logprob:
        if top is None:
            return Logprob(token, 0.0, [])
        own, *words = REPORT.unpack(ctypes.string_at(self.addresses["reports"] + row * REPORT.size, REPORT.size))
        return Logprob(token, own, list(zip(words[MOST_LOGPROBS:], words[:top], strict=False)))

    def logits(self, step: Step) -> NDArray[np.float32]:
        self._launch(step, bucket := self.bucket_for(step), TICKETS)
        rows, stride = len(step.outputs), bucket["logits_stride"]
        data = self.driver.read(self.addresses["arena"] + bucket["logits_offset"], 4 * rows * stride)
        return np.frombuffer(data, np.float32).reshape(rows, stride)[:, : self.vocabulary]

    def output_logits(self, index: int) -> NDArray[np.float32]:
        offset = self._last_bucket["logits_offset"] + 4 * index * self._last_bucket["logits_stride"]
        row = self.driver.read(self.addresses["arena"] + offset, 4 * self.sampled_vocabulary)
        return np.frombuffer(row, np.float32)

    def reset_seen(self, seat: int, prompt: list[int], generated: Sequence[int] = ()) -> None:
        size = 4 * self.vocabulary
        self.driver.commit(self.addresses["seen"], (seat + 1) * size)
        self.driver.write(self.addresses["seen"] + seat * size, self.seen_in(prompt, generated).tobytes())

    def commit_pages(self, count: int) -> None:
        """Commits as much again, since a filling prefix cache would otherwise make every request wait for it."""
        if count > self._committed_pages:
            self._reserve_cache()
            size = self.plan["page_bytes"]
            pages = max(count, min(2 * count, count + MOST_COMMITTED_AHEAD // size, self.page_capacity))
            self.driver.commit(self.addresses["cache"], pages * size)
            self._committed_pages = pages

    def _page_address(self, page: int) -> int:
        if page >= 0:
            return self.addresses["cache"] + page * self.plan["page_bytes"]
        if page not in self._host_slots:
            self._host_slots[page] = self.driver.allocate_shared(self.plan["page_bytes"])
        return self._host_slots[page]

    def copy_page(self, source: int, destination: int) -> None:
        self.driver.copy(self._page_address(destination), self._page_address(source), self.plan["page_bytes"])

    def clear_pages(self, pages: list[int]) -> None:
        for page in pages:
            self.driver.zero(self._page_address(page), self.plan["page_bytes"])

    def close(self) -> None:
        try:
            self._await_weights()
        finally:
            self.driver.close()
