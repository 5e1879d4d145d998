"""Phi-3, and the later Phi models that keep its `model_type`."""

from collections.abc import Sequence

from precast.models.families.mistral import Mistral
from precast.models.gguf import Config, GGUFForm
from precast.models.layers.attention import Attention
from precast.models.layers.basic import DecoderConfig, Linear, stacked_linears
from precast.models.layers.mlp import GatedMLP
from precast.models.rope import Rope, read_rope, rope_parameters, type_field


class _Attention(Attention):
    def projections(self, name: str, inputs: int, widths: Sequence[int]) -> list[Linear]:
        return stacked_linears(f"{name}.qkv_proj", inputs, widths)


class _MLP(GatedMLP):
    def projections(self, name: str, config: DecoderConfig) -> list[Linear]:
        return stacked_linears(f"{name}.gate_up_proj", config.hidden_size, [config.intermediate_size] * 2)


class Phi3(Mistral):
    """Mistral with its projections stored stacked, and partial RoPE."""

    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def read_config(self) -> DecoderConfig:
        for name in ("attention_bias", "mlp_bias"):
            if self.fields.flag(name, False):
                raise self.fields.refuse(name, "false")
        return super().read_config()

    def read_rope(self, head_size: int) -> Rope:
        parameters = rope_parameters(self.fields)
        # The first releases had these names for LongRoPE.
        if parameters.values.get(type_field(parameters)) in ("su", "yarn"):
            parameters = parameters.with_values({"rope_type": "longrope"})
        return read_rope(self.fields, parameters, head_size, self.fields.number("rope_theta", 1e4), partial=True)

    def attention(self, name: str, layer: int) -> Attention:
        return _Attention(f"{name}.self_attn", self.config, self.attention_config(layer), layer)

    def mlp(self, name: str, layer: int) -> GatedMLP:
        return _MLP(f"{name}.mlp", self.config)


class Phi3GGUF(GGUFForm):
    model_type = "phi3"

    def config(self) -> Config:
        return super().config() | {
            "original_max_position_embeddings": self.original_context(),
            "sliding_window": self.keys.count("attention.sliding_window", 0, least=0) or None,
        }


FAMILIES = {"phi3": Phi3}
GGUF_FORMS = {"phi3": Phi3GGUF}
