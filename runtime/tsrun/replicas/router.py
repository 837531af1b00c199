"""Gives Ray Serve the order in which to offer a request to the replicas."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tsrun.replicas.affinity import Affinity


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """A request's first argument is its `prefixes`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity()
        self._assigned: dict[str, ReplicaID] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        request, loads = pending_request.metadata.internal_request_id, Counter(list(self._assigned.values()))
        ranked = self._affinity.rank(pending_request.args[0], {name: loads[name] for name in replicas})
        if request not in self._assigned:  # it counts at once, or a whole burst would see the same loads
            self._assigned[request] = ranked[0]
            pending_request.future.add_done_callback(lambda f: f.cancelled() and self._assigned.pop(request, None))
        pending_request.routing_context.should_backoff = True
        return [[replicas[name]] for name in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        if (request := pending_request.metadata.internal_request_id) in self._assigned:
            self._assigned[request] = replica_id
        self._affinity.remember(pending_request.args[0], replica_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._assigned.pop(internal_request_id, None)
