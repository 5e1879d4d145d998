"""The layout of a cache page.

A page is an array [layer][KV head] of slabs, and a slab holds one head of 16 positions:

    keys[dimension][16 positions], so that a vector spans the positions
    values[16 positions][dimension]
    for q8, key scales and value scales, each float32[group of 32 dimensions][16 positions]

Dimensions are padded with zeros to a multiple of 16. A latent slab has no values or value scales, since the last
dimensions of its keys serve as values.
"""

from dataclasses import dataclass

from precast.compiler.weights.quantization.formats import GROUP, LINE, round_up
from precast.runtime.bundle.manifest import KVType

PAGE_TOKENS = 16

_ELEMENTS = {"f32": ("float32", 4), "f16": ("float16", 2), "bf16": ("bfloat16", 2), "q8": ("int8", 1)}


@dataclass(frozen=True)
class PageLayout:
    dtype: KVType
    layers: int
    heads: int
    head_size: int
    latent: int = 0

    @property
    def element(self) -> str:
        return _ELEMENTS[self.dtype][0]

    @property
    def element_bytes(self) -> int:
        return _ELEMENTS[self.dtype][1]

    @property
    def padded_size(self) -> int:
        return round_up(self.head_size, 16)

    @property
    def sides(self) -> int:
        """Keys and values, or keys alone."""
        return 1 if self.latent else 2

    @property
    def half_bytes(self) -> int:
        """The size of a slab's keys, and of its values."""
        return PAGE_TOKENS * self.padded_size * self.element_bytes

    @property
    def scale_groups(self) -> int:
        return round_up(self.head_size, GROUP) // GROUP if self.dtype == "q8" else 0

    @property
    def slab_bytes(self) -> int:
        return self.sides * (self.half_bytes + 4 * PAGE_TOKENS * self.scale_groups)

    @property
    def page_bytes(self) -> int:
        # An odd number of lines, or one head's slabs would all fall in the same few sets of a processor's cache.
        return self.layers * self.heads * self.slab_bytes | LINE
