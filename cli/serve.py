"""precast serve"""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from precast.cli import cached_names
from precast.cli.engine_options import engine_flags
from precast.cli.main import printable
from precast.cli.options import compile_options, trust_option
from precast.cli.sampling_options import sampling_options
from precast.cli.serve_models import (
    Listed,
    chooses_a_device,
    entries_of,
    entry_of,
    from_argument,
    from_cache,
    from_file,
    rebuilt,
    resolve,
)
from precast.cli.variables import PortOption, VariableCommand, read_table, read_toml
from precast.runtime.device.gpu.presence import idle_gpu_hint
from precast.runtime.errors import PrecastError, SettingsError
from precast.runtime.host.resources import return_freed_memory
from precast.server.app import create_app
from precast.server.http.access import KEY_VARIABLE, Access, is_loopback, read_key, read_origins
from precast.server.http.listener import listen, serve, url_of
from precast.server.http.queue import GRACE_PERIOD, MAX_QUEUE, RequestQueue
from precast.server.loading import LocalLoader, Machine
from precast.server.registry import Registry
from precast.server.startup import prepare_process, read_duration, read_template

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


def _read_config(context: click.Context, option: click.Parameter, path: Path | None) -> tuple[Path, object] | None:
    """Make the file's own keys the flags' defaults, and return its tables of models."""
    if path is None:
        return None
    document = read_toml(path)
    tables = document.pop("models", {})
    options = [each for each in context.command.params if isinstance(each, click.Option) and each is not option]
    values = read_table(document, options, path.parent, str(path))
    context.default_map = {str(parameter.name): value for parameter, value in values.items()}
    return path, tables


