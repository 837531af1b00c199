"""The server's routes, and who may use them."""

import hmac
import time

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tsrun.model import Model
from tsrun.server.completions import Completions, refusal_response
from tsrun.server.metrics import Metrics
from tsrun.server.protocol import Refusal, check_model
from tsrun.server.settings import Settings

ROUTES = "POST /v1/chat/completions or /v1/completions, or GET /v1/models, /health or /metrics"


def deny(headers: Headers, key: str | None) -> Refusal | None:
    if key is None:
        if "origin" in headers:  # any site that the user visits could otherwise post to a loopback port
            return Refusal(403, "origin_refused", "requests from web pages need a key. Start with --api-key.")
        return None
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode()):
        return None
    return Refusal(401, "invalid_api_key", "the API key is missing or wrong. Send `Authorization: Bearer KEY`.")


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, "unknown_route", f"this server has no such route. Use {ROUTES}.")
    if not isinstance(error, Refusal):
        error = Refusal(500, None, "the server failed. Its standard error has the cause.")
    return refusal_response(error)


def application(model: Model, name: str, settings: Settings) -> ASGIApp:
    metrics = Metrics(model.engine)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tsrun"}
    card["max_model_len"] = model.context

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def one_model(request: Request) -> Response:
        check_model(request.path_params["name"], name)
        return JSONResponse(card)

    async def health(request: Request) -> Response:
        if failure := model.engine.failure:
            raise Refusal(503, "device_failed", f"the last step failed: {failure}. Restart the server.")
        return JSONResponse({"status": "ok"})

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), media_type="text/plain; version=0.0.4")

    completions = Completions(model, name, settings, metrics)
    routes = [
        Route("/v1/chat/completions", completions, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", scrape),
    ]
    router = Starlette(routes=routes, exception_handlers=dict.fromkeys((HTTPException, Refusal, Exception), _failure))

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        denial = None if scope["path"] == "/health" else deny(Headers(scope=scope), settings.api_key)
        await (refusal_response(denial) if denial else router)(scope, receive, send)

    return guarded
