"""The life of a server process: listen, load, serve, drain."""

import asyncio
import gc
import ipaddress
import resource
import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from tsrun.errors import RequestError
from tsrun.server.settings import Settings

if TYPE_CHECKING:
    import uvicorn

    from tsrun.model import Model

BACKLOG = 4096
IDLE_SECONDS = 75  # longer than clients keep a connection, so that none is closed as it is reused
QUIET_SECONDS = 0.25
GRACE_SECONDS = 2  # after the drain, for clients to read that their requests failed


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise RequestError(f"cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def _run(server: "uvicorn.Server", listener: socket.socket, model: "Model", drain_seconds: int) -> None:
    from tsrun.server.protocol import Refusal

    async def end_drain() -> None:
        while not server.should_exit:
            await asyncio.sleep(0.2)
        await asyncio.sleep(drain_seconds)
        await asyncio.to_thread(model.engine.close, Refusal(503, "shutting_down", "the server stopped. Try again."))

    async def load_vocabulary() -> None:
        """It stops every thread for up to half a second, so it waits for the first quiet moment."""
        await asyncio.sleep(QUIET_SECONDS)
        while model.engine.scheduler.running:
            await asyncio.sleep(QUIET_SECONDS)
        if model.tokenizer:
            model.tokenizer.vocabulary.whole()

    chores = [asyncio.create_task(chore()) for chore in (end_drain, load_vocabulary)]
    await server.serve([listener])
    for chore in chores:
        chore.cancel()


def serve(load: Callable[[], "Model"], settings: Settings) -> None:
    """Listens first, so that a client that comes while the model loads waits and is not refused."""
    gc.disable()  # a start makes almost no garbage
    with _listen(settings.host, settings.port) as listener, load() as model:
        import uvicorn

        from tsrun.server.app import application

        name = settings.model_name or model.info["name"]
        config = uvicorn.Config(
            application(model, name, settings),
            http="httptools",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds + GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again after the drain
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        sys.setswitchinterval(0.0005)  # the longest that the engine's thread waits for another
        gc.freeze()
        gc.enable()
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {name} on {model.target} at http://{address}:{port}/v1", file=sys.stderr)
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            print("warning: anyone who can reach this address can use the model. Set --api-key.", file=sys.stderr)
        asyncio.run(_run(server, listener, model, settings.drain_seconds))
