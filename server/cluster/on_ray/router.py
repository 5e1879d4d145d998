"""`Affinity` as Ray Serve's routing policy. It runs in the front end's process, on a thread of Ray's."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from precast.server.cluster.affinity import Affinity
from precast.server.cluster.messages import Attempt


class Router(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # Or Ray asks again at once, for as long as no replica will do.
        pending_request.routing_context.should_backoff = True
        attempt = pending_request.args[0]
        caches = self._caches(attempt)
        ranked = self._affinity.rank(attempt, caches)
        if ranked:
            # Before Ray confirms it, or all the requests of a burst would find the same replica idle.
            self._affinity.record(attempt, ranked[0], caches)
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        return [[by_name[name]] for name in ranked if name in by_name]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        attempt = pending_request.args[0]
        self._affinity.record(attempt, replica_id.unique_id, self._caches(attempt))

    def _caches(self, attempt: Attempt) -> dict[str, int]:
        """Return the cache size of each replica with the attempt's bundle. During an update, others run beside them."""
        return {
            replica_id.unique_id: replica.replica_metadata["cache_tokens"]
            for replica_id, replica in self.curr_replicas.items()
            if replica.replica_metadata.get("fingerprint") == attempt.fingerprint
        }
