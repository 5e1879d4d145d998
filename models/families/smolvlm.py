"""The text half of SmolVLM and Idefics3, which is a Llama."""

from precast.models.config import ConfigFields
from precast.models.families.llama import Llama, text_half


class SmolVLM(Llama):
    skipped_fields = (
        r"perceiver_config|pixel_shuffle_factor|scale_factor|vocab_size|neftune_noise_alpha"
        # Its configs spell out every default of an older transformers.
        r"|add_cross_attention|is_(encoder_)?decoder|return_dict_in_generate|tf_legacy_loss|tie_encoder_decoder"
    )

    def __init__(self, fields: ConfigFields) -> None:
        super().__init__(text_half(fields, tied=False))
        self.fields.choice("model_type", ("llama",), "llama")
        for name in ("use_resampler", "qk_layer_norms"):
            if self.fields.flag(name, False):
                raise self.fields.refuse(name, "false")


FAMILIES = {"idefics3": SmolVLM, "smolvlm": SmolVLM}
