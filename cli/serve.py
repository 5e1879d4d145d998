"""precast serve"""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from precast.cli.engine_options import engine_options
from precast.cli.options import model_options, resolve_model, trust_option
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.engine.components import LoadedModel
from precast.runtime.errors import PrecastError, SettingsError
from precast.runtime.settings import EngineSettings
from precast.server.app import create_app
from precast.server.http.access import KEY_VARIABLE, Access, is_loopback, read_key, read_origins
from precast.server.http.listener import listen, serve, url_of
from precast.server.http.queue import GRACE_PERIOD, MAX_QUEUE, RequestQueue
from precast.server.local import LocalClient
from precast.server.registry import Registry
from precast.server.served import EngineClient, ServedModel
from precast.server.startup import prepare_process, read_template

_EXIT_SECONDS = 4
"""From the end of the grace period. With the default one, that is within the 30 seconds that Kubernetes allows."""
_RAY_EXIT_SECONDS = 60

_say = functools.partial(click.echo, err=True)


def _checked_by(read: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return read(value)
        except PrecastError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _read_address(address: str | None) -> str | None:
    if address and address.startswith("ray://"):
        raise SettingsError("Ray Client, at ray://, cannot stream. Give the head node's HOST:PORT, usually port 6379.")
    if address not in (None, "auto") and not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
        raise SettingsError(f"{address!r} is neither the head node's HOST:PORT nor auto.")
    return address


@click.command("serve")
@model_options
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 picks a free port.")
@click.option("--alias", metavar="NAME", help="The model's name in the API.  [default: the bundle's]")
@click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_checked_by(lambda path: path and read_template(path)),
    help="A Jinja template to use in place of the model's.",
)
@trust_option
@click.option(
    "--api-key", metavar="KEY", callback=_checked_by(read_key), help=f"Require this key.  [default: ${KEY_VARIABLE}]"
)
@click.option(
    "--allow-origin",
    metavar="ORIGIN",
    multiple=True,
    callback=_checked_by(read_origins),
    help="Let web pages from this origin call the server, or from any with *. Repeatable.",
)
@click.option(
    "--allow-host",
    metavar="NAME",
    multiple=True,
    help="Answer to this host name too, as behind a proxy on loopback. Repeatable.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=MAX_QUEUE,
    show_default=True,
    help="Most answers running or waiting. Further requests get a 429.",
)
@click.option(
    "--grace-period",
    type=click.FloatRange(0),
    default=GRACE_PERIOD,
    show_default=True,
    metavar="SECONDS",
    help="How long requests may take to finish after SIGTERM.",
)
@click.option("--replicas", type=click.IntRange(1), metavar="N", help="Run N engines on Ray Serve, behind one address.")
@click.option(
    "--ray-address",
    metavar="HOST:PORT",
    callback=_checked_by(_read_address),
    help="Put the replicas on this Ray cluster.  [default: start one on this machine]",
)
@engine_options
def command(
    settings: EngineSettings,
    host: str,
    port: int,
    alias: str | None,
    chat_template: str | None,
    trust_special_tokens: bool,
    api_key: str | None,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    max_queue: int,
    grace_period: float,
    replicas: int | None,
    ray_address: str | None,
    **source: Any,
) -> None:
    """Serve MODEL over OpenAI's and Anthropic's HTTP APIs, with a chat page, or an encoder at /v1/embeddings."""
    if replicas:
        _require_ray(settings, local=ray_address is None)
    elif ray_address:
        raise click.UsageError("--ray-address has no use without --replicas.")
    with listen(host, port) as listener:
        loopback = is_loopback(listener.getsockname()[0])
        hosts = tuple(name.lower() for name in (host, *allow_host))
        access = Access(api_key=api_key, origins=allow_origin, hosts=hosts if loopback else None)
        path = resolve_model(**source)
        if chat_template and not (manifest := Contents(path).manifest).components.decoder:
            raise click.UsageError(f"--chat-template has no use for {manifest.name}, which is an encoder.")
        running: contextlib.AbstractContextManager[tuple[EngineClient, ServedModel]]
        if replicas:
            from precast.server.cluster.on_ray.launch import Launch

            running = Launch(
                path=path,
                settings=settings,
                replicas=replicas,
                address=ray_address,
                port=listener.getsockname()[1],
                alias=alias,
                template=chat_template,
                trust_special_tokens=trust_special_tokens,
                max_queue=max_queue,
                grace_period=grace_period,
            ).running(_say)
        else:
            running = _in_this_process(Bundle.open(path), settings, alias, chat_template, trust_special_tokens)
        with running as (engine, model):
            if model.prompter and model.generates:
                _say(f"Dialect  {model.prompter.dialect.describe()}")
            queue = RequestQueue(max_queue)
            app = create_app(Registry.of(engine, model), queue, access)
            prepare_process()
            if not loopback and api_key is None:
                _say(f"Warning: anyone who can reach this address can use it. Set --api-key or {KEY_VARIABLE}.")
            logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
            logging.getLogger("precast").setLevel(logging.INFO)
            announcement = f"Listening on {url_of(listener)}"
            serve(
                app,
                listener,
                queue,
                grace_period,
                _RAY_EXIT_SECONDS if replicas else _EXIT_SECONDS,
                lambda: _say(announcement),
            )


@contextlib.contextmanager
def _in_this_process(
    bundle: Bundle, settings: EngineSettings, alias: str | None, template: str | None, trust_special_tokens: bool
) -> Iterator[tuple[EngineClient, ServedModel]]:
    loaded = LoadedModel(bundle, settings)
    with contextlib.closing(LocalClient(loaded)) as engine:
        _say("\n".join(loaded.describe()))
        template = template or bundle.chat_template
        yield (
            engine,
            ServedModel.of(bundle.manifest, loaded.tokenizer, loaded.context, alias, template, trust_special_tokens),
        )


def _require_ray(settings: EngineSettings, local: bool) -> None:
    if settings.device is not None:
        raise click.UsageError("--device has no use with --replicas: Ray gives each replica a GPU.")
    # Ray without its extra for Serve has neither of the others.
    if not all(map(find_spec, ("ray", "fastapi", "grpc"))):
        raise PrecastError(
            '--replicas needs Ray Serve. Install the extra: pip install ".[ray]" in precast\'s repository.'
        )
    if local:
        from precast.server.cluster.on_ray.confinement import confine_environment

        confine_environment()
