"""Random weights for Qwen4, under their published names."""

import numpy as np

from support.families.deepseek_qwen3_5_ling import QWEN, QWEN_EXPERTS, HybridWeights, qwen_beside_vision_tower
from support.tiny import Case, Conversion, ModelType

# Where no head gives a block a positive product it scores 0, and torch breaks such ties in no stated order.
_DENSE = QWEN | {
    "hc_count": 4,
    "hc_lowrank": 21,
    "indexer_n_heads": 14,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "indexer_budget": 28,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 60,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 30,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 3,
}
_EXPERTS = _DENSE | QWEN_EXPERTS | _NGRAMS | {"output_gate_type": "sigmoid"}

_MULTIPLIERS = {
    (303, 0): [17731640946339845, 29984898297904221, 2995068313826461],
    (331, 0): [27479853043958729, 17385793983055293, 10903995110008159],
    (331, 1): [3849401154841029, 10674545094600515, 13512535749604145],
    (49152, 0): [166859231416109, 176419576176093, 145018054630699],
}
"""What transformers derives from its default seed, by the vocabulary's size and the number of the table."""


class _Weights(HybridWeights):
    def __init__(self, config, random):
        super().__init__(config, random)
        self.all_streams = config["hc_count"] * self.width

    def mixer(self, name, injects=True):
        streams, rank = self.config["hc_count"], self.config["hc_lowrank"]
        self.norm(f"{name}.hc_norm", self.all_streams)
        self.linear(f"{name}.input_mix_weight_down", rank, self.all_streams, gain=streams)
        self.linear(f"{name}.input_mix_weight_up", self.all_streams, rank, gain=2.0)
        if injects:
            self.linear(f"{name}.block_inject_weight", streams, self.all_streams, gain=streams)

    def indexer(self, name):
        size = self.config["indexer_head_dim"]
        self.linear(f"{name}.index_qk_proj", (self.config["indexer_n_heads"] + 1) * size)
        for side in "qk":
            self.norm(f"{name}.{side}_layernorm", size)

    def ngrams(self, name, table):
        config, inner = self.config, f"{name}.ple_embedding"
        heads, least, width = 2 * config["heads_per_ngram"], config["ngram_vocab_size_base"], config["ple_embed_dim"]
        primes = [n for n in range(least, least + 1000) if all(n % factor for factor in range(2, int(n**0.5) + 1))]
        sizes, multiple = np.array(primes[table * heads :][:heads]), config["make_ngram_vocab_size_divisible_by"]
        self.tensors[f"{inner}.layer_multipliers"] = np.array(_MULTIPLIERS[config["vocab_size"], table])
        self.tensors[f"{inner}.ngram_heads_vocab_sizes"] = sizes
        self.tensors[f"{inner}.ngram_heads_offsets"] = sizes.cumsum() - sizes
        rows = np.arange(-(-sizes.sum() // multiple) * multiple)
        for shard, own in enumerate(np.array_split(rows, config["split_ngram_parts"])):
            self.normal(f"{inner}.ngram_embedding.shard_{shard}.weight", (len(own), width // heads), 1.0)
        self.linear(f"{name}.key_proj", self.all_streams, width)
        self.linear(f"{name}.value_proj", self.width, width)
        for part in ("key", "query", "conv"):
            self.norm(f"{name}.norm_{part}", self.all_streams)
        self.convolution(f"{name}.conv1d", self.all_streams, config["ple_conv_kernel_size"])

    def layer(self, name, index):
        config = self.config
        if index + 1 in config.get("ple_layer_ids", ()):
            self.ngrams(f"{name}.ple", config["ple_layer_ids"].index(index + 1))
        self.mixer(f"{name}.attn_hyper_connection")
        if (index + 1) % config["full_attention_interval"]:
            self.gated_delta_net(f"{name}.linear_attn")
        else:
            self.gated_attention(f"{name}.self_attn")
            self.indexer(f"{name}.self_attn.indexer")
        self.mixer(f"{name}.mlp_hyper_connection")
        self.mixture(f"{name}.mlp") if "num_experts" in config else self.mlp(f"{name}.mlp", config["intermediate_size"])


def _draw(config, random):
    weights = _Weights(config, random)
    del weights.decoder(weights.layer)["model.norm.weight"]
    weights.mixer("model.hyper_connection_mixer", injects=False)
    return weights.tensors


MODEL_TYPES = {}
for _name, _class, _config in (
    ("qwen4", "Qwen4", _DENSE),
    ("qwen4_moe", "Qwen4Moe", _EXPERTS),
    ("qwen4_exp", "Qwen4Exp", _EXPERTS),
):
    _seeing = _config | {"architectures": [f"{_class}ForConditionalGeneration"]}
    MODEL_TYPES[_name] = ModelType(_seeing, _draw, qwen_beside_vision_tower)
    MODEL_TYPES[f"{_name}_text"] = ModelType(_config | {"architectures": [f"{_class}ForCausalLM"]}, _draw)

CASES = {
    "tiny-qwen4": Case(
        {
            "model_type": "qwen4_text",
            "num_hidden_layers": 4,
            "hc_count": 3,
            "indexer_compress_ratio": 8,
            "indexer_head_dim": 24,
            "indexer_budget": 40,
        }
    ),
    # Its end token is one that the text has many of, so that n-grams often start anew.
    "tiny-qwen4-moe": Case(
        {
            "model_type": "qwen4_moe",
            "tie_word_embeddings": False,
            "ple_layer_ids": [1, 3],
            "eos_token_id": [ord(",") + 3, 2],
            "norm_topk_prob": False,
        },
        in_ci=("determinism",),
    ),
}

_SMALL = {"vocab_size": 303, "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_SMALL |= {"num_hidden_layers": 2, "hc_lowrank": 5, "indexer_n_heads": 2, "indexer_head_dim": 8, "ple_embed_dim": 12}
_SMALL |= {"num_experts": 3, "moe_intermediate_size": 5, "shared_expert_intermediate_size": 7}
# With a value head for each key head, the converter's order of them is the checkpoint's.
_SMALL |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_value_heads": 2}
CONVERSIONS = {
    "qwen4_exp_text": Conversion(
        _SMALL | {"model_type": "qwen4_exp_text", "layer_types": ["linear_attention", "full_attention"]},
        changed={"precast_tiled_value_heads": True},
    )
}
