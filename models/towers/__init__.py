"""The vision towers, by the `model_type` in a config's field `IMAGES`. A config without that field reads only text."""

from collections.abc import Callable, Mapping
from typing import Any

from precast.models.config import IMAGES, ConfigError, ConfigFields
from precast.models.layers.basic import DecoderConfig
from precast.models.layers.decoder import Decoder
from precast.models.towers import gemma4, qwen, siglip
from precast.models.towers.tower import Tower

TOWERS: dict[str, Callable[[ConfigFields, DecoderConfig], Tower]] = {**siglip.TOWERS, **qwen.TOWERS, **gemma4.TOWERS}


def define_tower(config: Mapping[str, Any], decoder: Decoder) -> Tower | None:
    fields = ConfigFields(config)
    if IMAGES not in fields:
        return None
    tower = TOWERS[fields.section(IMAGES).choice("model_type", TOWERS)](fields, decoder.config)
    if len(tower.outputs) > decoder.config.layers + 1:
        raise ConfigError(f"The vision tower has {len(tower.outputs)} outputs, and the model too few layers for them.")
    return tower
