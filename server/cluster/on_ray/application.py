"""Ray Serve applications: replicas alone for `precast serve`, and with a front end for `serve deploy`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from precast.runtime.errors import SettingsError
from precast.runtime.host.resources import usable_cores
from precast.runtime.settings import EngineSettings
from precast.server.cluster.on_ray.front import FrontEnd
from precast.server.cluster.on_ray.replica import Replica
from precast.server.cluster.on_ray.router import Router
from precast.server.cluster.spec import ReplicaSpec, threads_each
from precast.server.http.access import read_origins
from precast.server.http.queue import GRACE_PERIOD, MAX_QUEUE
from precast.server.startup import read_template

Count = Annotated[int, msgspec.Meta(ge=1)]

_SPARE_CALLS = 64
"""Beyond a full queue, for reports and for the routes that generate nothing."""
_HEALTH_CHECK_SECONDS = 2
_ENGINE_ARGUMENTS = [field.name for field in fields(EngineSettings) if field.name != "device"]


class Arguments(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The flags of `precast serve` that have a meaning here, beside the engine's."""

    model: str
    replicas: Count = 1
    alias: str | None = None
    chat_template: str | None = None
    trust_special_tokens: bool = False
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] | None = None
    max_queue: Count = MAX_QUEUE
    grace_period: Annotated[float, msgspec.Meta(ge=0)] = GRACE_PERIOD


def from_arguments(given: dict[str, Any]) -> serve.Application:
    own = dict(given)
    engines = {name: own.pop(name) for name in _ENGINE_ARGUMENTS if name in own}
    try:
        # Not strict, because `serve run` gives every value as text.
        arguments = msgspec.convert(own, Arguments, strict=False)
        settings = msgspec.convert(engines, EngineSettings, strict=False, dec_hook=lambda _, path: Path(path))
    except msgspec.ValidationError as error:
        known = ", ".join([*Arguments.__struct_fields__, *_ENGINE_ARGUMENTS])
        raise SettingsError(f"The application's args are not valid: {error}. It takes {known}.") from None
    cores = node_cores() if ray.is_initialized() else [usable_cores()]
    settings = replace(settings, threads=settings.threads or threads_each(cores, arguments.replicas))
    spec = ReplicaSpec.of(Path(arguments.model), settings, arguments.alias)
    front = serve.deployment(
        serve.ingress()(FrontEnd),
        name="FrontEnd",
        ray_actor_options={"num_cpus": 0},
        # More than the queue holds, so that it is the server's 429 that refuses, and no request waits in the proxy.
        max_ongoing_requests=2 * arguments.max_queue + _SPARE_CALLS,
        graceful_shutdown_timeout_s=arguments.grace_period,
        logging_config={"enable_access_log": False},
    )
    return front.bind(
        spec,
        replicas(spec, arguments.replicas, arguments.max_queue, arguments.grace_period),
        read_template(Path(arguments.chat_template)) if arguments.chat_template else None,
        arguments.trust_special_tokens,
        arguments.max_queue,
        read_origins(arguments.allow_origin),
        None if arguments.allow_host is None else tuple(name.lower() for name in arguments.allow_host),
    )


def replicas(spec: ReplicaSpec, count: int, max_queue: int, grace_period: float) -> serve.Application:
    deployment = serve.deployment(
        Replica,
        name="Replica",
        num_replicas=count,
        ray_actor_options={"num_cpus": spec.settings.threads, "num_gpus": int(spec.needs_gpu)},
        # The engine's scheduler does the queueing. Ray's default of 5 would cap its batch.
        max_ongoing_requests=max_queue + _SPARE_CALLS,
        request_router_config=RequestRouterConfig(request_router_class=Router),
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=grace_period,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(spec)


def node_cores() -> list[int]:
    return [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
