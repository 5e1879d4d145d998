"""The Ray Serve deployment that holds one engine."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.components import LoadedModel
from precast.runtime.errors import GenerationError
from precast.runtime.host.tvm_runtime import import_lean_runtime
from precast.server.cluster.messages import Attempt, Message, Report
from precast.server.cluster.on_ray.confinement import keep_replica_on_loopback
from precast.server.cluster.spec import ReplicaSpec, memory_share
from precast.server.cluster.worker import ReplicaWorker
from precast.server.local import LocalClient
from precast.server.startup import prepare_process


class Replica:
    def __init__(self, spec: ReplicaSpec) -> None:
        if spec.loopback_only:
            keep_replica_on_loopback()
        import_lean_runtime()
        bundle = Bundle.of(spec.open())
        # Asked of Ray, since a Serve config may give the deployment other resources than the spec did.
        context = ray.get_runtime_context()
        cores = context.get_assigned_resources().get("CPU", 1)
        node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        memory = memory_share(int(node["memory"]), spec.weight_bytes, cores / node.get("CPU", 1))
        settings = replace(spec.settings, threads=max(1, int(cores)))
        self._loaded = LoadedModel(bundle, settings, None if spec.needs_gpu else memory)
        self._engine = LocalClient(self._loaded)
        self._engine.warm_up()
        prepare_process()
        self._spec = spec
        self._page_tokens = max((group.page_tokens for group in bundle.manifest.main.cache_groups), default=0)
        self._worker = ReplicaWorker(self._engine, spec.fingerprint)

    def __del__(self) -> None:
        """Ray Serve calls this at a graceful stop, when the prompt cache saves its last pages."""
        if hasattr(self, "_engine"):
            self._engine.close()

    async def run(self, attempt: Attempt) -> AsyncGenerator[Message, None]:
        async with aclosing(self._worker.run(attempt)) as messages:
            async for message in messages:
                yield message

    async def report(self) -> Report:
        return Report(
            replica=serve.get_replica_context().replica_id.unique_id,
            node=ray.util.get_node_ip_address(),
            process=os.getpid(),
            fingerprint=self._spec.fingerprint,
            stats=self._engine.stats(),
            description=self._loaded.describe(),
        )

    async def check_health(self) -> None:
        if not self._engine.healthy or self._engine.stalled:
            raise GenerationError("The engine has stopped, or is stuck.")

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"fingerprint": self._spec.fingerprint, "cache_tokens": self._engine.stats().pages * self._page_tokens}
