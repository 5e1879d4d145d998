"""Opening an image file, and cutting it into tiles as transformers' Pillow processors do. Only this needs Pillow."""

import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import assert_never

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from precast.runtime.bundle.images import Bounds, Budget, ImageProcessing, Square, Tiles
from precast.runtime.errors import RequestError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
MOST_PIXELS = 80_000_000
LONGEST_SIDE = 32_768
_LONGEST_TILED_SIDE = 4096
_LIMITS = f"the limit of {MOST_PIXELS:,} pixels, and {LONGEST_SIDE:,} along a side. Send a smaller copy."

_LARGE_PIXELS = 2**24
_large_turn = threading.Lock()
"""Large images are decoded one at a time: a small file can take a gigabyte."""
_UPRIGHT = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
"""By EXIF's orientation."""

Picture = Image.Image
Size = tuple[int, int]
"""A width and a height."""

# Such an image is refused, by a lower limit than Pillow's.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise RequestError(f"{name} is not a JPEG, PNG, WebP or GIF file, or is damaged.", "messages") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"{name} is past {_LIMITS}", "messages") from None
    except Exception as error:
        # Pillow's decoders raise errors of many kinds.
        raise RequestError(f"{name} is damaged: {error!s:.100}.", "messages") from None


def read_header(source: bytes | Picture, name: str) -> Picture:
    """Open an image without decoding it, and refuse one that is too large."""
    with _reading(name):
        image = source if isinstance(source, Picture) else Image.open(io.BytesIO(source), formats=FORMATS)
    if not image.width * image.height:
        raise RequestError(f"{name} has no pixels.", "messages")
    if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
        raise RequestError(f"{name} has {image.width:,} by {image.height:,} pixels, past {_LIMITS}", "messages")
    return image


def read_tiles(source: bytes | Picture, name: str, processing: ImageProcessing) -> tuple[list[list[Picture]], Picture]:
    """Return the rows of tiles that show parts of an image, if it is split, and the tile that shows all of it."""
    image = read_header(source, name)
    with _large_turn if image.width * image.height > _LARGE_PIXELS else nullcontext():
        return _cut(_decode(image, name), processing)


def _decode(image: Picture, name: str) -> Picture:
    """Return an image, or an animation's first frame, upright and in RGB. What is transparent lies on white."""
    with _reading(name):
        image.load()
        # Not by `exif_transpose`, which writes all the tags anew, and so fails on a sound photo with one odd tag.
        turn = None
        with suppress(Exception):
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        image = image if turn is None else image.transpose(turn)
        if image.mode.startswith("I;16"):
            # Pillow would clip these at 255, where it takes the high byte of colours.
            levels, clear = np.asarray(image), image.info.get("transparency", -1)
            image = Image.fromarray(np.where(levels == clear, np.uint8(255), (levels >> 8).astype(np.uint8)))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _cut(image: Picture, processing: ImageProcessing) -> tuple[list[list[Picture]], Picture]:
    def resized(size: Size) -> Picture:
        return image.resize(size, Image.Resampling(processing.resample))

    def seen(tile: Picture, left: int = 0, top: int = 0) -> Picture:
        whole = side - side % processing.token_side
        return tile.crop((left, top, left + whole, top + whole))

    match processing.sizing:
        case Tiles(side, longest_side, split):
            image = resized(_with_longest_side(image.size, longest_side))
            if split:
                image = resized(_in_whole_tiles(image.size, side))
            tops = range(0, image.height, side) if split and max(image.size) > side else ()
            parts = [[seen(image, left, top) for left in range(0, image.width, side)] for top in tops]
            return parts, seen(resized((side, side)))
        case Square(side):
            return [], seen(resized((side, side)))
        case Bounds() as bounds:
            return [], resized(_within(image.size, bounds, processing.token_side))
        case Budget(tokens):
            return [], resized(_filling(image.size, tokens, processing.token_side))
        case other:
            assert_never(other)


# Each of these rounds where transformers does, since a pixel more or less can change the number of tokens.


def _shorter_side(size: Size, longer: int) -> int:
    ratio = size[0] / size[1]
    return int(longer / ratio) if size[0] >= size[1] else int(longer * ratio)


def _oriented(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


def _with_longest_side(size: Size, longest: int) -> Size:
    shorter = _shorter_side(size, longest)
    size = _oriented(size, longest, max(shorter + shorter % 2, 1))
    if max(size) <= _LONGEST_TILED_SIDE:
        return size
    return _oriented(size, _LONGEST_TILED_SIDE, max(_shorter_side(size, _LONGEST_TILED_SIDE), 1))


def _in_whole_tiles(size: Size, side: int) -> Size:
    longer = math.ceil(max(size) / side) * side
    return _oriented(size, longer, max(math.ceil(_shorter_side(size, longer) / side), 1) * side)


def _within(size: Size, bounds: Bounds, unit: int) -> Size:
    """transformers refuses a side that is over 200 times the other. Its arithmetic serves there too."""
    width, height = (round(side / unit) * unit for side in size)
    if width * height > bounds.most_pixels:
        shrink = math.sqrt(size[0] * size[1] / bounds.most_pixels)
        width, height = (max(math.floor(side / shrink / unit), 1) * unit for side in size)
    elif width * height < bounds.least_pixels:
        growth = math.sqrt(bounds.least_pixels / (size[0] * size[1]))
        width, height = (math.ceil(side * growth / unit) * unit for side in size)
    return width, height


def _filling(size: Size, tokens: int, unit: int) -> Size:
    growth = math.sqrt(tokens * unit**2 / (size[0] * size[1]))
    width, height = (math.floor(growth * side / unit) * unit for side in size)
    if width and height:
        return width, height
    return _oriented(size, min(max(size) // min(size), tokens) * unit, unit)
