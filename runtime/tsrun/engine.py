"""Runs the scheduler's steps on a device, preparing the next step while the device works on the current one."""

import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tsrun.devices.base import Device
from tsrun.errors import Error, HardwareError, RequestError
from tsrun.pages import Lease, PagePool
from tsrun.picker import DevicePicker, HostPicker
from tsrun.sampling import FAILED, Logprob, Sampling
from tsrun.scheduler import Batch, Scheduler, Sequence
from tsrun.speculation.drafter import Drafter
from tsrun.speculation.planner import Drafting, Speculator
from tsrun.states import StatePool
from tsrun.step import Guide, Output, Step

CLOSED = "the model is closed. Load it again with tsrun.load."
NOT_FINITE = "the model produced logits that are not finite. Check the checkpoint with `tscompile verify`."


class _FairLock:
    """A thread that releases it cannot take it again ahead of one that is waiting."""

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._turnstile:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


@dataclass
class _Flight:
    """A step on the device. One that needs guides has no `tokens`, and gets `samples` once they can be made."""

    batch: Batch
    drafting: Drafting
    tokens: Callable[[], list[int]] | None
    samples: Callable[[], list[Logprob]] | None = None

    @property
    def blocks(self) -> bool:
        """Whether its logits are still needed, by the device's sampler or by the host's."""
        return not (self.tokens or self.samples) or any(isinstance(s.picker, HostPicker) for s in self.batch.sampled)


