"""Answers one completion request, from reading its body to its last byte or its client's leaving."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.requests import ClientDisconnect, Request, empty_receive
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tsrun.errors import Error
from tsrun.model import Model
from tsrun.reply import Generation, Reply, join
from tsrun.server import protocol
from tsrun.server.bodies import Writer, event
from tsrun.server.metrics import Metrics
from tsrun.server.protocol import Refusal
from tsrun.server.settings import BODY_SECONDS, Settings

MOST_UNSENT = 8192
SMALL_BODY = 64 << 10
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def refusal_response(refusal: Refusal) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(refusal.status)
    return Response(protocol.encode(refusal.body), refusal.status, headers, JSONResponse.media_type)


async def read_body(request: Request, most: int) -> bytearray:
    body = bytearray()
    too_large = Refusal(413, "body_too_large", f"the body is over {most} bytes. Send less, or raise --max-body.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, "timeout", f"the body took over {BODY_SECONDS} seconds. Send it again.") from None
    return body


class Completions:
    """An ASGI application, since Starlette's responses do not notice a client that leaves before they start."""

    def __init__(self, model: Model, name: str, settings: Settings, metrics: Metrics) -> None:
        self._model, self._name, self._settings, self._metrics = model, name, settings, metrics
        self._most_active = model.engine.device.plan["max_sequences"] + settings.max_queue
        self._active = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival, outcome = time.perf_counter(), "cancelled"
        self._active += 1
        try:
            if self._active > self._most_active:
                raise Refusal(429, "queue_full", "the server's queue is full. Try again shortly, or raise --max-queue.")
            body = await read_body(Request(scope, receive), self._settings.max_body)
            asked = protocol.read(body, scope["path"].endswith("/chat/completions"), self._name)
            if self._active == 1 and len(body) <= SMALL_BODY:  # it keeps nobody waiting, and a thread would delay it
                reply = self._model.request(asked.prompt, asked.options)
            else:
                reply = await self._model.arequest(asked.prompt, asked.options)
            answer = asyncio.create_task(self._answer(asked, reply, arrival, scope, send))
            leaving = asyncio.ensure_future(receive())  # after the body, the only message is a disconnection
            leaving.add_done_callback(lambda _: answer.cancel())
            try:
                outcome = await answer
            except asyncio.CancelledError:
                if not leaving.done():
                    raise
            finally:
                leaving.cancel()
        except ClientDisconnect:
            pass
        except Error as error:
            refusal = Refusal.of(error)
            outcome = "refused" if refusal.status < 500 else "error"
            await refusal_response(refusal)(scope, receive, send)
        finally:
            self._active -= 1
            self._metrics.outcomes[outcome] += 1

    async def _timed(self, reply: Reply, last: float) -> AsyncGenerator[Generation]:
        latencies = self._metrics.first_token
        async with aclosing(self._model.apieces(reply, alone=self._active == 1)) as pieces:
            async for piece in pieces:
                if piece.token_ids:
                    now = time.perf_counter()
                    latencies.observe(now - last)
                    latencies, last = self._metrics.inter_token, now
                yield piece

    async def _answer(self, asked: protocol.Asked, reply: Reply, arrival: float, scope: Scope, send: Send) -> str:
        """Gives the outcome."""
        if asked.options.get("logprobs") is not None and self._model.tokenizer:
            await asyncio.to_thread(lambda: self._model.tokenizer.guidance)  # slow the first time
        writer = Writer(asked, self._name, self._model.tokenizer)
        async with aclosing(self._timed(reply, arrival)) as pieces:
            if asked.stream:
                return await self._stream(reply, pieces, writer, send)
            result = join([piece async for piece in pieces])
        await JSONResponse(writer.whole(result))(scope, empty_receive, send)
        return str(result.finish_reason)

    async def _stream(self, reply: Reply, pieces: AsyncGenerator[Generation], writer: Writer, send: Send) -> str:
        """Events that are ready together go in one write, so that a server that has fallen behind catches up."""
        start = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
        started, data = asyncio.ensure_future(send(start)), b""  # sent once the engine has the request
        try:
            while not (piece := await anext(pieces)).finish_reason:
                data += writer.events(piece)
                if len(data) > MOST_UNSENT * reply.behind:
                    await started
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    data = b""
                    if reply.behind:
                        await asyncio.sleep(0)  # lets other streams, and news of a disconnection, through
            data, outcome = data + writer.events(piece), piece.finish_reason
        except Error as error:
            data, outcome = data + event(Refusal.of(error).body), "error"
        await started
        await send({"type": "http.response.body", "body": data})
        return outcome
