"""The supported encoders, and decoders that serve as them. A config says which it is, and holds its recipe."""

import re
from collections.abc import Callable
from typing import Any, Protocol

from precast.models.config import ConfigError, ConfigFields
from precast.models.encoders import bert, decoders, modernbert
from precast.models.encoders.heads import build_head
from precast.models.families import FAMILIES, INERT_FIELDS
from precast.models.gguf import GGUFForm
from precast.models.layers.encoder import Body, Encoder
from precast.models.recipe import RECIPE, Recipe


class Family(Protocol):
    skipped_fields: str

    def body(self) -> Body: ...

    def classifier(self) -> Recipe:
        """The head of its `...ForSequenceClassification`, with one label."""


ENCODERS: dict[str, Callable[[ConfigFields], Family]] = {**bert.FAMILIES, **modernbert.FAMILIES}
ENCODER_FORMS: dict[str, type[GGUFForm]] = {**bert.GGUF_FORMS, **modernbert.GGUF_FORMS, **decoders.GGUF_FORMS}

_INERT_FIELDS = re.compile(
    rf"{INERT_FIELDS.pattern}|{RECIPE}|sentence_transformers|sbert_ce_\w+|problem_type|num_labels|tie_word_embeddings"
)


def define_encoder(config: dict[str, Any]) -> Encoder:
    return _define(_family(ConfigFields(config)), Recipe.of(config))


def survey_encoder(config: dict[str, Any]) -> tuple[Encoder, list[str]]:
    """Return a new checkpoint's model, and the fields of its config that are not read."""
    family = _family(fields := ConfigFields(config))
    model = _define(family, Recipe.of(config))
    known = (_INERT_FIELDS.pattern, family.skipped_fields)
    return model, [path for path, name in fields.unread() if not any(re.fullmatch(each, name) for each in known)]


def _family(fields: ConfigFields) -> Family:
    name = fields.values.get("model_type")
    if not isinstance(name, str) or name not in ENCODERS | FAMILIES:
        raise ConfigError(
            f"The architecture {name!r:.80} (model_type in config.json) is not supported as an encoder. "
            f"Give its ONNX export, or choose a model of one of these: {', '.join(ENCODERS)}, gemma3_text, qwen3."
        )
    return ENCODERS.get(name, decoders.DecoderFamily)(fields)


def _define(family: Family, recipe: Recipe) -> Encoder:
    body, first = family.body(), Recipe(recipe.pooling) if recipe.pooling else family.classifier()
    width = body.hidden_size * len(first.pooling)
    head, dimensions = build_head((*first.modules, *recipe.modules), recipe.score, width, body.head)
    return Encoder(body, first.pooling, head, dimensions)
