"""The layout of a slot, which holds one sequence's recurrent state.

A slot is an array of layers, all float32. A layer holds the convolution's last inputs [taps - 1][channels], oldest
first, and then a matrix of key size by value size for each value head, in the order that a back end likes.
Channels and both sizes are padded to a multiple of 16.
"""

from dataclasses import dataclass

from precast.compiler.weights.quantization.formats import round_up
from precast.models.ops import DeltaState


@dataclass(frozen=True)
class StateLayout(DeltaState):
    @property
    def padded_channels(self) -> int:
        return round_up(self.channels, 16)

    @property
    def history_bytes(self) -> int:
        return 4 * (self.taps - 1) * self.padded_channels

    @property
    def matrix_bytes(self) -> int:
        return 4 * round_up(self.key_size, 16) * round_up(self.value_size, 16)

    @property
    def layer_bytes(self) -> int:
        return self.history_bytes + self.value_heads * self.matrix_bytes

    @property
    def slot_bytes(self) -> int:
        return self.layers * self.layer_bytes
