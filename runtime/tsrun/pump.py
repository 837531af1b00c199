"""Advances an engine from a thread of its own, for callers in event loops, which must not block."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import suppress

from tsrun.engine import Engine
from tsrun.scheduler import Sequence

log = logging.getLogger("tsrun")
# Waking a loop and its client takes a core from a CPU's step, so tokens that come this close together share a wake.
GATHER_SECONDS = 0.02


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class Pump:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watched: dict[Sequence, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        self._work = threading.Event()
        self._gather = GATHER_SECONDS if engine.device.depth == 1 else 0.0
        self._unannounced: set[Sequence] = set()
        self._stepped = self._announced = 0.0
        engine.on_change = self._announce
        threading.Thread(target=self._run, name="tsrun-engine", daemon=True).start()

    def _run(self) -> None:
        while not self._engine.closed:
            self._work.wait()
            self._work.clear()
            while self._watched or self._engine.abandoned:
                self._advance()

    def _advance(self, wait: bool = True) -> None:
        try:
            self._engine.advance(wait)
        except Exception:  # the requests that it failed have been told
            log.exception("A step failed.")

    def _announce(self, sequences: list[Sequence]) -> None:
        """A first token and an ending are told at once, and the rest unless another step fits in the gathering time."""
        self._unannounced.update(sequences)
        before, self._stepped = self._stepped, time.perf_counter()
        overdue = 2 * self._stepped - before >= self._announced + self._gather
        if overdue or any(sequence.finish_reason or len(sequence.generated) == 1 for sequence in sequences):
            self._wake(self._unannounced)
            self._unannounced, self._announced = set(), self._stepped
        if self._engine.closed:
            self._work.set()

    def _wake(self, sequences: set[Sequence]) -> None:
        """Wakes each loop once, however many of its sequences have news."""
        news: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for sequence in sequences:
            if watcher := (self._watched.pop if sequence.finish_reason else self._watched.get)(sequence, None):
                news.setdefault(watcher[0], []).append(watcher[1])
        for loop, events in news.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_set_all, events)

    async def tokens(self, sequence: Sequence, alone: bool = False) -> AsyncGenerator[int]:
        """Adds a sequence and yields its tokens. Closing the iterator, or cancelling its task, cancels the sequence.

        With `alone`, the loop has nothing else to do. It then waits for a GPU's first step itself, which saves the
        first token two hand-offs between threads.
        """
        event, sent = asyncio.Event(), 0
        self._engine.add(sequence)
        try:
            if alone and self._engine.device.depth > 1:
                self._advance(wait=False)
                await asyncio.sleep(0)
                self._advance()
                for token in sequence.generated[:]:
                    sent += 1
                    yield token
            self._watch(sequence, event)
            while True:
                finished = sequence.finish_reason
                for token in sequence.generated[sent:]:
                    sent += 1
                    yield token
                if finished:
                    break
                await event.wait()
                event.clear()
        finally:
            if not sequence.finish_reason:
                self._engine.cancel(sequence)
                self._work.set()
        if sequence.error:
            raise sequence.error

    def _watch(self, sequence: Sequence, event: asyncio.Event) -> None:
        self._watched[sequence] = asyncio.get_running_loop(), event
        if self._engine.closed:
            self._engine.advance()  # the thread has ended, and this only fails the sequence
        if sequence.finish_reason:
            self._watched.pop(sequence, None)
        else:
            self._work.set()
