"""What the GGUF forms of models with recurrent layers share."""

from functools import cached_property

from precast.models.gguf import GGUFForm, Vector, logarithm
from precast.models.layers.mamba import MambaConfig


class HybridGGUF(GGUFForm):
    """A file may state a size for each layer, with 0 where a layer has no such part."""

    def size_where_present(self, name: str, default: int | None = None) -> int:
        if name not in self.keys:
            return self.keys.count(name, default)
        size, *others = set(self.keys.per_layer(name, self.layers)) - {0} or {0}
        if others or not 1 <= size < 2**31 or size % 1:
            raise self.keys.refuse(name, "one size, in at least one layer")
        return int(size)

    @cached_property
    def attending(self) -> list[bool]:
        if "attention.head_count_kv" not in self.keys:
            return [True] * self.layers
        return [heads > 0 for heads in self.keys.per_layer("attention.head_count_kv", self.layers)]

    def key_shape(self) -> tuple[int, int]:
        size = self.keys.count("attention.key_length", self.width // self.heads)
        return self.size_where_present("attention.head_count_kv", self.heads), size

    def mlp_size(self) -> int:
        return self.size_where_present("feed_forward_length")


class MambaGGUF(HybridGGUF):
    """A model with Mamba-2 layers."""

    def name_in_layer(self, name: str, layer: int) -> str | None:
        return "ssm_dt.bias" if name.endswith(".dt_bias") else super().name_in_layer(name, layer)

    def restore(self, name: str, values: Vector) -> Vector:
        return logarithm(-values) if name.endswith("A_log") else values

    def mamba_config(self) -> MambaConfig:
        keys = self.keys.section("ssm")
        heads, inner_size = keys.count("time_step_rank"), keys.count("inner_size")
        if inner_size % heads:
            raise keys.refuse("inner_size", f"a multiple of the {heads} heads")
        return MambaConfig(
            heads=heads,
            head_size=inner_size // heads,
            groups=keys.count("group_count"),
            state_size=keys.count("state_size"),
            taps=keys.count("conv_kernel", least=2),
            convolution_bias=any(f"blk.{layer}.ssm_conv1d.bias" in self.tensors for layer in range(self.layers)),
            time_step_limits=(0.0, None),
        )
