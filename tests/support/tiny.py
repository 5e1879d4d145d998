"""What a module of `support.families` is written in. This imports nothing of precast."""

from collections.abc import Callable
from dataclasses import dataclass, field


class Weights:
    """Random tensors by name. `random` may only defer its draws, so do no arithmetic on them but subtraction."""

    def __init__(self, config, random):
        self.config, self.random, self.tensors = config, random, {}
        self.width, self.heads = config["hidden_size"], config["num_attention_heads"]

    def normal(self, name, shape, deviation):
        self.tensors[name] = self.random.normal(0, deviation, shape)

    def linear(self, name, rows, columns=None, gain=1.0, bias=False):
        columns = columns or self.width
        self.normal(f"{name}.weight", (rows, columns), gain / columns**0.5)
        if bias:
            self.normal(f"{name}.bias", rows, 0.3)

    def norm(self, name, size=None, offset=0):
        self.tensors[f"{name}.weight"] = self.random.uniform(0.5, 1.5, size or self.width) - offset

    def mlp(self, name, size, matrices=("gate_proj", "up_proj", "down_proj"), bias=False):
        for matrix in matrices[:-1]:
            self.linear(f"{name}.{matrix}", size, bias=bias)
        self.linear(f"{name}.{matrices[-1]}", self.width, size, bias=bias)

    def attention(self, name, bias=False, output_bias=False):
        size = self.config.get("head_dim") or self.width // self.heads
        # Sharp attention makes a wrong position or a wrong page show in the logprobs.
        self.linear(f"{name}.q_proj", self.heads * size, gain=2.0, bias=bias)
        for side in "kv":
            self.linear(f"{name}.{side}_proj", self.config["num_key_value_heads"] * size, bias=bias)
        self.linear(f"{name}.o_proj", self.width, self.heads * size, bias=output_bias)

    def decoder(self, layer, embedding="model.embed_tokens", norm="model.norm", offset=0):
        """Draw a whole model, with `layer(name, index)` for each of its layers, and return its tensors."""
        self.linear(embedding, self.config["vocab_size"], gain=2.0)
        for index in range(self.config["num_hidden_layers"]):
            layer(f"model.layers.{index}", index)
        self.norm(norm, offset=offset)
        if not self.config["tie_word_embeddings"]:
            self.linear("lm_head", self.config["vocab_size"], gain=2.0)
        return self.tensors


@dataclass(frozen=True)
class ModelType:
    """How to write a tiny checkpoint of one `model_type`."""

    config: dict
    """How its config differs from the tiny Llama's. A field given as None is left out."""
    draw: Callable
    """From a config and a random generator to the tensors by name."""
    publish: Callable = lambda weights, config: (weights, config)
    """Lays out the tensors and the config as the hub has them, such as beside a vision tower."""


@dataclass(frozen=True)
class Case:
    """A checkpoint with a recording from transformers. One bundle of it serves every test."""

    config: dict
    """Overrides for `write_tiny_checkpoint`."""
    limit: float = 1e-5
    """Of the mean error, near what is measured. The recordings' five decimals alone give 3e-6."""
    kv_dtype: str = "f32"
    """An f16 cache would flip a router's near ties, and one flip costs more than all the rounding."""
    in_ci: tuple[str, ...] = ()
    """Of `cuda`, `metal`, `aarch64` and `determinism`, those for which CI runs it. `-m matrix` runs the rest."""


@dataclass(frozen=True)
class Conversion:
    """A checkpoint that went through llama.cpp's converter, to become a file in tests/fixtures/gguf."""

    config: dict
    """Overrides for `write_tiny_checkpoint`."""
    changed: dict = field(default_factory=dict)
    """Fields in which the file's model is meant to differ from the checkpoint's."""
