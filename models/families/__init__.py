"""The supported architectures.

Each module here lists its own: in `FAMILIES` by a config's `model_type`, and in `GGUF_FORMS` by `general.architecture`.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from precast.models.config import ConfigError, ConfigFields
from precast.models.gguf import GGUFForm
from precast.models.layers.decoder import Decoder

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FAMILIES = {name: family for module in _MODULES for name, family in module.FAMILIES.items()}
GGUF_FORMS: dict[str, type[GGUFForm]] = {
    name: form for module in _MODULES for name, form in getattr(module, "GGUF_FORMS", {}).items()
}


def define(config: Mapping[str, Any]) -> Decoder:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ConfigError(
            f"The architecture {family!r} (model_type in config.json) is not supported. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}. For a text encoder, give its ONNX export."
        )
    model: Decoder = FAMILIES[family](ConfigFields(config)).decoder()
    return model
