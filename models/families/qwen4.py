"""Qwen4, dense and with experts, as text models or as the text half of ones that also see."""

import math
import re
from dataclasses import replace
from itertools import accumulate, count, islice
from typing import Any

from precast.models.config import ConfigFields, is_whole
from precast.models.families.qwen3_5 import ExpertsBesideSharedOne, GatedAttention, Qwen35, Qwen35Moe, Qwen35MoeGGUF
from precast.models.gguf import Config
from precast.models.layers.decoder import Block, Decoder, Layer
from precast.models.layers.indexer import Indexer, IndexerConfig
from precast.models.layers.ngrams import NgramConfig, NgramEmbedding, TokenMarks
from precast.models.layers.streams import HyperConnection, Mixer, Streams
from precast.models.ops import BLOCK_SIZES, MAX_BLOCKS, Activation, Budget

MULTIPLIERS = "precast_ngram_multipliers"
"""A config field of our own. A GGUF file has the hash's multipliers, and not the seed that they came from."""

_MAX_STREAMS, _MAX_NGRAM, _MAX_NGRAM_HEADS, _MAX_INDEX_WIDTH = 64, 8, 256, 1 << 15
_GOLDEN_GAMMA, _WORD = 0x9E3779B97F4A7C15, 2**64
_INDEXER = {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_SHARED = {"num_key_value_heads": 2, "partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320}


def _bounded(fields: ConfigFields, name: str, least: int, most: int) -> int:
    if (value := fields.count(name, least=least)) > most:
        raise fields.refuse(name, f"at most {most:,}")
    return value


class Qwen4(Qwen35):
    """Qwen3.5 with hyper-connections in place of its norms, and an indexer that picks what attention reads."""

    defaults = {**Qwen35.defaults, **_SHARED, **_INDEXER, "indexer_n_heads": 16}
    skipped_fields = r"mtp|number_of_conv_states|split_ngram_parts"

    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(fields)
        self.streams = Streams(
            _bounded(self.fields, "hc_count", 2, _MAX_STREAMS), _bounded(self.fields, "hc_lowrank", 1, 1 << 24)
        )

    def has_type(self, layer: int, kind: str, otherwise: bool) -> bool:
        if "layer_types" not in self.fields:
            return otherwise
        kinds = ("indexed_attention", "full_attention", kind)
        return self.fields.choices("layer_types", kinds, self.config.layers)[layer] == kind

    def output_gate(self) -> Activation:
        return "silu" if self.fields.choice("output_gate_type", ("sigmoid", "silu"), "silu") == "silu" else "sigmoid"

    def read_indexer(self) -> IndexerConfig:
        fields, rotated = self.fields, 2 * len(self.config.rope.frequencies)
        _bounded(fields, "indexer_kv_heads", 1, 1)
        size, block_size, tokens = (
            fields.count(f"indexer_{name}") for name in ("head_dim", "compress_ratio", "budget")
        )
        if block_size not in BLOCK_SIZES:
            raise fields.refuse("indexer_compress_ratio", f"one of {', '.join(map(str, BLOCK_SIZES))}")
        if size % block_size or size < rotated:
            raise fields.refuse(
                "indexer_head_dim", f"a multiple of {block_size} that holds RoPE's {rotated} dimensions"
            )
        if tokens % block_size or tokens > MAX_BLOCKS * block_size:
            raise fields.refuse("indexer_budget", f"a multiple of {block_size} up to {MAX_BLOCKS * block_size:,}")
        heads = _bounded(fields, "indexer_n_heads", 1, _MAX_INDEX_WIDTH // size)
        return IndexerConfig(heads, size, Budget(block_size, tokens // block_size))

    def attention(self, name: str, layer: int) -> Layer:
        attention = super().attention(name, layer)
        if isinstance(attention, GatedAttention):
            attention.indexer = Indexer(f"{name}.self_attn.indexer", self.config, self.read_indexer(), layer)
        return attention

    def branches(self, name: str, layer: int) -> list[Layer]:
        return [
            HyperConnection(f"{name}.attn_hyper_connection", self.config, self.streams, self.attention(name, layer)),
            HyperConnection(f"{name}.mlp_hyper_connection", self.config, self.streams, self.mlp(name, layer)),
        ]

    def block(self, name: str, layer: int) -> Layer:
        layers = self.branches(name, layer)
        if layer == 0:
            layers.insert(0, self.streams)
        if layer == self.config.layers - 1:
            layers.append(Mixer("model.hyper_connection_mixer", self.config, self.streams))
        return Block(*layers)

    def decoder(self) -> Decoder:
        return replace(super().decoder(), norm=None)


def _split_mix(state: int) -> int:
    """One output of the generator SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * factor % _WORD
    return state ^ state >> 31


def _primes(least: int, start: int, stop: int) -> tuple[int, ...]:
    """Return a slice of the primes from `least` on."""
    found = (n for n in count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return tuple(islice(found, start, stop))


class Qwen4Exp(Qwen4, Qwen35Moe):
    """Qwen4 with experts in every layer, and embeddings of n-grams in some."""

    defaults = {
        **Qwen35Moe.defaults,
        **_SHARED,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "seed": 1234,
        "ple_embed_dim": None,
    }

    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(fields)
        self.ngram_layers = sorted({number - 1 for number in self.fields.indices("ple_layer_ids")})
        if not set(self.ngram_layers) <= set(self.recurrent) or len(self.ngram_layers) > _MAX_NGRAM:
            raise self.fields.refuse("ple_layer_ids", f"up to {_MAX_NGRAM} layers of linear attention, counted from 1")

    def mlp(self, name: str, layer: int) -> Layer:
        experts = self.read_experts("moe_intermediate_size", self.fields.flag("norm_topk_prob", True))
        return ExpertsBesideSharedOne(f"{name}.mlp", self.config, experts)

    def read_ngrams(self, table: int) -> NgramConfig:
        """Each table has the next primes for its heads' sizes."""
        fields, length = self.fields, _bounded(self.fields, "ngram_size", 2, _MAX_NGRAM)
        heads = (length - 1) * _bounded(fields, "heads_per_ngram", 1, _MAX_NGRAM_HEADS // (length - 1))
        if (width := fields.count("ple_embed_dim", self.config.hidden_size)) % heads:
            raise fields.refuse("ple_embed_dim", f"a multiple of the {heads} heads of n-grams")
        sizes = _primes(
            _bounded(fields, "ngram_vocab_size_base", 1, 2**30 // heads), table * heads, (table + 1) * heads
        )
        multiple = fields.count("make_ngram_vocab_size_divisible_by")
        return NgramConfig(
            multipliers=self.read_multipliers(table, length),
            sizes=sizes,
            boundary=self.read_boundary(),
            rows=-(-sum(sizes) // multiple) * multiple,
            width=width,
            taps=fields.count("ple_conv_kernel_size", least=2),
        )

    def read_multipliers(self, table: int, length: int) -> tuple[int, ...]:
        """They are odd, and no id times one of them overflows 63 bits."""
        fields, limit = self.fields, (2**63 - 1) // self.config.vocab_size
        if given := fields.indices(MULTIPLIERS):
            if len(given) != length or not all(0 < each <= limit for each in given):
                raise fields.refuse(MULTIPLIERS, f"{length} numbers from 1 to {limit}")
            return tuple(given)
        seed = fields.count("seed", least=0) + 10007 * table
        draws = (_split_mix((seed + _GOLDEN_GAMMA * turn) % _WORD) for turn in range(2, length + 2))
        return tuple(2 * (draw % (limit // 2)) + 1 for draw in draws)

    def read_boundary(self) -> int:
        ends = self.fields.values.get("eos_token_id")
        first: Any = ends[0] if isinstance(ends, list) and ends else ends
        if not is_whole(first) or not 0 <= first < self.config.vocab_size:
            raise self.fields.refuse("eos_token_id", "a token's id, at which n-grams start anew")
        return int(first)

    def branches(self, name: str, layer: int) -> list[Layer]:
        branches = super().branches(name, layer)
        if layer not in self.ngram_layers:
            return branches
        ngrams = self.read_ngrams(self.ngram_layers.index(layer))
        return [NgramEmbedding(f"{name}.ple", self.config, self.streams, ngrams, layer), *branches]

    def decoder(self) -> Decoder:
        marks = TokenMarks(self.config.layers * self.fields.count("ngram_size")) if self.ngram_layers else None
        return replace(super().decoder(), layer_inputs=marks)


class Qwen4Moe(Qwen4Exp):
    defaults = {**Qwen4Exp.defaults, **_INDEXER, "indexer_n_heads": 4}


_CONNECTION = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_LAYER_NAMES = {
    **{
        f"{module}_hyper_connection.{name}": f"hc_{short}_{part}"
        for module, short in (("attn", "attn"), ("mlp", "ffn"))
        for name, part in (_CONNECTION | {"block_inject_weight": "inject"}).items()
    },
    **{f"self_attn.indexer.{side}_layernorm": f"indexer.{side}_norm" for side in "qk"},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_TABLE = "per_layer_token_embd.weight"


class Qwen4ExpGGUF(Qwen35MoeGGUF):
    """A file does not say how the delta rule is gated. llama.cpp takes a sigmoid."""

    model_type = "qwen4_exp_text"
    names_like = "qwen35moe"
    names = {**Qwen35MoeGGUF.names, **{f"{name}.weight": f"{own}.weight" for name, own in _LAYER_NAMES.items()}}
    fused = {
        **Qwen35MoeGGUF.fused,
        **{f"hc_{part}_down_inject": (f"hc_{part}_down", f"hc_{part}_inject") for part in ("attn", "ffn")},
    }

    def tensor_name(self, name: str) -> str | None:
        if found := re.fullmatch(r"model\.hyper_connection_mixer\.(\w+)\.weight", name):
            return f"output_hc_{_CONNECTION[found[1]]}.weight"
        return _TABLE if name.endswith(".ngram_embedding.weight") else super().tensor_name(name)

    def name_in_layer(self, name: str, layer: int) -> str | None:
        if "index_qk_proj.weight[" in name:
            return f"indexer.{'q' if '[0:' in name else 'k'}_proj.weight"
        return super().name_in_layer(name, layer)

    def config(self) -> Config:
        keys, indexer = self.keys, self.keys.section("attention").section("indexer")
        ratios = keys.per_layer("attention.compress_ratios", self.layers)
        ratio, *others = {each for layer, each in enumerate(ratios) if not self.recurs(layer)} or {0}
        if others or ratio not in BLOCK_SIZES:
            cause = " (the converter writes 0 under a transformers that knows Qwen4: use the one that it pins)"
            needed = f"the same one of {BLOCK_SIZES} in each layer that attends{cause * (ratio == 0)}"
            raise keys.refuse("attention.compress_ratios", needed)
        return (
            super().config()
            | self.ngrams()
            | {
                "output_gate_type": "sigmoid",
                "hc_count": keys.count("hyper_connection.count"),
                "hc_lowrank": keys.count("hyper_connection.low_rank"),
                "indexer_n_heads": indexer.count("head_count"),
                "indexer_kv_heads": 1,
                "indexer_head_dim": indexer.count("key_length"),
                "indexer_budget": indexer.count("top_k"),
                "indexer_compress_ratio": int(ratio),
            }
        )

    def ngrams(self) -> Config:
        keys = self.keys.section("ple")
        if not (layers := keys.indices("layers")):
            return {}
        if len(layers) > 1:
            raise keys.refuse("layers", "one layer, since a file has one table")
        sizes, length, heads = keys.indices("head_vocab_sizes"), keys.count("ngram_size"), keys.count("heads_per_ngram")
        fits = 0 < len(sizes) == (length - 1) * heads <= _MAX_NGRAM_HEADS and sum(sizes) <= self.tensors.rows(_TABLE)
        if not fits or not 0 < sizes[0] < 2**30 or tuple(sizes) != _primes(sizes[0], 0, len(sizes)):
            raise keys.refuse("head_vocab_sizes", "a prime for each head, in a row, that together fit the table")
        if keys.indices("head_offsets") != list(accumulate(sizes[:-1], initial=0)):
            raise keys.refuse("head_offsets", "each head's rows to follow those of the head before")
        if not (multipliers := keys.indices("layer_multipliers")):
            raise keys.refuse("layer_multipliers", f"{length} numbers")
        return {
            "ple_layer_ids": [layers[0] + 1],
            "ple_embed_dim": len(sizes) * self.keys.count("embedding_length_per_layer_input"),
            "ple_conv_kernel_size": keys.count("conv_kernel"),
            "ngram_size": length,
            "heads_per_ngram": heads,
            "ngram_vocab_size_base": sizes[0],
            "make_ngram_vocab_size_divisible_by": self.tensors.rows(_TABLE),
            "eos_token_id": keys.count("eos_token_id", least=0),
            MULTIPLIERS: multipliers,
        }


_FAMILIES = {"qwen4": Qwen4, "qwen4_moe": Qwen4Moe, "qwen4_exp": Qwen4Exp}
FAMILIES = {name + form: family for name, family in _FAMILIES.items() for form in ("", "_text")}
GGUF_FORMS = {"qwen4exp": Qwen4ExpGGUF}
