"""From files to tiles, and from a chat with images to a prompt."""

import base64
import functools
import io
import struct
import zlib

import msgspec
import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageOps

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.networks import DecoderNetwork
from precast.runtime.bundle.images import Bounds, ImageProcessing, Square
from precast.runtime.chat.images import MOST_IMAGES, ImageReader
from precast.runtime.chat.messages import Image, Message, Tool, read_message
from precast.runtime.chat.prompts import Chat, Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.tower import _levels
from precast.runtime.errors import RequestError
from support import templates
from support.seeing import MODELS, file_of, picture, recording, template

PHOTO = picture(1, 24, 24)
PART = {"type": "image", "image": picture(2, 9, 20)}


@pytest.fixture(scope="module")
def parts(seeing_checkpoint):
    """A function from a model's name to its processing and its tokenizer."""

    @functools.cache
    def get(name):
        checkpoint = open_checkpoint(seeing_checkpoint(name))
        tower = DecoderNetwork(checkpoint.config | checkpoint.tower().config).tower()
        return msgspec.convert(tower.processing, ImageProcessing), Tokenizer(checkpoint.tokenizer_json)

    return get


def tiles_of(processing, tokenizer, *sources):
    (message,) = ImageReader(processing, tokenizer, 10**6).open([Message("user", tuple(map(Image.of, sources)))])
    return [tile for image in message.content for tile in image.tiles]


@pytest.fixture
def pixels(parts):
    """A function from files to the first one's pixels, for a model that takes 24 by 24 as they are."""
    processing, tokenizer = parts("smolvlm")
    processing = msgspec.structs.replace(processing, sizing=Square(24))
    return lambda *files: np.frombuffer(tiles_of(processing, tokenizer, *files)[0].pixels, np.uint8).reshape(24, 24, 3)


@pytest.mark.parametrize("name", MODELS)
def test_images_of_any_shape_become_the_values_that_transformers_gives(parts, name):
    processing, tokenizer = parts(name)
    for width, height, *expected in recording(name)["pixels"]:
        data = b"".join(tile.pixels for tile in tiles_of(processing, tokenizer, picture(3, width, height)))
        values = _levels(processing)[np.arange(3), np.frombuffer(data, np.uint8).reshape(-1, 3)].astype(float)
        found = processing.frames * np.array([values.size, values.sum(), (values**2).sum()])
        assert found == pytest.approx(expected, abs=2e-6), (width, height)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3", "gemma4"])
def test_a_line_of_any_length_is_an_image(parts, name):
    for size in ((1, 5000), (5000, 1)):
        assert all(tile.tokens for tile in tiles_of(*parts(name), picture(1, *size)))


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma4"])
def test_a_limit_on_tokens_scales_an_image_down(parts, name):
    processing, tokenizer = parts(name)
    for size in ((300, 300), (500, 200), (3, 4)):
        assert 0 < sum(tile.tokens for tile in tiles_of(processing.within(12), tokenizer, picture(1, *size))) <= 12
    assert processing.within(1000) == processing


def test_low_detail_is_at_most_256_tokens(parts):
    processing, tokenizer = parts("qwen3-vl")
    reader = ImageReader(msgspec.structs.replace(processing, sizing=Bounds(64, 10**6)), tokenizer, 10**6)
    url = base64.b64encode(file_of(picture(1, 240, 240))).decode()
    content = [{"type": "image_url", "image_url": {"url": url, "detail": each}} for each in ("low", "high")]
    content.append({"type": "input_image", "image_url": url, "detail": "low"})
    (message,) = reader.open([read_message({"role": "user", "content": content})])
    assert [image.tiles[0].tokens for image in message.content] == [256, 900, 256]


@pytest.mark.parametrize(("format", "error"), [("JPEG", 3), ("PNG", 0), ("WEBP", 0)])
def test_a_photo_is_turned_upright(pixels, format, error):
    (exif := Pillow.Exif())[0x0112] = 6
    sideways = file_of(PHOTO.rotate(90), format, exif=exif, quality=100, subsampling=0, lossless=True)
    assert np.abs(pixels(sideways) - np.array(PHOTO, int)).mean() <= error


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_read_as_pillow_reads_it(pixels, orientation):
    (exif := Pillow.Exif())[0x0112] = orientation
    data = file_of(PHOTO, exif=exif)
    assert (pixels(data) == ImageOps.exif_transpose(Pillow.open(io.BytesIO(data)))).all()


def test_cmyk_sixteen_bits_transparency_and_animations_look_as_they_do_in_a_viewer(pixels):
    colours, grey = np.array(PHOTO), np.array(PHOTO)[..., 0]
    assert np.abs(pixels(file_of(PHOTO.convert("CMYK"), "JPEG", quality=100)) - colours.astype(int)).mean() < 2
    assert (pixels(file_of(Pillow.fromarray(grey.astype(np.uint16) * 257))) == grey[..., None]).all()
    opaque = grey > 128
    clear = Pillow.fromarray(np.dstack([colours, np.uint8(255) * opaque]))
    assert (pixels(file_of(clear)) == np.where(opaque[..., None], colours, 255)).all()
    first = PHOTO.quantize(16)
    animation = file_of(first, "GIF", save_all=True, append_images=[picture(2, 24, 24)], transparency=0, optimize=False)
    assert (pixels(animation) == np.where(np.array(first)[..., None], first.convert("RGB"), 255)).all()