class Engine:
    """Thread-safe: whichever caller wants a token advances every running sequence."""

    def __init__(self, device: Device) -> None:
        self.device = device
        plan = device.plan
        sizes = (plan["page_tokens"], device.page_capacity, device.idle_pages, device.host_pages)
        self.pool = StatePool(*sizes, device.state_pages) if device.state_pages else PagePool(*sizes)
        self.scheduler = Scheduler(self.pool, plan["buckets"][-1]["tokens"], device.shared_step, plan["max_sequences"])
        self.speculator = self.scheduler.speculator = Speculator(
            device.draft_costs, Drafter(plan) if "draft" in plan else None
        )
        self.on_change: Callable[[list[Sequence]], None] = lambda sequences: None
        self.arrived: deque[Sequence] = deque()
        self.abandoned: deque[Sequence] = deque()
        self.closed: Error | None = None  # what requests fail with from then on
        self.failure: BaseException | None = None  # of the last step
        self._in_flight: deque[_Flight] = deque()
        self._lock = _FairLock()

    def add(self, sequence: Sequence) -> None:
        self.arrived.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Takes no lock, as an event loop or the garbage collector may call it."""
        if not sequence.finish_reason:
            self.abandoned.append(sequence)

    def tokens(self, sequence: Sequence) -> Generator[int]:
        """The tokens of an added sequence. Closing the iterator cancels the sequence."""
        try:
            sent, finished = 0, None
            while not finished:
                with self._lock:
                    if sent == len(sequence.generated) and not sequence.finish_reason:
                        self._advance()
                    fresh, finished = sequence.generated[sent:], sequence.finish_reason
                sent += len(fresh)
                yield from fresh
        finally:
            self.cancel(sequence)
        if sequence.error:
            raise sequence.error

    def advance(self, wait: bool = True) -> None:
        with self._lock:
            self._advance(wait=wait)

    def _advance(self, submit: bool = True, wait: bool = True) -> None:
        """Fills the device's queue, and waits for its oldest step."""
        scheduler, flights, start = self.scheduler, self._in_flight, time.perf_counter()
        try:
            self._read_mail()
            while submit and len(flights) < self.device.depth and not (flights and flights[-1].blocks):
                batch = scheduler.plan(settled=not flights)
                if not batch.step.tokens:
                    break
                self._submit(batch)
                self._guide_oldest()
            if wait and flights:
                self._collect(flight := flights.popleft())
                self._guide_oldest()
                batch, drafting = flight.batch, flight.drafting
                streams = 0 if drafting and not drafting[0][0].outputs else batch.streams  # not if it caught up
                self.speculator.observe(streams, batch.drafted, time.perf_counter() - start, bool(drafting))
                self.failure = None
        except BaseException as cause:
            self.failure = cause
            interrupted = Error(f"a step was interrupted by {cause!r}. Try again.")
            self._abort(cause if isinstance(cause, HardwareError) else interrupted)
            raise
        finally:
            changed, scheduler.changed = scheduler.changed, []
            self.on_change(changed)

    def _abort(self, error: Error) -> None:
        self._in_flight.clear()
        self.scheduler.abort(error)

    def _read_mail(self) -> None:
        scheduler, cancelled = self.scheduler, len(self.abandoned)  # counted first, so each of them has arrived
        while self.arrived:
            scheduler.waiting.append(self.arrived.popleft())
        for _ in range(cancelled):
            scheduler.finish(self.abandoned.popleft(), "cancelled")
        while self.closed and scheduler.waiting:
            scheduler.finish(scheduler.waiting[0], "error", self.closed)

    def _prepare_pages(self) -> None:
        self.device.commit_pages(self.pool.touched)
        for source, destination in self.pool.copies:
            if source is None:
                self.device.clear_pages([destination])
            else:
                self.device.copy_page(source, destination)
        self.pool.copies.clear()

    def _submit(self, batch: Batch) -> None:
        for sequence in batch.seated:
            self.speculator.restart(sequence)
            if sequence.sampling.penalised:
                self.device.reset_seen(sequence.seat, sequence.prompt, sequence.generated)
        self._prepare_pages()
        drafting = self.speculator.start(batch, self.device.submit)
        pickers = [sequence.picker for sequence in batch.sampled if sequence.picker]
        if guided := any(isinstance(picker, DevicePicker) for picker in pickers):
            self.device.forward(batch.step)
        self._in_flight.append(_Flight(batch, drafting, None if guided else self.device.submit(batch.step)))
        for picker in pickers:
            if isinstance(picker, HostPicker):
                picker.prepare()  # while the device works

    def _guide_oldest(self) -> None:
        """Every earlier token is known, so its masks can be made while the device computes its logits."""
        if not self._in_flight or (flight := self._in_flight[0]).tokens or flight.samples:
            return
        self.speculator.resolve(flight.batch, flight.drafting)
        sampled, guides = flight.batch.sampled, list[Guide]()
        pickers = {s: s.picker for s in sampled if isinstance(s.picker, DevicePicker) and not s.finish_reason}
        DevicePicker.prepare_all(list(pickers.values()))
        for sequence, outputs in sampled.items():
            guides += pickers[sequence].guides(sequence.draft) if sequence in pickers else [Guide()] * len(outputs)
        flight.samples = self.device.sample(guides)

    def _collect(self, flight: _Flight) -> None:
        batch, samples = flight.batch, flight.samples() if flight.samples else []
        tokens = flight.tokens() if flight.tokens else [sample.token_id for sample in samples]
        if flight.tokens:
            self.speculator.resolve(batch, flight.drafting)
        for sequence, outputs in batch.sampled.items():
            if sequence.finish_reason:
                continue  # the device ran one step past the end
            try:
                if FAILED in tokens[outputs.start : outputs.stop] + sequence.draft:
                    sequence.sound = 0
                    self.device.clear_pages(sequence.lease.private)
                    raise Error(NOT_FINITE)
                for index in outputs:
                    if isinstance(picker := sequence.picker, DevicePicker):
                        picker.take(samples[index])
                    elif isinstance(picker, HostPicker):
                        if index > outputs.start:
                            picker.prepare()
                        tokens[index] = picker.pick(self.device.output_logits(index), batch.step.outputs[index].draw)
                    if not self.scheduler.record(sequence, tokens[index]):
                        break
            except HardwareError:
                raise
            except Error as error:
                self.scheduler.finish(sequence, "error", error)

    def logits(self, tokens: list[int], positions: list[int], stepwise: bool) -> NDArray[np.float32]:
        """Logits at ascending `positions`, in steps as large as they allow, or each in a step of its own."""
        most, lease = self.device.plan["max_sequences"], Lease()
        result = np.empty((len(positions), self.device.vocabulary), np.float32)
        with self._lock:
            if self.closed:
                raise self.closed
            while self._in_flight or self.abandoned:
                self._advance(submit=False)
            try:
                start = done = 0
                while done < len(positions):
                    if stepwise:
                        end = max(positions[done], start + 1)
                    else:
                        end = positions[min(done + most, len(positions)) - 1] + 1
                    end = min(end, start + self.scheduler.max_tokens)
                    wanted = positions[done : bisect_left(positions, end)]
                    if not self.pool.grow(lease, end):
                        raise HardwareError("running requests hold the KV cache. Ask for logits when they have ended.")
                    step = Step(self.pool.page_tokens)
                    step.add(tokens[start:end], start, lease.pages, lease.stops(start, end))
                    step.outputs = [Output(position - start, most, Sampling(), 0) for position in wanted]
                    self._prepare_pages()
                    result[done : done + len(wanted)] = self.device.logits(step)
                    start, done = end, done + len(wanted)
                if not np.isfinite(result[-1:]).all():
                    self.device.clear_pages(lease.pages)
            finally:
                self.pool.release(lease)
        return result

    def close(self, cause: Error | None = None) -> None:
        with self._lock:
            if not self.closed:
                self.closed = cause or RequestError(CLOSED)
                self._abort(self.closed)
                self._advance(submit=False)
                self.device.close()
