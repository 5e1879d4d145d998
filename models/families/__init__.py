"""The supported architectures, by the `model_type` of their config."""

from collections.abc import Mapping
from typing import Any

from precast.models.config import ConfigError, Fields
from precast.models.families.deepseek import DeepseekV3
from precast.models.families.gemma3 import Gemma3, Gemma3BesideVision
from precast.models.families.ling import Ling3
from precast.models.families.llama import Llama
from precast.models.families.mistral import Mistral, Mixtral
from precast.models.families.phi3 import Phi3
from precast.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from precast.models.families.qwen3_5 import Qwen35, Qwen35Moe
from precast.models.layers import Decoder

FAMILIES: dict[str, type[Llama]] = {
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3BesideVision,
    "phi3": Phi3,
    "deepseek_v3": DeepseekV3,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "bailing_hybrid": Ling3,
}


def define(config: Mapping[str, Any]) -> Decoder:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ConfigError(
            f"The architecture {family!r} (model_type in config.json) is not supported. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}. For a text encoder, give its ONNX export."
        )
    return FAMILIES[family](Fields(config)).decoder()
