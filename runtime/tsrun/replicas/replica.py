"""One loaded model, with the server's own application in front of it."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from starlette.types import Message, Scope

import tsrun
from tsrun.server.app import application
from tsrun.server.settings import Settings


class Replica:
    def __init__(self, artifact: str, loading: dict[str, Any], settings: Settings) -> None:
        self._model = tsrun.load(artifact, **loading)
        self._application = application(self._model, settings.model_name or self._model.info["name"], settings)

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._model.engine.failure:
            raise tsrun.HardwareError(f"the last step failed: {self._model.engine.failure}")

    async def answer(self, prefixes: list[bytes], scope: Scope, body: bytes) -> AsyncIterator[Message | bytes]:
        """The response's start, then its body in pieces. Those that are ready together make one."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})
        running = asyncio.ensure_future(self._application(scope, incoming.get, outgoing.put))
        running.add_done_callback(lambda _: outgoing.put_nowait({}))
        try:
            yield await outgoing.get()
            more = True
            while more:
                ready = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                more = ready[-1].get("more_body", False)
                yield b"".join(message.get("body", b"") for message in ready)
            await running
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
