"""From the images of a chat to a prompt's tokens, and the tiles that stand behind them."""

import binascii
import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from precast.runtime.bundle.images import ImageProcessing
from precast.runtime.bundle.manifest import Manifest
from precast.runtime.chat.messages import Content, Image, Markup, Message, Seen, Text
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import BundleError, ContextLengthError, RequestError
from precast.runtime.host.recent import Recent
from precast.runtime.request import Tile

MOST_IMAGES = 100
MOST_FILE_BYTES = 2**28
"""Of a file that Python or the command line names."""
LOW_DETAIL_TOKENS = 256
KEPT_BYTES = 2**26
"""Of resized images, so that each turn of a conversation does not decode the earlier ones again."""

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_SEPARATOR = Markup("\n")
_LEFT_OUT = Markup("[Left out: an image that is too old, or could not be opened.]")


class ImageReader:
    """Opens images as one model sees them. It may be shared between threads."""

    def __init__(
        self, processing: ImageProcessing, tokenizer: Tokenizer, context: int, most_tokens: int | None = None
    ) -> None:
        """An image is scaled down to `most_tokens`, where the model takes more than one size."""
        self._processing, self._context = processing.within(most_tokens) if most_tokens else processing, context
        self.marker = processing.marker
        self.markup = (processing.marker, processing.before, processing.token, processing.after)
        """What is written for an image, and so may not come from a message's text."""
        ids = {name: token for token, name in tokenizer.added.items()}
        if processing.token not in ids:
            raise BundleError(f"The bundle's tokenizer has no {processing.token} for images. Compile it again.")
        self._token = ids[processing.token]
        self._recent: Recent[Seen] = Recent(KEPT_BYTES)

    @classmethod
    def of(cls, manifest: Manifest, tokenizer: Tokenizer, context: int, most_tokens: int | None = None) -> Self | None:
        encoder = manifest.components.image_encoder
        return cls(encoder.processing, tokenizer, context, most_tokens) if encoder else None

    def open(self, messages: Sequence[Message], salt: str = "") -> Sequence[Message]:
        """Return messages whose images are `Seen`. Every header is checked before any image is decoded.

        Only the newest question or result can be refused for an image. An older one that fails becomes a note.
        """
        newest = max((at for at, each in enumerate(messages) if each.role in ("user", "tool")), default=0)
        found = [(at, part) for at, each in enumerate(messages) for part in each.content if isinstance(part, Image)]
        if not found:
            return messages
        images = [image for _, image in found]
        needed = [at >= newest and bool(image.kind) for at, image in found]
        if sum(needed) > MOST_IMAGES:
            raise RequestError(f"The number of images is {sum(needed):,}, past the limit of {MOST_IMAGES}.", "messages")

        def excusing(index: int) -> contextlib.suppress:
            return contextlib.suppress(*[] if needed[index] else [RequestError])

        readable = []
        for index in range(max(len(images) - MOST_IMAGES, 0), len(images)):
            name = _name(images[index], index + 1, len(images))
            with excusing(index):
                _pictures().read_header(source := _contents(images[index], name), name)
                readable.append((index, source, name))
        opened: list[Markup] = [_LEFT_OUT] * len(images)
        tokens = 0
        for index, source, name in readable:
            processing = self._processing.within(LOW_DETAIL_TOKENS) if images[index].low_detail else self._processing
            with excusing(index):
                opened[index] = seen = self._open(source, name, processing, salt)
                tokens += sum(tile.tokens for tile in seen.tiles)
            if tokens > self._context:
                raise ContextLengthError(tokens, self._context)
        remaining = iter(opened)
        return [replace(message, content=_with_opened(message.content, remaining)) for message in messages]

    def spell_out(self, prompt: str, shown: Sequence[Seen]) -> str:
        """Replace each marker of a rendered prompt by its image's text, which has one token for each tile."""
        first, *rests = prompt.split(self.marker) if shown else [prompt]
        return first + "".join(image.spelling + rest for image, rest in zip(shown, rests, strict=True))

    def place(self, ids: list[int], shown: Sequence[Seen]) -> tuple[list[int], tuple[Tile, ...]]:
        """Give each tile all of its tokens."""
        tiles = [tile for image in shown for tile in image.tiles]
        if not tiles:
            return ids, ()
        if ids.count(self._token) != len(tiles):
            raise RequestError(
                f"A message spells {self._processing.token}, which stands only for an image.", "messages"
            )
        prompt: list[int] = []
        placed: list[Tile] = []
        for token in ids:
            if token == self._token:
                placed.append(replace(tiles[len(placed)], start=len(prompt)))
            prompt += [token] * (placed[-1].tokens if token == self._token else 1)
        return prompt, tuple(placed)

    def _open(self, source: Any, name: str, processing: ImageProcessing, salt: str) -> Seen:
        # Under a salt, so that no tenant learns by the time it takes what another has sent.
        key = (salt, processing.sizing, hashlib.sha256(source).digest()) if isinstance(source, bytes) else None
        if seen := self._recent.get(key):
            return seen
        rows, whole = _pictures().read_tiles(source, name, processing)
        # Only SmolVLM splits an image, and this is how it labels the parts.
        spelling = "".join(
            "".join(f"{processing.after}<row_{y}_col_{x}>{processing.token}" for x, _ in enumerate(row, 1)) + "\n"
            for y, row in enumerate(rows, 1)
        )
        spelling += "\n" * bool(rows) + processing.before + processing.token + processing.after
        side, parts = processing.token_side, [*(part for row in rows for part in row), whole]
        tiles = tuple(Tile.of(part.tobytes(), part.height // side, part.width // side) for part in parts)
        seen = Seen(self.marker, spelling, tiles)
        if key:
            self._recent.put(key, seen, sum(len(tile.pixels) for tile in tiles))
        return seen


def render_images(render: Callable[..., str], messages: Sequence[Message], **options: Any) -> tuple[str, list[Seen]]:
    """Render messages so that the prompt has each image's marker, and return the images in order.

    A template is given a user's images as parts. Few know of one in any other turn, and some of none at all, so there
    the marker is written into the text.
    """
    images = [part for message in messages for part in message.content if isinstance(part, Seen)]
    if not images:
        return render(messages, **options), images
    for as_parts in ("user", None):
        shown = [each if each.role == as_parts else _with_markers(each) for each in messages]
        with contextlib.suppress(RequestError) if as_parts else contextlib.nullcontext():
            if (text := render(shown, **options)).count(images[0].text) == len(images):
                return text, images
    raise RequestError(
        f"The prompt has {text.count(images[0].text)} of {images[0].text} for {len(images)} images: the chat template "
        "leaves out a message with an image, or a text spells that marker.",
        "messages",
    )


def _with_markers(message: Message) -> Message:
    return replace(
        message, content=tuple(Markup(each.text) if isinstance(each, Seen) else each for each in message.content)
    )


def _pictures() -> ModuleType:
    """Pillow is loaded with the first image, and a runtime that reads only text need not have it."""
    try:
        from precast.runtime.chat import pictures
    except ModuleNotFoundError:
        raise RequestError("Reading images needs Pillow. Install it: pip install pillow", "messages") from None
    return pictures


def _name(image: Image, number: int, count: int) -> str:
    if isinstance(image.source, os.PathLike):
        return os.fsdecode(image.source)
    return f"Image {number} of {count}" if count > 1 else "The image"


def _contents(image: Image, name: str) -> Any:
    """Return a file's bytes, or a Pillow image. Nothing that JSON can hold makes it read a file or a URL."""
    source = image.source
    if isinstance(source, os.PathLike):
        try:
            with Path(source).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                source = file.read(min(size or MOST_FILE_BYTES, MOST_FILE_BYTES) + 1)
        except OSError as error:
            raise RequestError(f"Cannot read {name}: {error.strerror}.", "messages") from None
        if len(source) > MOST_FILE_BYTES:
            raise RequestError(f"{name} is past the limit of {MOST_FILE_BYTES:,} bytes for an image.", "messages")
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, _pictures().Picture):
        return source
    prefix = _DATA_URL.match(source) if isinstance(source, str) else None
    if not isinstance(source, str) or not (prefix or re.fullmatch(r"[\w+/=\s-]{32,}", source[:4096])):
        raise RequestError(
            f"{name} is not inline data. precast fetches no URL, and reads no path or file id for a client. "
            "Send the image itself, as in data:image/png;base64,...",
            "messages",
        )
    try:
        digits = source[prefix.end() if prefix else 0 :].encode("ascii").translate(_TO_STANDARD, b" \t\r\n=")
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise RequestError(f"{name} is not valid base64.", "messages") from None


def _with_opened(content: Content, opened: Iterator[Markup]) -> Content:
    """Templates put nothing between an image and the parts beside it, so the newlines that joined them go."""
    parts: list[Text | Markup] = []
    for at, part in enumerate(content):
        if part != _SEPARATOR or not any(isinstance(each, Image) for each in content[max(at - 1, 0) : at + 2]):
            parts.append(next(opened) if isinstance(part, Image) else part)
    return tuple(parts)
