"""The manifest's description of an image encoder."""

import math
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace


class Tiles(Struct, frozen=True, tag="tiles"):
    """Scale to a longest side. With `split`, cut that into square tiles. A last tile shows the whole."""

    side: int
    longest_side: int
    split: bool


class Square(Struct, frozen=True, tag="square"):
    side: int


class Bounds(Struct, frozen=True, tag="bounds"):
    """Keep an image's size, to the nearest token, unless its area is outside these."""

    least_pixels: int
    most_pixels: int


class Budget(Struct, frozen=True, tag="budget"):
    """Scale, up or down, to nearly so many tokens."""

    tokens: int


class ImageProcessing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How an image becomes tiles, a prompt's tokens and the encoder's input."""

    sizing: Tiles | Square | Bounds | Budget
    resample: int
    """Pillow's number for the filter."""
    rescale: float
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    patch: int
    """Pixels along a patch."""
    merge: int
    """Patches along a token."""
    frames: int = 1
    """How often each channel of a patch is repeated, for an encoder that also takes video."""
    channels_last: bool = False
    table: Literal["grid", "stacked", "paired"]
    """Of positions: a square that is stretched over the tile, or rows for x and for y, in halves or in turn."""
    table_side: int
    marker: str
    """What a chat template writes for an image. That becomes `before`, a run of `token`, and `after`."""
    token: str
    before: str
    after: str
    step_token: int | None = None
    """The id that `step` is given in place of `token`."""

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    @property
    def patch_values(self) -> int:
        return 3 * self.frames * self.patch**2

    @property
    def taps(self) -> int:
        """The rows of the table that make one position."""
        return 4 if self.table == "grid" else 2

    def within(self, tokens: int) -> Self:
        """Return a processing that gives an image at most so many tokens, or else as few as it can."""
        sizing, pixels = self.sizing, tokens * self.token_side**2
        match sizing:
            case Tiles(side, longest_side):
                # Beside the parts, there is a tile for the whole.
                across = max(math.isqrt(max(tokens // (side // self.token_side) ** 2 - 1, 0)), 1)
                sizing = replace(sizing, longest_side=min(longest_side, across * side))
            case Bounds(least, most) if pixels < most:
                # Scaling up rounds up too, so it must aim well below the limit.
                sizing = Bounds(max(min(least, pixels // 4), 1), pixels)
            case Budget(most):
                sizing = Budget(min(most, tokens))
        return replace(self, sizing=sizing)


class ImageEncoder(Struct, frozen=True, kw_only=True):
    """A vision tower, which gives the decoder features in place of some tokens' embeddings."""

    processing: ImageProcessing
    hidden_size: int
    functions: dict[str, tuple[str, ...]]
    """As a `Component` has them: `image_stage0` and so on, and `image_output0` and so on."""
    stages: int
    outputs: tuple[int, ...]
    """The stage after which each output function runs. Their results lie side by side in a token's features."""
    page_tokens: int
    page_bytes: int
    step_patches: int
    """The most that one call takes."""
    uncut_tokens: int
    """Where an image's tokens see each other in the decoder, and so must run in one step: the most that it has."""