@click.command("serve", cls=VariableCommand)
@click.argument("models", metavar="[[NAME=]MODEL]...", nargs=-1, shell_complete=cached_names.complete)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    callback=_read_config,
    help="A TOML file of flags, and of models with flags of their own.",
)
@compile_options
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option(
    "--port",
    cls=PortOption,
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
    help="0 picks a free port.",
)
@click.option("--alias", metavar="NAME", help="A lone model's name in the API.  [default: the bundle's]")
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
@click.option(
    "--keep-alive",
    default="never",
    show_default=True,
    metavar="DURATION",
    callback=_checked_by(read_duration),
    help="Unload a model that has been idle this long, such as 90s or 5m.",
)
@click.option(
    "--memory-gb",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="N",
    help="Most gigabytes for all loaded models and their caches.  [default: what is free at the start]",
)
@click.option(
    "--log-level",
    type=click.Choice(("debug", "info", "warning", "error"), case_sensitive=False),
    default="info",
    show_default=True,
    help="Above info, requests and loads are not logged.",
)
@click.option("--replicas", type=click.IntRange(1), metavar="N", help="Run N engines on Ray Serve, behind one address.")
@click.option(
    "--ray-address",
    metavar="HOST:PORT",
    callback=_checked_by(_read_address),
    help="Put the replicas on this Ray cluster.  [default: start one on this machine]",
)
@sampling_options
@engine_flags
def command(
    models: tuple[str, ...],
    config: tuple[Path, object] | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    max_queue: int,
    grace_period: float,
    memory_gb: float | None,
    log_level: str,
    replicas: int | None,
    ray_address: str | None,
    **flags: Any,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's HTTP APIs, with a chat page.

    A request's `model` chooses among several, which load at first use. With no MODEL, the cached ones are offered.
    Sampling flags are defaults, for requests that leave them out. Every flag has a variable, such as PRECAST_PORT.
    """
    # The named arguments are the server's. `flags` are those that each model can have for itself.
    listed = [from_argument(word) for word in models]
    listed += from_file(click.get_current_context(), *config, flags) if config else []
    listed = listed or from_cache()
    if len(listed) > 1 and flags["alias"]:
        raise click.UsageError("--alias names one model. Name each of several as NAME=MODEL.")
    if len(listed) > 1 and (flags["lora"] or flags["adapters"]):
        raise click.UsageError("--lora and --adapter belong to one model. Put them in its table of a --config file.")
    if flags["alias"] and "alias" in listed[0].own_flags:
        raise click.UsageError("--alias names a MODEL that has no name yet. Leave it out.")
    if memory_gb is not None and math.isnan(memory_gb):
        raise click.UsageError("--memory-gb must be a number.")
    if replicas:
        _require_ray(listed, flags, memory_gb, local=ray_address is None)
    elif ray_address:
        raise click.UsageError("--ray-address has no use without --replicas.")
    with listen(host, port) as listener, contextlib.ExitStack() as stack:
        loopback = is_loopback(listener.getsockname()[0])
        hosts = tuple(name.lower() for name in (host, *allow_host))
        access = Access(api_key=api_key, origins=allow_origin, hosts=hosts if loopback else None)
        machine = Machine(None if memory_gb is None else int(memory_gb * 1e9))
        if replicas:
            from precast.server.cluster.on_ray.launch import Launch

            spec = resolve(listed[0], flags, alone=True)
            launch = Launch(
                path=spec.path,
                settings=spec.settings,
                replicas=replicas,
                address=ray_address,
                port=listener.getsockname()[1],
                alias=spec.alias,
                template=spec.template,
                trust_special_tokens=spec.trust_special_tokens,
                max_queue=max_queue,
                grace_period=grace_period,
            )
            engine, model = stack.enter_context(launch.running(_say))
            registry = Registry.of(engine, spec.with_sampling(model))
            prepare_process()
        elif len(listed) == 1:
            registry = _load_alone(listed[0], flags, machine)
        else:
            registry = Registry(entries_of(listed, flags, machine))
            prepare_process()
        stack.callback(registry.close)
        return_freed_memory()
        _describe(registry)
        if not any(chooses_a_device(each, flags) for each in listed) and (hint := idle_gpu_hint()):
            _say(hint)
        queue = RequestQueue(max_queue)
        app = create_app(registry, queue, access)
        if not loopback and api_key is None:
            _say(f"Warning: anyone who can reach this address can use it. Set --api-key or {KEY_VARIABLE}.")
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
        logging.getLogger("precast").setLevel(log_level.upper())

        def start() -> None:
            registry.advance()
            _say(f"Listening on {url_of(listener)}")

        serve(app, listener, queue, grace_period, _RAY_EXIT_SECONDS if replicas else _EXIT_SECONDS, start)


def _load_alone(listed: Listed, flags: dict[str, Any], machine: Machine) -> Registry:
    loader = LocalLoader(rebuilt(resolve(listed, flags, alone=True)), machine)
    prepare_process()
    running = loader.load()
    loader.warm_up()
    _say("\n".join(loader.description))
    entry = entry_of(listed, flags, card=running.model.card, loader=loader, running=running, loads=1)
    return Registry([entry], any_name=True)


def _describe(registry: Registry) -> None:
    for entry in registry.entries:
        card = entry.card
        if entry.error:
            _say(printable(f"Warning: {card.name} cannot be loaded. {entry.error}"))
        elif not entry.running:
            _say(printable(f"Model    {card.name}: {', '.join(card.abilities)}, context of {card.context:,} tokens"))
        elif entry.running.model.prompter and entry.running.model.generates:
            _say(f"Dialect  {entry.running.model.prompter.dialect.describe()}")


def _require_ray(listed: list[Listed], shared_flags: dict[str, Any], memory_gb: float | None, local: bool) -> None:
    if len(listed) > 1:
        names = ", ".join(each.own_flags.get("alias", each.source) for each in listed)
        raise click.UsageError(f"--replicas serves one model, and there are several: {names}. Give each a server.")
    flags = {**shared_flags, **listed[0].own_flags}
    if flags["keep_alive"] < math.inf or memory_gb:
        raise click.UsageError("--keep-alive and --memory-gb have no use with --replicas, which stay loaded.")
    if flags["device"] is not None:
        raise click.UsageError("--device has no use with --replicas: Ray gives each replica a GPU.")
    # Ray without its extra for Serve has neither of the others.
    if not all(map(find_spec, ("ray", "fastapi", "grpc"))):
        raise PrecastError(
            '--replicas needs Ray Serve. Install the extra: pip install ".[ray]" in precast\'s repository.'
        )
    if local:
        from precast.server.cluster.on_ray.confinement import confine_environment

        confine_environment()
