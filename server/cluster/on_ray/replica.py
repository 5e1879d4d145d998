"""The Ray Serve deployment that holds one engine."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.embedder import Embedder
from precast.runtime.engine.engine import Engine
from precast.runtime.errors import GenerationError
from precast.runtime.host.tvm_runtime import import_lean_runtime
from precast.server.cluster.messages import Attempt, Message, Report
from precast.server.cluster.on_ray.confinement import keep_replica_on_loopback
from precast.server.cluster.plan import Plan, memory_share
from precast.server.cluster.station import Station
from precast.server.protocols.embeddings import EncoderBackend
from precast.server.startup import prepare


class Replica:
    def __init__(self, plan: Plan) -> None:
        if plan.loopback_only:
            keep_replica_on_loopback()
        import_lean_runtime()
        bundle = Bundle.of(plan.open())
        # Asked of Ray, since a Serve config may give the deployment other resources than the plan did.
        context = ray.get_runtime_context()
        cores = context.get_assigned_resources().get("CPU", 1)
        node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        memory = memory_share(int(node["memory"]), plan.weight_bytes, cores / node.get("CPU", 1))
        settings = replace(plan.settings, threads=max(1, int(cores)))
        self._backend: Engine | EncoderBackend = (
            EncoderBackend(Embedder(bundle, settings), plan.alias)
            if bundle.encoder
            else Engine(bundle, settings, None if plan.needs_gpu else memory)
        )
        prepare(self._backend)
        self._plan = plan
        self._page_tokens = max((group.page_tokens for group in bundle.manifest.cache_groups), default=0)
        self._station = Station(self._backend, plan.fingerprint)

    async def run(self, attempt: Attempt) -> AsyncGenerator[Message, None]:
        async with aclosing(self._station.run(attempt)) as messages:
            async for message in messages:
                yield message

    async def report(self) -> Report:
        return Report(
            replica=serve.get_replica_context().replica_id.unique_id,
            node=ray.util.get_node_ip_address(),
            process=os.getpid(),
            fingerprint=self._plan.fingerprint,
            stats=self._backend.stats(),
            description=self._backend.describe(),
        )

    async def check_health(self) -> None:
        if not self._backend.healthy:
            raise GenerationError("The engine has stopped.")

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"fingerprint": self._plan.fingerprint, "cache_tokens": self._backend.stats().pages * self._page_tokens}
