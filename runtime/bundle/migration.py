"""Reading the manifests of earlier bundle formats as today's. The bundle itself is left as it is."""

from typing import Any

import msgspec

from precast.runtime.bundle.manifest import CacheGroup
from precast.runtime.bundle.storage import Reader

_POOLING_FILE = "encoder.json"
_COMPONENT_FIELDS = ("vocab_size", "hidden_size", "limits", "cache_groups", "chosen_experts")


def migrate(document: dict[str, Any], read: Reader) -> dict[str, Any]:
    """Return a manifest's JSON in the current format. A damaged one may raise any of msgspec's errors."""
    return _from_format_1(document, read) if document["format_version"] == 1 else document


def _from_format_1(document: dict[str, Any], read: Reader) -> dict[str, Any]:
    """Format 1 describes its one network at the top level, and an encoder's pooling in a file of its own."""
    component = {field: document[field] for field in _COMPONENT_FIELDS if field in document}
    groups = msgspec.convert(document.get("cache_groups"), list[CacheGroup])
    if not groups:
        pooling = msgspec.json.decode(read(_POOLING_FILE) or b"", type=dict[str, Any])
        functions = {"encode": ["input_ids"]}
        return document | {"components": {"text_encoder": pooling | component | {"functions": functions}}}
    step = ["token_ids", "positions", "query_starts", "kv_lengths", "output_rows"]
    for index, group in enumerate(groups):
        indices = ("state_in", "state_out") if group.kind == "recurrent" else ("slots", "page_table")
        step += [f"{name}{index}" for name in ("pool", *indices)]
    return document | {"components": {"decoder": component | {"functions": {"step": step, "head": ["inputs"]}}}}
