"""The text half of Qwen3-VL, dense and with experts."""

from precast.models.config import ConfigFields
from precast.models.families.llama import text_half
from precast.models.families.qwen import Qwen3, Qwen3GGUF, Qwen3Moe, Qwen3MoeGGUF
from precast.models.layers.mlp import ExpertsConfig
from precast.models.rope import Rope, read_rope, rope_parameters


class Qwen3VL(Qwen3):
    """Qwen3, whose positions have three axes for pictures. For text, all three are the same."""

    defaults = {**Qwen3.defaults, "max_position_embeddings": 128000}

    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(fields if fields.text("model_type").endswith("_text") else text_half(fields))

    def read_rope(self, head_size: int) -> Rope:
        parameters = rope_parameters(self.fields).without("mrope_section")
        return read_rope(self.fields, parameters, head_size, self.fields.number("rope_theta", 5e5))

    def slides(self, layer: int) -> bool:
        return False


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    """The chosen experts' shares add up to 1, whatever `norm_topk_prob` says."""

    defaults = {"max_position_embeddings": 128000, "num_key_value_heads": 16, "num_experts_per_tok": 4}

    def read_experts(
        self, size_field: str, renormalize: bool, chosen_field: str = "num_experts_per_tok"
    ) -> ExpertsConfig:
        return super().read_experts(size_field, True, chosen_field)


class Qwen3VLGGUF(Qwen3GGUF):
    model_type, names_like = "qwen3_vl_text", "qwen3"


class Qwen3VLMoeGGUF(Qwen3MoeGGUF):
    model_type, names_like = "qwen3_vl_moe_text", "qwen3moe"


_FAMILIES = {"qwen3_vl": Qwen3VL, "qwen3_vl_moe": Qwen3VLMoe}
FAMILIES = {name + form: family for name, family in _FAMILIES.items() for form in ("", "_text")}
GGUF_FORMS = {"qwen3vl": Qwen3VLGGUF, "qwen3vlmoe": Qwen3VLMoeGGUF}
