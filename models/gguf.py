"""A family's GGUF form: the way back from what llama.cpp's converter writes to transformers' config and tensors."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from precast.models.config import ConfigError, ConfigFields

Config = dict[str, Any]
Vector = NDArray[np.float32]

MAX_EXPERTS = 1 << 12

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")


class FileTensors(Protocol):
    """The tensors of a GGUF file, by their names there."""

    def __contains__(self, name: str) -> bool: ...

    def rows(self, name: str) -> int: ...

    def vector(self, name: str, size: int) -> Vector: ...


class GGUFForm:
    """A decoder of Llama's shape. `keys` is the metadata under the architecture's name."""

    model_type: ClassVar[str]
    permutes_heads = False
    """Whether the converter interleaves the halves of each query and key head, for ggml's form of RoPE."""
    may_see_ahead = False
    """Whether it is an encoder's form, in which a token may attend to those after it."""
    names_like: ClassVar[str | None] = None
    """An architecture with the same tensor names, where the `gguf` package does not know this one."""
    names: ClassVar[Mapping[str, str]] = {}
    """The names that the package lacks, both taken from within a layer."""
    fused: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    """Matrices that a file may have in place of their parts, each part below the last."""

    def __init__(self, architecture: str, keys: ConfigFields, tensors: FileTensors) -> None:
        self.architecture, self.keys, self.tensors = architecture, keys, tensors
        self.blocks, self.width = keys.count("block_count"), keys.count("embedding_length")
        self.layers = self.blocks - keys.count("nextn_predict_layers", 0, least=0)
        self.context, self.heads = keys.count("context_length"), keys.count("attention.head_count")
        self.kv_heads, self.head_size = self.key_shape()
        self.experts = keys.count("expert_count", 0, least=0)
        if self.experts > MAX_EXPERTS:
            raise keys.refuse("expert_count", f"at most {MAX_EXPERTS}")
        self.causal = keys.flag("attention.causal", True)
        if not (self.causal or self.may_see_ahead or keys.count("pooling_type", 0, least=0)):
            raise ConfigError("It is an encoder, whose tokens see those after them, and it states no pooling.")
        self.qkv_bias = any(f"blk.0.{name}.bias" in tensors for name in ("attn_q", "attn_qkv"))

    def config(self) -> Config:
        return {
            "model_type": self.model_type,
            "vocab_size": self.tensors.rows("token_embd.weight"),
            "hidden_size": self.width,
            "intermediate_size": self.mlp_size(),
            "num_hidden_layers": self.layers,
            "num_nextn_predict_layers": self.blocks - self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.keys.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope(),
            "tie_word_embeddings": "output.weight" not in self.tensors,
        }

    def tensor_name(self, name: str) -> str | None:
        """Return the file's name for a tensor of the original checkpoint."""
        if (found := _IN_LAYER.fullmatch(name)) is None:
            return self._look_up(name)
        inner = self.name_in_layer(found[2], int(found[1]))
        return inner and f"blk.{found[1]}.{inner}"

    def name_in_layer(self, name: str, layer: int) -> str | None:
        found = self.names.get(name) or self._look_up(f"model.layers.0.{name}")
        return found and found.removeprefix("blk.0.")

    def restore(self, name: str, values: Vector) -> Vector:
        """Undo what the converter did to the values of a vector. A norm's offset is taken off in any case."""
        return values

    def is_spare(self, name: str) -> bool:
        """Whether a tensor of the file is one that no answer depends on."""
        return False

    def sliding_layers(self, period: int) -> list[bool]:
        """Follow the file's list, or else let the last layer of each period see everything."""
        keys, pattern = self.keys, "attention.sliding_window_pattern"
        if isinstance(keys.values.get(pattern, period), int):
            return [(layer + 1) % keys.count(pattern, period) > 0 for layer in range(self.layers)]
        return list(map(bool, keys.per_layer(pattern, self.layers)))

    def windows(self, period: int) -> Config:
        window = self.keys.count("attention.sliding_window", 0, least=0)
        kinds = [
            "sliding_attention" if window and slides else "full_attention" for slides in self.sliding_layers(period)
        ]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def key_shape(self) -> tuple[int, int]:
        """The number of key heads, and their size."""
        keys = self.keys.section("attention")
        return keys.count("head_count_kv", self.heads), keys.count("key_length", self.width // self.heads)

    def mlp_size(self) -> int:
        return self.keys.count("feed_forward_length", 0, least=0) or self.inner_size()

    def inner_size(self) -> int:
        """What stands for `intermediate_size` in a file that has none."""
        return self.keys.count("feed_forward_length")

    def original_context(self) -> int:
        return self.keys.count("rope.scaling.original_context_length", 0, least=0) or self.context

    def rope(self, default_base: float = 10000.0) -> Config:
        keys = self.keys.section("rope")
        rotated = keys.count("dimension_count", self.head_size)
        if rotated > self.head_size or rotated % 2:
            raise keys.refuse("dimension_count", f"an even number up to the head size of {self.head_size}")
        parameters: Config = {"rope_theta": keys.number("freq_base", default_base)}
        if rotated < self.head_size:
            if self.permutes_heads:
                raise keys.refuse("dimension_count", f"the head size of {self.head_size}")
            parameters["partial_rotary_factor"] = rotated / self.head_size
        return parameters | self._rope_scaling(keys.section("scaling"), rotated // 2)

    def yarn_gain(self, keys: ConfigFields, factor: float) -> float:
        """YaRN's attention factor, unless the file states one."""
        if keys.number("yarn_log_multiplier", 0, zero=True):
            raise keys.refuse("yarn_log_multiplier", "0")
        return 1 + 0.1 * math.log(max(factor, 1))

    def _rope_scaling(self, keys: ConfigFields, pairs: int) -> Config:
        def factors(name: str) -> list[float]:
            return list(self.tensors.vector(f"{name}.weight", pairs).tolist())

        kind = keys.choice("type", ("none", "linear", "yarn", "longrope"), "linear")
        factor = keys.number("factor", self.keys.number("rope.scale_linear", 1.0, zero=True), zero=True) or 1.0
        original = {"original_max_position_embeddings": self.original_context()}
        if "rope_factors_long.weight" in self.tensors or kind == "longrope":
            lists = {f"{length}_factor": factors(f"rope_factors_{length}") for length in ("short", "long")}
            gain = {"attention_factor": keys.number("attn_factor")} if "attn_factor" in keys else {}
            return {"rope_type": "longrope", **lists, **original, **gain}
        if kind == "yarn":
            return {"rope_type": "yarn", "factor": factor, **original, **self._yarn(keys, factor)}
        if keys.number("attn_factor", 1.0) != 1:
            raise keys.refuse("attn_factor", "1")
        factor = factor if kind == "linear" else 1.0
        if "rope_freqs.weight" in self.tensors:
            divisors = factors("rope_freqs")
            turning = divisors.count(1.0)
            if 0 < turning < pairs and min(divisors[turning:]) > 1e20:
                # A hair more than the share, which no rounding takes below that many pairs.
                share = math.nextafter(turning / pairs, 1)
                return {"rope_type": "proportional", "partial_rotary_factor": share, "factor": factor}
            return {"rope_type": "factors", "factors": [factor * divisor for divisor in divisors]}
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}

    def _yarn(self, keys: ConfigFields, factor: float) -> Config:
        if keys.number("yarn_ext_factor", 1, zero=True) != 1:
            raise keys.refuse("yarn_ext_factor", "1")
        usual = self.yarn_gain(keys, factor)
        gain = keys.number("yarn_attn_factor", usual)
        # The converter writes `attention_factor`, the gain, and `attn_factor`, which multiplies it, under this one key.
        # A gain sharpens attention, so a value below 1 is the second.
        gain *= usual if gain < 1 else 1
        return {
            "attention_factor": gain * keys.number("attn_factor", 1.0),
            "beta_fast": keys.number("yarn_beta_fast", 32.0),
            "beta_slow": keys.number("yarn_beta_slow", 1.0),
            "truncate": keys.flag("yarn_truncate", True),
        }

    def _look_up(self, name: str) -> str | None:
        found: str | None = _name_map(self.names_like or self.architecture).get_name(name, (".weight", ".bias"))
        return found


def logarithm(values: Vector) -> Vector:
    """Undo an exponential, which may have underflowed. A negative value gives NaN, which the encoder reports."""
    with np.errstate(invalid="ignore"):
        return np.log(np.where(values == 0, np.finfo(np.float32).tiny, values))


@cache
def _name_map(architecture: str) -> Any:
    import gguf  # Slow to import, and most compiles have no use for it.

    (known,) = (known for known, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(known, 1)
