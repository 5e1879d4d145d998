"""The front end: the single server's application, with replicas behind it."""

import logging
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from precast.runtime.bundle.manifest import TOKENIZER
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.admission import Admission
from precast.server.app import create_app
from precast.server.cluster.client import ClusterClient
from precast.server.cluster.on_ray.transport import RayTransport
from precast.server.cluster.spec import ReplicaSpec
from precast.server.http.access import Access, read_key
from precast.server.http.queue import RequestQueue
from precast.server.registry import Registry
from precast.server.served import ServedModel
from precast.server.startup import prepare_process


def connect(
    spec: ReplicaSpec, handle: DeploymentHandle[Any], template: str | None, trust_special_tokens: bool
) -> tuple[ClusterClient, ServedModel]:
    """Return a `ClusterClient` and its model. The bundle is only read, and need not run on this machine."""
    contents, transport, context = spec.open(), RayTransport(handle), spec.settings.max_context
    assert context is not None
    manifest, tokenizer = contents.manifest, Tokenizer(contents.text(TOKENIZER))
    reading = template or contents.chat_template(), trust_special_tokens, spec.settings.max_image_tokens
    model = ServedModel.of(manifest, tokenizer, context, spec.alias, *reading)
    admission = Admission(manifest, tokenizer, context) if model.generates else None
    return ClusterClient(transport, spec.fingerprint, admission), model


class FrontEnd:
    """The deployment that Ray's HTTP proxy calls. `precast serve` does without both, and listens itself."""

    def __init__(
        self,
        spec: ReplicaSpec,
        handle: DeploymentHandle[Any],
        template: str | None,
        trust_special_tokens: bool,
        max_queue: int,
        origins: tuple[str, ...],
        hosts: tuple[str, ...] | None,
    ) -> None:
        engine, model = connect(spec, handle, template, trust_special_tokens)
        # Read here, so that the key is in no argument that Ray stores or shows.
        access = Access(api_key=read_key(None), origins=origins, hosts=hosts)
        self._app = create_app(Registry.of(engine, model), RequestQueue(max_queue), access)
        prepare_process()
        logging.getLogger("precast").setLevel(logging.INFO)
        logging.getLogger("precast").addHandler(logging.StreamHandler())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def below_prefix(scope: Scope, receive: Receive, send: Send) -> None:
            """Hide the application's route prefix, as a reverse proxy would."""
            if scope["type"] == "http":
                path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
                scope = {**scope, "path": path, "root_path": ""}
            await self._app(scope, receive, send)

        return below_prefix
