"""Builds the Ray Serve application from its arguments."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field
from ray import serve
from ray.serve.config import RequestRouterConfig

from tsrun.artifact import Artifact
from tsrun.devices import select_targets
from tsrun.errors import RequestError
from tsrun.replicas.gateway import Gateway
from tsrun.replicas.replica import Replica
from tsrun.server.settings import Settings

ROUTERS = {
    "prefix": "tsrun.replicas.router.PrefixRouter",
    "round_robin": "ray.serve.experimental.round_robin_router.RoundRobinRouter",
}
DEFAULTS = Settings()


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    artifact: Path
    min_replicas: int = Field(1, ge=0)
    max_replicas: int | None = Field(None, ge=1)
    target_requests: float = Field(8, gt=0)
    idle_seconds: float = Field(300, ge=0)
    routing: Literal["prefix", "round_robin"] = "prefix"
    device: str | None = None
    threads: int = Field(1, ge=1)
    gpus: float | None = Field(None, ge=0)
    max_memory: ByteSize | None = None
    model_name: str | None = None
    max_queue: int = Field(DEFAULTS.max_queue, ge=1)
    max_body: ByteSize = ByteSize(DEFAULTS.max_body)


def app(given: Arguments) -> Any:
    path, key = str(given.artifact.absolute()), os.environ.get("TSRUN_API_KEY")
    if key == "":
        raise RequestError("the API key is empty. Give one, or unset TSRUN_API_KEY.")
    with Artifact(path) as artifact:
        target = select_targets(artifact, given.device)[0]
        batch, ranks = artifact.plan(target)["max_sequences"], artifact.manifest.get("ranks", 1)
    gpus = ranks * (target["backend"] in ("cuda", "hip")) if given.gpus is None else given.gpus
    most = given.max_replicas or max(1, given.min_replicas)
    replicas = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": ranks * given.threads, "num_gpus": float(gpus)},
        max_ongoing_requests=batch,
        max_queued_requests=given.max_queue,
        request_router_config=RequestRouterConfig(request_router_class=ROUTERS[given.routing]),
        # A replica starts in seconds, so load is followed more closely than Ray's defaults would.
        autoscaling_config={
            "min_replicas": given.min_replicas,
            "max_replicas": most,
            "target_ongoing_requests": given.target_requests,
            "metrics_interval_s": 1,
            "look_back_period_s": 4,
            "upscale_delay_s": 1,
            "downscale_delay_s": given.idle_seconds,
        },
        health_check_period_s=2,
        graceful_shutdown_timeout_s=DEFAULTS.drain_seconds,
    )
    gateway = serve.deployment(
        Gateway,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * (most * batch + given.max_queue),  # so that it sees an overflow, and refuses it
        graceful_shutdown_timeout_s=DEFAULTS.drain_seconds,
    )
    settings = Settings(api_key=key, model_name=given.model_name, max_body=given.max_body)
    loading = {"device": given.device, "threads": given.threads, "max_memory": given.max_memory}
    return gateway.bind(replicas.bind(path, loading, settings), settings)
