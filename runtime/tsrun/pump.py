"""Advances an engine from a thread of its own, for callers in event loops, which must not block."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress

from tsrun.engine import Engine
from tsrun.scheduler import Sequence

log = logging.getLogger("tsrun")


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class Pump:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watched: dict[Sequence, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        self._work = threading.Event()
        engine.on_change = self._announce
        threading.Thread(target=self._run, name="tsrun-engine", daemon=True).start()

    def _run(self) -> None:
        while not self._engine.closed:
            self._work.wait()
            self._work.clear()
            while self._watched or self._engine.abandoned:
                try:
                    self._engine.advance()
                except Exception:  # the requests that it failed have been told
                    log.exception("A step failed.")

    def _announce(self, sequences: list[Sequence]) -> None:
        """Wakes each loop once a step, however many of its sequences have news."""
        news: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for sequence in sequences:
            if watcher := (self._watched.pop if sequence.finish_reason else self._watched.get)(sequence, None):
                news.setdefault(watcher[0], []).append(watcher[1])
        for loop, events in news.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_set_all, events)
        if self._engine.closed:
            self._work.set()

    async def tokens(self, sequence: Sequence) -> AsyncGenerator[int]:
        """Adds a sequence and yields its tokens. Closing the iterator, or cancelling its task, cancels the sequence."""
        event = asyncio.Event()
        self._watched[sequence] = asyncio.get_running_loop(), event
        self._engine.add(sequence)
        self._work.set()
        try:
            if self._engine.closed:
                self._engine.advance()  # the thread has ended, and this only fails the sequence
            sent, finished = 0, None
            while not finished:
                await event.wait()
                event.clear()
                finished = sequence.finish_reason
                for token in sequence.generated[sent:]:
                    sent += 1
                    yield token
        finally:
            self._engine.cancel(sequence)
            self._work.set()
        if sequence.error:
            raise sequence.error
