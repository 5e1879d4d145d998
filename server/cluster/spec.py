"""What all replicas and front ends of one application agree on, and each replica's part of a machine."""

import hashlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import MANIFEST
from precast.runtime.cache.sizing import fit
from precast.runtime.errors import BundleError
from precast.runtime.settings import EngineSettings

AMPLE_MEMORY = 2**50


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec:
    path: Path
    fingerprint: str
    settings: EngineSettings
    """With `threads` and `max_context` filled in."""
    weight_bytes: int
    needs_gpu: bool
    alias: str | None = None
    loopback_only: bool = False

    @classmethod
    def of(
        cls, path: Path, settings: EngineSettings, alias: str | None, memory: int = AMPLE_MEMORY, share: float = 1
    ) -> Self:
        """Specify replicas that each get `share` of a machine with `memory` free bytes."""
        # Not resolved: a link may lead to another place on each node.
        contents, draft = Contents(path.absolute()), settings.draft and settings.draft.absolute()
        manifests = [contents.manifest, *([Contents(draft).manifest] if draft else [])]
        weight_bytes = sum(manifest.resident_bytes for manifest in manifests)
        needs_gpu = contents.manifest.target.device == "cuda"
        # An answer may run to the end of the context, so replicas that each chose their own could not resume it.
        if not contents.manifest.main.cache_groups:
            context = settings.max_context or contents.manifest.main.limits.context
        else:
            room = AMPLE_MEMORY if needs_gpu else memory_share(memory, weight_bytes, share)
            context = fit(manifests, settings, room).context
        prompt_cache = settings.prompt_cache and settings.prompt_cache.expanduser().absolute()
        return cls(
            path=contents.path,
            fingerprint=_fingerprint(contents),
            settings=replace(settings, max_context=context, draft=draft, prompt_cache=prompt_cache),
            weight_bytes=weight_bytes,
            needs_gpu=needs_gpu,
            alias=alias,
        )

    def open(self) -> Contents:
        """Return this node's copy of the bundle, or raise `BundleError`."""
        remedy = "Every node needs the same bundle at the same path: copy it there, or share a volume."
        for path in (self.path, self.settings.draft):
            if path and not os.path.lexists(path):
                raise BundleError(f"The node {socket.gethostname()} has no bundle at {path}. {remedy}")
        contents = Contents(self.path)
        if (found := _fingerprint(contents)) != self.fingerprint:
            raise BundleError(
                f"The node {socket.gethostname()} has another bundle at {self.path} than the one being served "
                f"({found:.12}, not {self.fingerprint:.12}). {remedy}"
            )
        return contents


def memory_share(memory: int, weight_bytes: int, share: float) -> int:
    """Return a replica's bytes. The weights are mapped once for a whole machine, so only the rest is divided."""
    return min(memory, weight_bytes + int((memory - weight_bytes) * share))


def threads_each(cores: Sequence[int], replicas: int) -> int:
    """Return the most threads with which the replicas fit on nodes of so many cores, and one if they never do."""
    fitting = (n for n in range(max(cores, default=1), 0, -1) if sum(each // n for each in cores) >= replicas)
    return next(fitting, 1)


def _fingerprint(contents: Contents) -> str:
    """Identify a bundle by its manifest, which holds the hash of every other file."""
    return hashlib.sha256(contents.files[MANIFEST]).hexdigest()
