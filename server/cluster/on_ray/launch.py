"""For `precast serve --replicas`: starts or joins a cluster, deploys the replicas, and takes it all down again."""

import asyncio
import logging
import re
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from precast.runtime.errors import PrecastError, SettingsError
from precast.runtime.host.resources import available_memory, usable_cores
from precast.runtime.settings import EngineSettings
from precast.server.cluster.client import ClusterClient
from precast.server.cluster.on_ray import application, front
from precast.server.cluster.on_ray.confinement import leave_out_dashboard
from precast.server.cluster.spec import ReplicaSpec, threads_each
from precast.server.served import ServedModel

_OBJECT_STORE_BYTES = 100_000_000
"""Only long prompts pass through it. Ray would take 30% of the machine's memory."""
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_CONNECT_SECONDS = 10
_FAILED_STATES = ("DEPLOY_FAILED", "UNHEALTHY")


@dataclass(frozen=True, kw_only=True)
class Launch:
    path: Path
    settings: EngineSettings
    replicas: int
    address: str | None
    port: int
    alias: str | None
    template: str | None
    trust_special_tokens: bool
    max_queue: int
    grace_period: float

    @contextmanager
    def running(self, say: Callable[[str], None]) -> Iterator[tuple[ClusterClient, ServedModel]]:
        with ExitStack() as stack:
            spec = self._start_cluster(stack, say) if self.address is None else self._join_cluster(stack, say)
            # Ray has put in a handler of its own, which exits at once. This one unwinds, as Ctrl-C does.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            engine, model = front.connect(spec, self._deploy(spec, stack), self.template, self.trust_special_tokens)
            if asyncio.run(engine.poll()):
                say("\n".join(engine.reports[0].description))
            yield engine, model

    def _start_cluster(self, stack: ExitStack, say: Callable[[str], None]) -> ReplicaSpec:
        threads, memory = self.settings.threads or threads_each([usable_cores()], self.replicas), available_memory()
        spec = ReplicaSpec.of(self.path, replace(self.settings, threads=threads), self.alias, memory, 1 / self.replicas)
        # Not under TMPDIR, which may be too long a path for the sockets that Ray keeps there.
        folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(ray.shutdown)
        leave_out_dashboard()
        ray.init(
            address="local",
            num_cpus=threads * self.replicas,
            # Named, or Ray may ask a cloud's metadata address about them.
            resources={"TPU": 0},
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _memory=memory,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            _system_config={"enable_metrics_collection": False},
            **_QUIET,
        )
        if spec.needs_gpu and (found := int(ray.cluster_resources().get("GPU", 0))) < self.replicas:
            raise SettingsError(f"--replicas is {self.replicas} and each needs a GPU, but this machine has {found}.")
        say(f"Cluster  {self._count} on this machine, with Ray's logs in {folder}/session_latest/logs")
        return replace(spec, loopback_only=True)

    def _join_cluster(self, stack: ExitStack, say: Callable[[str], None]) -> ReplicaSpec:
        try:
            if self.address != "auto":
                # Ray would go on trying for many minutes.
                host, _, port = str(self.address).rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            stack.callback(ray.shutdown)
            ray.init(address=self.address, **_QUIET)
        except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
            raise PrecastError(
                f"Cannot join a Ray cluster at {self.address}: {str(error).rstrip('.')}. Give --ray-address the head "
                "node's HOST:PORT, and run this on a node of that cluster."
            ) from None
        cores = application.node_cores()
        threads = self.settings.threads or threads_each(cores, self.replicas)
        say(f"Cluster  {self._count} on the {len(cores)}-node cluster at {self.address}")
        if (room := sum(each // threads for each in cores)) < self.replicas:
            say(f"Waiting for more nodes: those here have cores for {room} of the replicas, at {threads} each.")
        return ReplicaSpec.of(self.path, replace(self.settings, threads=threads), self.alias)

    def _deploy(self, spec: ReplicaSpec, stack: ExitStack) -> DeploymentHandle[Any]:
        logging.getLogger("ray.serve").disabled = True
        # By its address, so that a front end which is started again takes the place of one that was killed.
        name = f"precast-{socket.gethostname()}-{self.port}"
        fresh = not _serve_is_running()
        if fresh:
            serve.start(proxy_location="Disabled")
        if self.address is not None:
            stack.callback(_withdraw, name, fresh)
        target = serve.RunTarget(
            application.replicas(spec, self.replicas, self.max_queue, self.grace_period), name, route_prefix=None
        )
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        while (status := serve.status().applications[name]).status != "RUNNING":
            messages = "\n".join([status.message, *(each.message for each in status.deployments.values())])
            # Ray would start a replica that cannot run several times more, and then only for want of any other.
            if ours := re.findall(r"^precast\.runtime\.errors\.\w+: (.+)", messages, re.MULTILINE):
                raise PrecastError(f"A replica cannot start. {ours[-1]}")
            if status.status in _FAILED_STATES:
                raise PrecastError(f"The replicas cannot start. Ray says: {messages.strip()}")
            time.sleep(0.2)
        return handle

    @property
    def _count(self) -> str:
        return f"{self.replicas} replica{'s' * (self.replicas > 1)}"


def _serve_is_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))


def _withdraw(name: str, started_serve: bool) -> None:
    """Leave a cluster as it was found, unless others have come to rely on the Serve that was started here."""
    serve.delete(name)
    if started_serve and not serve.status().applications:
        serve.shutdown()
