"""Runs the scheduler's steps on a device, preparing the next step while the device works on the current one."""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator

import numpy as np
from numpy.typing import NDArray

from tsrun.devices.base import Device
from tsrun.errors import Error, RequestError
from tsrun.sampling import FAILED, Sampling
from tsrun.scheduler import Scheduler, Sequence
from tsrun.step import Output, Step


class Engine:
    """Thread-safe: whichever caller wants a token advances every running sequence."""

    def __init__(self, device: Device) -> None:
        self.device = device
        plan = device.plan
        largest = plan["buckets"][-1]["tokens"]
        self.scheduler = Scheduler(plan["page_tokens"], device.page_capacity, largest, plan["max_sequences"])
        self._in_flight: deque[tuple[Callable[[], list[int]], list[Sequence]]] = deque()
        self._abandoned: deque[Sequence] = deque()
        self._lock = threading.Lock()
        self._closed = False

    def add(self, sequence: Sequence) -> None:
        with self._lock:
            self.scheduler.waiting.append(sequence)

    def tokens(self, sequence: Sequence) -> Generator[int]:
        """The tokens of an added sequence. Closing the iterator cancels the sequence."""
        try:
            sent = 0
            while True:
                with self._lock:
                    if sent == len(sequence.generated) and not sequence.finish_reason:
                        self._advance()
                    fresh, finished = sequence.generated[sent:], sequence.finish_reason
                sent += len(fresh)
                yield from fresh
                if finished:
                    break
        finally:
            self._abandoned.append(sequence)  # the garbage collector may get here while the lock is held
        if sequence.error:
            raise sequence.error

    def _prepare(self) -> None:
        if self._closed:
            raise RequestError("the model is closed. Load it again with tsrun.load.")
        while self._abandoned:
            self.scheduler.finish(self._abandoned.popleft(), "cancelled")

    def _advance(self) -> None:
        self._prepare()
        try:
            for sequence in self.scheduler.admit():
                if sequence.sampling.penalised:
                    self.device.reset_seen(sequence.seat, sequence.prompt)
            while len(self._in_flight) < self.device.depth:
                step, sampled = self.scheduler.plan()
                if not step.tokens:
                    break
                self.device.commit_pages(self.scheduler.pages_touched)
                self._in_flight.append((self.device.submit(step), sampled))
            if self._in_flight:
                collect, sampled = self._in_flight.popleft()
                for sequence, token in zip(sampled, collect(), strict=True):
                    if token == FAILED:
                        self.device.clear_pages(sequence.pages)
                    self.scheduler.record(sequence, token)
        except BaseException as cause:
            # The books may now count a step that never ran, so nothing that was running can go on.
            for sequence in list(self.scheduler.running):
                self.scheduler.finish(sequence, "error", Error(f"a step was interrupted by {cause!r}. Try again."))
            raise

    def logits(self, tokens: list[int], positions: list[int], stepwise: bool) -> NDArray[np.float32]:
        """Logits at ascending `positions`, in steps as large as they allow, or each in a step of its own."""
        scheduler, most = self.scheduler, self.device.plan["max_sequences"]
        result = np.empty((len(positions), self.device.vocabulary), np.float32)
        pages: list[int] = []
        with self._lock:
            self._prepare()
            try:
                start = done = 0
                while done < len(positions):
                    if stepwise:
                        end = max(positions[done], start + 1)
                    else:
                        end = positions[min(done + most, len(positions)) - 1] + 1
                    end = min(end, start + scheduler.max_tokens)
                    wanted = positions[done : bisect_left(positions, end)]
                    scheduler.grow(pages, end)
                    step = Step(scheduler.page_tokens)
                    step.add(tokens[start:end], start, pages)
                    step.outputs = [Output(position - start, most, Sampling(), 0) for position in wanted]
                    self.device.commit_pages(scheduler.pages_touched)
                    result[done : done + len(wanted)] = self.device.logits(step)
                    start, done = end, done + len(wanted)
                if not np.isfinite(result[-1:]).all():
                    self.device.clear_pages(pages)
            finally:
                scheduler.release(pages)
        return result

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.device.close()
