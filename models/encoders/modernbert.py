"""ModernBERT: norms before each branch, a gated MLP, and RoPE, with a window in most layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from precast.models import ops
from precast.models.config import ConfigFields
from precast.models.encoders.gguf import POOLINGS, EncoderForm
from precast.models.encoders.heads import read_activation
from precast.models.gguf import Config
from precast.models.layers.basic import LayerNorm, Linear, linear, stacked_linears
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Block, Layer
from precast.models.layers.encoder import Body, Packed, SelfAttention
from precast.models.ops import Tensor, Weight, formulas
from precast.models.recipe import Dense, Function, Norm, Recipe
from precast.models.rope import read_rope

_KINDS = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class _PreNorm:
    norm: LayerNorm | None
    layer: Layer

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return ops.add(x, self.layer(self.norm(x) if self.norm else x, step))


@dataclass(frozen=True)
class _GatedMLP:
    inputs: Sequence[Linear]
    activation: Function
    down: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        activate = getattr(formulas, self.activation)
        return self.down(ops.elementwise(lambda gates, up: activate(gates) * up, *(each(x) for each in self.inputs)))


@dataclass(frozen=True)
class _Layers:
    table: Weight
    first_norm: LayerNorm
    blocks: Block
    last_norm: LayerNorm

    def __call__(self, step: Packed) -> Tensor:
        return self.last_norm(self.blocks(self.first_norm(ops.embed(step.tokens, self.table)), step))


def _stacked(name: str, inputs: int, outputs: int, count: int, bias: bool) -> list[Linear]:
    def part(first: int) -> Weight:
        place = f"{name}.bias", first, count * outputs
        return Weight(f"{name}.bias[{first}:{first + outputs}]", (outputs,), "vector", part_of=place)

    plain = stacked_linears(name, inputs, [outputs] * count)
    return [replace(each, bias=part(at * outputs)) for at, each in enumerate(plain)] if bias else plain


class ModernBert:
    skipped_fields = (
        "classifier_.*|decoder_bias|deterministic_flash_attn|initializer_cutoff_factor|layer_norm_eps|causal_mask"
        "|position_embedding_type|reference_compile|repad_logits_with_grad|sparse_pred.*|global_attn_every_n_layers"
    )

    def __init__(self, fields: ConfigFields) -> None:
        self.fields = fields.with_defaults({"max_position_embeddings": 8192})
        self.width, self.layers = fields.count("hidden_size"), fields.count("num_hidden_layers")
        self.head_size, left = divmod(self.width, fields.count("num_attention_heads"))
        if left or self.head_size % 2:
            raise fields.refuse("num_attention_heads", f"a number that divides {self.width} into even sizes")
        if fields.flag("is_causal", False):
            raise fields.refuse("is_causal", "false")
        self.epsilon, self.norm_bias = fields.number("norm_eps", 1e-5), fields.flag("norm_bias", False)

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, self.width, self.epsilon, self.norm_bias)

    def slides(self, layer: int) -> bool:
        if "layer_types" in self.fields:
            return self.fields.choices("layer_types", _KINDS, self.layers)[layer] == _KINDS[1]
        return layer % self.fields.count("global_attn_every_n_layers", 3) > 0

    def attention(self, name: str, slides: bool) -> Layer:
        fields, width, bias = self.fields, self.width, self.fields.flag("attention_bias", False)
        parameters = fields.section("rope_parameters").section(_KINDS[slides])
        if "rope_scaling" in fields:
            parameters = fields.section("rope_scaling").with_defaults(parameters.values)
        base = fields.number("local_rope_theta", 1e4) if slides else fields.number("global_rope_theta", 16e4)
        return SelfAttention(
            _stacked(f"{name}.Wqkv", width, width, 3, bias),
            linear(f"{name}.Wo", width, width, bias),
            self.head_size,
            read_rope(fields, parameters, self.head_size, base),
            fields.count("local_attention", 128) // 2 if slides else None,
        )

    def block(self, name: str, layer: int) -> Layer:
        inner, bias = self.fields.count("intermediate_size"), self.fields.flag("mlp_bias", False)
        mlp = _GatedMLP(
            _stacked(f"{name}.mlp.Wi", self.width, inner, 2, bias),
            read_activation(self.fields, "hidden_activation"),
            linear(f"{name}.mlp.Wo", inner, self.width, bias),
        )
        attention = self.attention(f"{name}.attn", self.slides(layer))
        return Block(
            _PreNorm(self.norm(f"{name}.attn_norm") if layer else None, attention),
            _PreNorm(self.norm(f"{name}.mlp_norm"), mlp),
        )

    def body(self) -> Body:
        table = Weight("embeddings.tok_embeddings.weight", (self.fields.count("vocab_size"), self.width), "vocabulary")
        blocks = Block(*(self.block(f"layers.{layer}", layer) for layer in range(self.layers)))
        return Body(
            vocab_size=table.shape[0],
            hidden_size=self.width,
            context=self.fields.count("max_position_embeddings"),
            layers=_Layers(table, self.norm("embeddings.norm"), blocks, self.norm("final_norm")),
        )

    def classifier(self) -> Recipe:
        fields, activation = self.fields, read_activation(self.fields, "classifier_activation")
        inner = Dense("head.dense", self.width, fields.flag("classifier_bias", False), activation)
        modules = inner, Norm("head.norm", self.epsilon, self.norm_bias), Dense("classifier", 1)
        return Recipe((fields.choice("classifier_pooling", ("cls", "mean"), "cls"),), modules)


class ModernBertGGUF(EncoderForm):
    model_type = "modernbert"

    def config(self) -> Config:
        keys, pattern = self.keys, "attention.sliding_window_pattern"
        if isinstance(keys.values.get(pattern, 3), int):
            sliding = [layer % keys.count(pattern, 3) > 0 for layer in range(self.layers)]
        else:
            sliding = self.sliding_layers(3)
        local = {"rope_theta": keys.number("rope.freq_base_swa", 1e4)}
        return super().config() | {
            # The converter takes `norm_eps` for an RMS norm's.
            "norm_eps": keys.number(keys.first_of("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")),
            "hidden_activation": keys.text("hidden_activation", "gelu"),
            "local_attention": keys.count("attention.sliding_window"),
            "layer_types": [_KINDS[slides] for slides in sliding],
            "rope_parameters": dict(zip(_KINDS, (self.rope(16e4), local), strict=True)),
            "classifier_bias": "cls.bias" in self.tensors,
            # As in llama.cpp, for files that are older than this key.
            "classifier_pooling": POOLINGS.get(keys.count("classifier.pooling_type", 1)),
            "classifier_activation": keys.text("classifier.activation", "gelu"),
        }


FAMILIES = {"modernbert": ModernBert}
GGUF_FORMS = {"modern-bert": ModernBertGGUF}
