"""The one address of all replicas. It turns a replica's death into a retry or an error event."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError
from ray.serve.exceptions import BackPressureError
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tsrun.replicas.affinity import prefixes
from tsrun.server.app import deny
from tsrun.server.bodies import event
from tsrun.server.completions import SMALL_BODY, read_body, refusal_response
from tsrun.server.protocol import Refusal
from tsrun.server.settings import Settings

ATTEMPTS = 3  # a request that kills its replica must not go on to kill them all
LOST = (503, "replica_lost", "the replica that had this request stopped. Send it again.")


async def _relay(first: bytes, rest: Any) -> AsyncIterator[bytes]:
    try:
        yield first
        async for piece in rest:
            yield piece
    except RayError:
        yield event(Refusal(*LOST).body)
    finally:
        rest.cancel()


class Gateway:
    def __init__(self, replicas: Any, settings: Settings) -> None:
        self._answer, self._settings = replicas.answer.options(stream=True), settings

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._forward(request)
        except Refusal as refusal:
            return refusal_response(refusal)

    async def _forward(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        if path != "/health" and (denial := deny(request.headers, self._settings.api_key)):
            raise denial
        if path == "/metrics":
            raise Refusal(404, "unknown_route", "each replica counts only its own requests. Use Ray's metrics.")
        body = bytes(await read_body(request, self._settings.max_body))
        keys = prefixes(body) if len(body) <= SMALL_BODY else await asyncio.to_thread(prefixes, body)
        scope = {name: request.scope[name] for name in ("type", "method", "headers", "query_string")} | {"path": path}
        for _ in range(ATTEMPTS):  # until the client has seen something
            pieces = self._answer.remote(keys, scope, body)
            try:
                start, first = await anext(pieces), await anext(pieces)
            except (ActorDiedError, ActorUnavailableError):
                continue
            except BackPressureError:
                raise Refusal(429, "queue_full", "the queue is full. Try again shortly, or raise max_queue.") from None
            except asyncio.CancelledError:  # the client left
                pieces.cancel()
                raise
            headers = {name.decode(): value.decode() for name, value in start["headers"]}
            if "content-length" in headers:
                return Response(first, start["status"], headers)
            return StreamingResponse(_relay(first, pieces), start["status"], headers)
        raise Refusal(*LOST)
