"""The child process of `runtime/bundle/on_demand.py`: finds or compiles a source's bundle in the user's cache.

Its argument is a JSON object of `answer`'s arguments. On stdout it answers with the bundle's path, or a refusal.
"""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import precast.compiler
from precast.compiler.cache import Recipe, cached_bundle
from precast.compiler.checkpoints import is_hub_id, open_checkpoint
from precast.compiler.checkpoints.snapshots import save_branch, set_downloaded_commit
from precast.compiler.options import GPU_TARGETS, require_cache_type, require_split
from precast.compiler.progress import Progress
from precast.runtime.bundle import storage
from precast.runtime.bundle.files import Contents
from precast.runtime.errors import PrecastError

_AROUND_THE_WEIGHTS = ("adapters", "target", "gpu_layers", "cpu_experts")
"""The weights are an entry of their own, which each choice of these is built around."""


def answer(
    source: str, progress: bool, refresh: bool = False, decoder_only: Sequence[str] = (), **options: Any
) -> Path:
    """`options` are those of `compile`. An encoder passes over the ones named in `decoder_only`."""
    if any(_is_given(options.get(name)) for name in decoder_only):
        from precast.compiler.sources import is_encoder

        if is_encoder(open_checkpoint(source, options.get("revision"), Progress(progress))):
            options = {name: value for name, value in options.items() if name not in decoder_only}
    return (_pull if refresh else bundle_for)(source, progress, **options)


def _pull(source: str, progress: bool, **options: Any) -> Path:
    """The branch moves in the hub's cache only once the new bundle is there. Until then, the old one is not stale."""
    from precast.compiler.checkpoints.hub import latest_commit
    from precast.compiler.checkpoints.lora import Adapter

    name, revision = source.partition(":")[0], options.get("revision")
    commit = latest_commit(name, revision) if is_hub_id(source) else None
    pinned = None if commit == revision else commit
    with ExitStack() as unless_built:
        for adapter in filter(is_hub_id, (options.get("lora") or "", *(options.get("adapters") or {}).values())):
            unless_built.callback(save_branch(adapter, None))
            Adapter(adapter, Progress(progress))
        bundle = bundle_for(source, progress, commit=pinned, **options)
        unless_built.pop_all()
    if pinned:
        set_downloaded_commit(name, revision, pinned)
    return bundle


def _is_given(value: object) -> bool:
    return bool(value) or type(value) is int


def bundle_for(source: str, progress: bool, **options: Any) -> Path:
    given = {name: options.pop(name, None) for name in _AROUND_THE_WEIGHTS}
    around = {name: value for name, value in given.items() if _is_given(value)}
    if storage.is_bundle(source):
        around |= {name: options[name] for name in ("text_only", "mmproj") if options.get(name)}
    elif around not in ({}, {"target": "native"}):
        _check_before_compiling(source, around, progress, options)
        source = os.fspath(bundle_for(source, progress, **options))
    if storage.is_bundle(source):
        # The copy stays on this machine, so one CPU variant is enough.
        target = Contents(source).manifest.target
        options = {"target": "native" if target.device == "cpu" else target.name} | around
    commit = options.pop("commit", None)
    pinned = options | ({"revision": commit} if commit else {})
    return cached_bundle(
        source,
        lambda output: precast.compiler.compile(source, output, progress=progress, **pinned),
        progress=Progress(progress),
        commit=commit,
        **options,
    )


def _check_before_compiling(source: str, around: dict[str, Any], progress: bool, options: dict[str, Any]) -> None:
    """Refuse a mistyped adapter, or a target that cannot be built, before the model is downloaded."""
    if around.keys() & {"gpu_layers", "cpu_experts"}:
        require_split(around.get("target", "native"), around.get("gpu_layers"))
    require_cache_type(options.get("kv_dtype"), around.get("target", "native").startswith(GPU_TARGETS))
    if not Recipe(source, **options).find():
        from precast.compiler.build import require_tools
        from precast.compiler.checkpoints.lora import open_adapters

        open_adapters(around.get("adapters", {}), Progress(progress))
        require_tools(around.get("target", "native"))


def _interrupt(*_: object) -> None:
    """Unwind, so that a download and the compile's own processes clean up. Ctrl-C brings both signals."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    sys.exit("")


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with os.fdopen(os.dup(1), "w") as reply:
        # Whatever a library prints must not be taken for the answer.
        os.dup2(2, 1)
        try:
            json.dump({"bundle": os.fspath(answer(**json.loads(sys.argv[1])))}, reply)
        except (PrecastError, OSError) as error:
            json.dump({"refusal": str(error)}, reply)


if __name__ == "__main__":
    main()
