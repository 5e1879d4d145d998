"""BERT, and those that share its shape: RoBERTa, XLM-RoBERTa, CamemBERT and MPNet."""

from collections.abc import Sequence
from dataclasses import dataclass

from precast.models import ops
from precast.models.config import ConfigError, ConfigFields
from precast.models.encoders.gguf import EncoderForm
from precast.models.encoders.heads import Apply, read_activation
from precast.models.gguf import Config
from precast.models.layers.basic import LayerNorm, Linear, linear
from precast.models.layers.caches import Step
from precast.models.layers.decoder import Block, Layer
from precast.models.layers.encoder import Body, Packed, SelfAttention
from precast.models.ops import RelativeBias, Tensor, Weight
from precast.models.recipe import Dense, Recipe


@dataclass(frozen=True)
class _PostNorm:
    layer: Layer
    norm: LayerNorm

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.norm(ops.add(x, self.layer(x, step)))


@dataclass(frozen=True)
class _MLP:
    up: Linear
    activate: Apply
    down: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(self.activate(self.up(x)))


@dataclass(frozen=True)
class _Layers:
    tables: Sequence[Weight]
    """Of tokens, of positions, and of any token types."""
    norm: LayerNorm
    blocks: Block
    shared: Weight | None

    def __call__(self, step: Packed) -> Tensor:
        rows = map(ops.embed, (step.tokens, step.positions, step.token_types), self.tables)
        return self.blocks(self.norm(ops.elementwise(lambda first, *others: sum(others, first), *rows)), step)


class Bert:
    skipped_fields = "directionality|pooler_.*|_num_labels|output_past|finetuning_task"
    attention_names = ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
    relative: RelativeBias | None = None

    def __init__(self, fields: ConfigFields) -> None:
        self.fields, self.width = fields, fields.count("hidden_size")
        self.heads = fields.count("num_attention_heads")
        if self.width % self.heads:
            raise fields.refuse("num_attention_heads", f"a divisor of the hidden size, {self.width}")
        fields.choice("position_embedding_type", ["absolute"], "absolute")
        for name in ("is_decoder", "add_cross_attention"):
            if fields.flag(name, False):
                raise fields.refuse(name, "false")

    def padding(self) -> int | None:
        return None

    def token_types(self) -> int:
        return self.fields.count("type_vocab_size", 2)

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, self.width, self.fields.number("layer_norm_eps", 1e-12))

    def block(self, name: str) -> Layer:
        *matrices, norm = (f"{name}.attention.{each}" for each in self.attention_names)
        width, inner = self.width, self.fields.count("intermediate_size")
        *inputs, output = (linear(each, width, width, True) for each in matrices)
        mlp = _MLP(
            linear(f"{name}.intermediate.dense", width, inner, True),
            Apply(read_activation(self.fields, "hidden_act")),
            linear(f"{name}.output.dense", inner, width, True),
        )
        return Block(
            _PostNorm(SelfAttention(inputs, output, width // self.heads, relative=self.relative), self.norm(norm)),
            _PostNorm(mlp, self.norm(f"{name}.output.LayerNorm")),
        )

    def body(self) -> Body:
        fields, padding, types = self.fields, self.padding(), self.token_types()
        vocabulary, positions = fields.count("vocab_size"), fields.count("max_position_embeddings", 512)
        if (context := positions - (0 if padding is None else padding + 1)) < 2:
            raise fields.refuse("max_position_embeddings", "room for at least two tokens")
        tables = [Weight("embeddings.word_embeddings.weight", (vocabulary, self.width), "vocabulary")]
        for name, rows in (("position", positions), ("token_type", types)):
            tables += [Weight(f"embeddings.{name}_embeddings.weight", (rows, self.width), "router")] if rows else []
        blocks = Block(*(self.block(f"encoder.layer.{layer}") for layer in range(fields.count("num_hidden_layers"))))
        shared = self.relative.table if self.relative else None
        return Body(
            vocab_size=vocabulary,
            hidden_size=self.width,
            context=context,
            layers=_Layers(tables, self.norm("embeddings.LayerNorm"), blocks, shared),
            token_types=types,
            padding=padding,
        )

    def classifier(self) -> Recipe:
        return Recipe(("cls",), (Dense("pooler.dense", self.width, activation="tanh"), Dense("classifier", 1)))


class Roberta(Bert):
    """Positions count from one past the padding token."""

    def padding(self) -> int | None:
        return self.fields.count("pad_token_id", 1, least=0)

    def classifier(self) -> Recipe:
        inner = Dense("classifier.dense", self.width, activation="tanh")
        return Recipe(("cls",), (inner, Dense("classifier.out_proj", 1)))


class MPNet(Roberta):
    """It has no token types, and all layers add one table's bias for the distance between two tokens."""

    attention_names = ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")

    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(fields)
        # transformers fills 32 buckets, whatever the size of the table.
        buckets = fields.count("relative_attention_num_buckets", 32, least=32)
        table = Weight("encoder.relative_attention_bias.weight", (buckets * self.heads,), "vector", runs=buckets)
        self.relative = RelativeBias(table, tuple(map(_bucket, range(-128, 129))))

    def padding(self) -> int | None:
        return 1

    def token_types(self) -> int:
        return 0


def _bucket(distance: int) -> int:
    """Each direction has 8 buckets of one distance, and then 8 that each grow by the root of two."""
    size = abs(distance)
    return 16 * (distance < 0) + (size if size < 8 else min((size * size).bit_length() + 1, 15))


class BertGGUF(EncoderForm):
    """Also RoBERTa and its kin, whose unused positions the converter cuts from the table."""

    model_type = "bert"

    def config(self) -> Config:
        types = self.tensors.rows("token_types.weight") if "token_types.weight" in self.tensors else 1
        return super().config() | {
            "layer_norm_eps": self.keys.number("attention.layer_norm_epsilon"),
            "hidden_act": self.keys.text("hidden_activation", "gelu"),
            "type_vocab_size": types,
        }

    def tensor_name(self, name: str) -> str | None:
        if name.startswith("pooler.") and "cls.weight" not in self.tensors:
            raise ConfigError(
                "The file lacks the pooler that its classifier was trained on, which llama.cpp's converter leaves out "
                "of a BERT. Use the safetensors model that it was made from."
            )
        return super().tensor_name(name)


FAMILIES = {"bert": Bert, "roberta": Roberta, "xlm-roberta": Roberta, "camembert": Roberta, "mpnet": MPNet}
GGUF_FORMS = {"bert": BertGGUF}
