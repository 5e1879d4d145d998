"""Ollama's routes about models: GET /api/tags, /api/ps and /api/version, and POST /api/show and /api/pull.

None of them loads a model.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec import Struct

from precast.runtime.bundle.manifest import SAMPLING_DEFAULTS
from precast.runtime.request import Sampling
from precast.server.protocols.fields import Document, skim
from precast.server.protocols.replies import Head
from precast.server.registry import DEFAULT_TAG, Registry
from precast.server.served import Ability, Card

VERSION = "0.32.15"
"""The release of Ollama whose API this is. Clients compare it with the first that had a feature."""

_CAPABILITIES: dict[Ability, str] = {
    "completion": "completion",
    "tools": "tools",
    "reasoning": "thinking",
    "vision": "vision",
    "embedding": "embedding",
}
_FOREVER = 2**63 / 1e9
"""Go's longest duration, in seconds, which is how Ollama reports a model that never expires."""
_STARTED = time.time()
"""A bundle records no date."""


class _Named(Struct):
    model: str | None = None
    name: str | None = None
    """What older clients send."""


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def tags(registry: Registry) -> Document:
    def listed(name: str, card: Card) -> Document:
        return _listed(name, card) | {"modified_at": timestamp(_STARTED), "capabilities": _can(card)}

    return {"models": [listed(choice.name, choice.entry.card) for choice in registry.choices]}


def running(registry: Registry) -> Document:
    models = [
        _listed(entry.card.name, entry.card)
        | {
            "expires_at": timestamp(time.time() + min(entry.expires_in, _FOREVER)),
            "size_vram": entry.card.details.size if entry.card.details.on_gpu else 0,
            "context_length": entry.card.context,
        }
        for entry in registry.entries
        if entry.running
    ]
    return {"models": models}


def read_show_head(data: bytes) -> Head:
    return _head(data, _show)


def read_pull_head(data: bytes) -> Head:
    """Programs pull their model before they use it. One that is served is there already, and no other is fetched."""
    return _head(data, lambda name, card: {"status": "success"})


def _head(data: bytes, answer: Callable[[str, Card], Document]) -> Head:
    named = skim(data, _Named)
    return Head(named.model or named.name, answer=answer)


def _show(name: str, card: Card) -> Document:
    details = card.details
    chosen = {each: getattr(card.sampling, each) for each in SAMPLING_DEFAULTS}
    parameters = {"num_ctx": card.context} | {
        "repeat_penalty" if each == "repetition_penalty" else each: value
        for each, value in chosen.items()
        if value != getattr(Sampling(), each)
    }
    return {
        "modelfile": "",
        "parameters": "\n".join(f"{each:<30} {value}" for each, value in parameters.items()),
        "template": details.chat_template or "",
        "details": _details(name, card),
        "model_info": {
            "general.architecture": details.family,
            "general.basename": name,
            "general.parameter_count": details.parameters,
            f"{details.family}.context_length": card.context,
            f"{details.family}.embedding_length": details.width,
        },
        "capabilities": _can(card),
        "modified_at": timestamp(_STARTED),
    }


def _listed(name: str, card: Card) -> Document:
    # Every name of Ollama's has a tag, and clients split it off.
    tagged = name if ":" in name else name + DEFAULT_TAG
    files = {"size": card.details.size, "digest": card.details.digest}
    return {"name": tagged, "model": tagged, **files, "details": _details(name, card)}


def _details(name: str, card: Card) -> Document:
    details, count = card.details, card.details.parameters
    return {
        "parent_model": "" if name == card.name else card.name,
        "format": "precast",
        "family": details.family,
        "families": [details.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": details.quantization,
        "context_length": card.context,
        "embedding_length": details.width,
    }


def _can(card: Card) -> list[str]:
    named = [_CAPABILITIES[ability] for ability in card.abilities if ability in _CAPABILITIES]
    return named + ["insert"] * card.details.infills
