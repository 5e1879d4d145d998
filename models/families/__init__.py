"""The supported architectures.

Each module here lists its own: in `FAMILIES` by a config's `model_type`, and in `GGUF_FORMS` by `general.architecture`.
A family may have the patterns `skipped_fields` and `skipped_tensors`, for what it knows that no answer depends on.
"""

import importlib
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from precast.models.config import TOWER_MODULES, ConfigError, ConfigFields
from precast.models.gguf import GGUFForm
from precast.models.layers.decoder import Decoder

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FAMILIES = {name: family for module in _MODULES for name, family in module.FAMILIES.items()}
GGUF_FORMS: dict[str, type[GGUFForm]] = {
    name: form for module in _MODULES for name, form in getattr(module, "GGUF_FORMS", {}).items()
}

INERT_FIELDS = re.compile(
    # What saved the model, and how transformers runs it.
    r"_.*|model_type|architectures|auto_map|.*_version|unsloth.*|(torch_)?dtype|use_cache|cache_implementation|ep_size"
    r"|(attn|experts)_implementation|output_.*|return_dict|pretraining_tp|torchscript|use_bfloat16|id2label|label2id"
    r"|chunk_size_feed_forward|transformers\.js_config|is_llama_config|rope_interleaved|mamba_ssm_\w*dtype"
    # What the tensors' own names and shapes say again.
    r"|moe_layer_freq|num_key_value_heads"
    # Training.
    r"|.*(dropout|pdrop|aux_loss|z_loss|jitter).*|seq_aux|initializer_range|gradient_checkpointing"
    # Tokens, pictures and sound.
    r"|.*_token_(id|index)|(vision|audio|image|video|mm|multimodal|projector|spatial)_.*|mrope_interleaved"
    # RoPE, windows and prediction layers, where they are switched off or skipped.
    r"|rope_theta|(use_)?sliding_window|max_window_layers|no_rope_layer_interval|full_attention_interval|mtp_.*"
)
_INERT_TENSORS = re.compile(r"\binv_freq$|\bposition_ids$|^(model\.)?mtp[._]")
_TOWERS = re.compile(rf"^(model\.)?({TOWER_MODULES})\.")
_OTHER_HEADS = re.compile(r"For\w*(Classification|QuestionAnswering|MaskedLM|Reward|Retrieval|Embedding)")


@dataclass(frozen=True)
class Survey:
    """A checkpoint's model, and what it leaves unread."""

    model: Decoder
    unread_fields: list[str]
    skipped_tensors: str | None

    def is_tower(self, tensor: str) -> bool:
        return bool(_TOWERS.search(tensor))

    def skips(self, tensor: str) -> bool:
        """Whether a tensor that the model has no place for is one that no answer to text depends on."""
        layer = re.search(r"\blayers\.(\d{1,9})\.", tensor)
        predicts = layer and 0 <= int(layer[1]) - self.model.config.layers < self.model.skipped_layers
        own = self.skipped_tensors and re.search(self.skipped_tensors, tensor)
        return bool(predicts or own or _INERT_TENSORS.search(tensor))


def survey(config: Mapping[str, Any]) -> Survey:
    """Define a new checkpoint's model. A bundle's config goes to `define`, which refuses no more than it once did."""
    family, fields = _family(config), ConfigFields(config)
    _require_generator(fields)
    model, own = family(fields).decoder(), getattr(family, "skipped_fields", "")
    names = dict(fields.unread())
    for path, name in names.items():
        # transformers applies this one to any model.
        if name == "per_layer_config":
            raise ConfigError(
                f"The model's config has {path}, which its family does not support. Choose another model."
            )
    unread = [path for path, name in names.items() if not (INERT_FIELDS.fullmatch(name) or re.fullmatch(own, name))]
    return Survey(model, unread, getattr(family, "skipped_tensors", None))


def define(config: Mapping[str, Any]) -> Decoder:
    model: Decoder = _family(config)(ConfigFields(config)).decoder()
    return model


def _require_generator(fields: ConfigFields) -> None:
    listed = fields.values.get("architectures")
    bare = re.sub(r"[\W_]", "", fields.text("model_type")) + "model"
    for name in map(str, listed if isinstance(listed, list) else [listed]):
        if _OTHER_HEADS.search(name) or name.replace("_", "").lower() == bare:
            raise ConfigError(
                f"It is a {name:.80} (architectures in config.json), which has no head that generates text. "
                "Choose a model that has, such as a ...ForCausalLM."
            )
    for holder in (fields, fields.section("text_config")):
        if not holder.flag("is_causal", True):
            raise holder.refuse("is_causal", "true, as in a model that generates text")


def _family(config: Mapping[str, Any]) -> Any:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ConfigError(
            f"The architecture {family!r} (model_type in config.json) is not supported. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}. An encoder of another kind needs its ONNX export."
        )
    return FAMILIES[family]
