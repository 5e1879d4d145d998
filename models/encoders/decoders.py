"""Decoders as encoders: causal ones such as Qwen3's embedders and rerankers, and EmbeddingGemma, which is not."""

from dataclasses import replace

from precast.models.config import ConfigError, ConfigFields
from precast.models.families import FAMILIES
from precast.models.families.gemma3 import Gemma3GGUF
from precast.models.gguf import Config
from precast.models.layers.caches import Pages
from precast.models.layers.decoder import Decoder
from precast.models.layers.encoder import Body, Packed
from precast.models.ops import Tensor, Weight
from precast.models.recipe import Dense, Recipe

BOTH_WAYS = "use_bidirectional_attention"


class _Layers:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.weights = decoder, replace(decoder, output=decoder.embedding).parts(Weight)

    def __call__(self, step: Packed) -> Tensor:
        return self.decoder.forward(step.tokens, step)


class DecoderFamily:
    def __init__(self, fields: ConfigFields) -> None:
        self.family = FAMILIES[fields.text("model_type")]
        self.skipped_fields = getattr(self.family, "skipped_fields", "")
        self.fields, self.causal = fields, fields.flag("is_causal", True)
        if fields.text("model_type") == "gemma3_text" and fields.flag(BOTH_WAYS, False):
            # Its window is then the reach of both sides together.
            reach = fields.count("sliding_window", 4096, least=2) // 2
            self.fields, self.causal = fields.with_values({BOTH_WAYS: False, "sliding_window": reach}), False

    def body(self) -> Body:
        decoder: Decoder = self.family(self.fields).decoder()
        if not all(isinstance(group.contents, Pages) and not group.contents.latent for group in decoder.groups):
            raise ConfigError("It has recurrent layers or latent attention, which only a model that generates may.")
        config = decoder.config
        return Body(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            context=config.context,
            layers=_Layers(decoder),
            causal=self.causal,
            head=decoder.output if config.logit_scale == 1 and not config.logit_cap else None,
        )

    def classifier(self) -> Recipe:
        return Recipe(("lasttoken",), (Dense("score", 1, bias=False),))


class EmbeddingGemmaGGUF(Gemma3GGUF):
    may_see_ahead = True

    def config(self) -> Config:
        return super().config() | {BOTH_WAYS: True}


GGUF_FORMS = {"gemma-embedding": EmbeddingGemmaGGUF}
