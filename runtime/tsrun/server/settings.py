"""The server's options and limits."""

from typing import NamedTuple

BODY_SECONDS = 60


class Settings(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = None
    model_name: str | None = None
    max_queue: int = 1024
    max_body: int = 8 << 20
    drain_seconds: int = 30