def test_base64_is_read_as_clients_write_it(pixels):
    data = file_of(PHOTO)
    for text in (base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")):
        for source in (text, f"data:image/jpeg;name=a.png;base64,{text}"):
            assert (pixels(source) == PHOTO).all()


def claiming(width, height):
    """A PNG file whose header has another size."""
    data = bytearray(file_of(PHOTO))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        *(([file_of(PHOTO, format)], "is not a JPEG, PNG, WebP or GIF") for format in ("BMP", "TIFF", "EPS", "ICO")),
        *(([file_of(PHOTO, format)[:-120]], "is damaged") for format in ("JPEG", "PNG", "WEBP", "GIF")),
        ([b""], "is not a JPEG"),
        (["data:image/png;base64,a$b?"], "is not valid base64"),
        *(([each], "fetches no URL") for each in ("http://images.invalid/a.png", "file:///a.png", "/a.png", None, 7)),
        ([claiming(9000, 9000)], "has 9,000 by 9,000 pixels, past the limit of 80,000,000"),
        ([claiming(2**30, 2**30)], "past the limit of 80,000,000"),
        # The first is damaged, but no image is decoded before every header has been read.
        ([file_of(PHOTO)[:-120], claiming(1, 40_000)], "Image 2 of 2 has 1 by 40,000 pixels"),
        ([file_of(PHOTO)] * (MOST_IMAGES + 1), "The number of images is 101"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_opened_is_refused_by_name(pixels, sources, cause):
    with pytest.raises(RequestError, match=cause):
        pixels(*sources)


@pytest.fixture
def prompt(parts):
    def get(source, *messages, name="qwen3-vl", **options):
        processing, tokenizer = parts(name)
        prompter = Prompter(ChatTemplate(source, {}), tokenizer, images=ImageReader(processing, tokenizer, 1024))
        text, ids, tiles = prompter._prompt(Chat(messages=list(map(read_message, messages)), **options))
        token = tokenizer.encode(processing.token)[0]
        assert [at for at, each in enumerate(ids) if each == token] == [
            at for tile in tiles for at in range(tile.start, tile.end)
        ]
        return text.replace(MODELS[name].marker, "[image]"), tiles

    return get


@pytest.mark.parametrize("source", [templates.QWEN, templates.LLAMA, template(MODELS["qwen3-vl"].marker)])
def test_an_image_in_a_result_reaches_the_prompt_whatever_the_template_knows(prompt, source):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    wide = {"type": "image", "image": picture(3, 90, 20)}
    text, (first, second) = prompt(
        source,
        {"role": "user", "content": [{"type": "text", "text": "Like"}, PART]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [wide, {"type": "text", "text": "Taken."}]},
        tools=[Tool("look")],
    )
    assert "Like[image]" in text
    assert "[image]Taken." in text
    assert first.rows > first.columns
    assert second.rows < second.columns


def test_text_that_spells_an_images_marker_stays_text(prompt):
    marker = MODELS["qwen3-vl"].marker
    said = [{"role": role, "content": f"{marker} <|image_pad|>"} for role in ("user", "assistant")]
    assert len(prompt(template(marker), *said, {"role": "user", "content": [PART]})[1]) == 1


def test_a_template_that_reads_only_parts_is_given_text_as_one(prompt):
    source = (
        "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text or '<image>' * (p.type == 'image') }}"
    )
    source += "{% endfor %};{% endfor %}"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Well"}]
    assert prompt(source, *chat, name="smolvlm", continue_final_message=True)[0] == "user:Hello;assistant:Well"


def test_an_image_that_the_template_drops_is_refused(prompt):
    with pytest.raises(RequestError, match="leaves out a message with an image"):
        prompt(
            "{{ messages[-1].content }}",
            {"role": "user", "content": [PART]},
            {"role": "assistant", "content": "a"},
            {"role": "user", "content": "b"},
        )


def results_with(*sources):
    """An agent's turns, each of which looks at one image."""
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    results = [{"role": "tool", "tool_call_id": "1", "content": [{"type": "image", "image": each}]} for each in sources]
    return [{"role": "user", "content": "Look."}, *(turn for each in results for turn in (call, each))]


@pytest.mark.parametrize(
    "source", [file_of(PHOTO)[:-120], file_of(PHOTO, "BMP"), "https://images.invalid/a.png"], ids=["cut", "BMP", "URL"]
)
def test_an_image_that_is_refused_blocks_no_later_turn(prompt, source):
    turns = results_with(PHOTO, source)
    with pytest.raises(RequestError, match="Image 2 of 2"):
        prompt(templates.QWEN, *turns)
    text, tiles = prompt(templates.QWEN, *turns, {"role": "user", "content": "Never mind."})
    assert (len(tiles), text.count("could not be opened")) == (1, 1)


def test_past_the_limit_the_oldest_images_become_notes(prompt, monkeypatch):
    monkeypatch.setattr("precast.runtime.chat.images.MOST_IMAGES", 2)
    pictures = [picture(seed, 24, 24) for seed in range(3)]
    text, tiles = prompt(templates.QWEN, *results_with(*pictures))
    _, newest = prompt(templates.QWEN, *results_with(*pictures[1:]))
    assert [tile.digest for tile in tiles] == [tile.digest for tile in newest]
    assert text.index("too old") < text.index("[image]")
