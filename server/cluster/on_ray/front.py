"""The front end: the single server's application, with replicas behind it."""

import logging
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from precast.runtime.bundle.manifest import TOKENIZER
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.admission import Admission
from precast.server.app import create_app
from precast.server.cluster.backend import Decoders, Encoders
from precast.server.cluster.on_ray.link import RayLink
from precast.server.cluster.plan import Plan
from precast.server.http.access import Access, read_key
from precast.server.http.queue import Traffic
from precast.server.served import ServedModel
from precast.server.startup import prepare


def connect(plan: Plan, handle: DeploymentHandle[Any], template: str | None) -> tuple[Decoders | Encoders, ServedModel]:
    """The bundle is read for its tokenizer and template, and need not be one that runs on this machine."""
    contents, link, context = plan.open(), RayLink(handle), plan.settings.max_context
    assert context is not None
    manifest, tokenizer = contents.manifest, Tokenizer(contents.text(TOKENIZER))
    model = ServedModel.of(manifest, tokenizer, context, plan.alias, template or contents.chat_template())
    if contents.encoder():
        return Encoders(link, plan.fingerprint, model), model
    return Decoders(link, plan.fingerprint, Admission.of(manifest, tokenizer, context)), model


class FrontEnd:
    """The deployment that Ray's HTTP proxy calls. `precast serve` does without both, and listens itself."""

    def __init__(
        self,
        plan: Plan,
        handle: DeploymentHandle[Any],
        template: str | None,
        max_queue: int,
        origins: tuple[str, ...],
        hosts: tuple[str, ...] | None,
    ) -> None:
        backend, model = connect(plan, handle, template)
        # Read here, so that the key is in no argument that Ray stores or shows.
        access = Access(api_key=read_key(None), origins=origins, hosts=hosts)
        self._app = create_app(backend, model, Traffic(max_queue), access)
        prepare(backend)
        logging.getLogger("precast").setLevel(logging.INFO)
        logging.getLogger("precast").addHandler(logging.StreamHandler())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _BelowPrefix(self._app)


class _BelowPrefix:
    """Hides the application's route prefix, as a reverse proxy would."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "path": scope["path"].removeprefix(scope.get("root_path", "")) or "/", "root_path": ""}
        await self._app(scope, receive, send)
