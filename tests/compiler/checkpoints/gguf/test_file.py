"""Reading the container: every type, split files, and files that are damaged."""

import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.formats import Packing
from precast.compiler.weights.quantization.packing import pack
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError
from support.conversions import CONVERTED as FIXTURES
from support.decoding import decode_matrix
from support.gguf_files import CONVERTED, EXACT, Type, decoded_weights, llama, random_tensor, refusal, write_gguf

SEEDED = settings(max_examples=400, derandomize=True, deadline=None, database=None)
QUERIES = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle one.gguf"


def assert_holds(checkpoint, tensors):
    expected = decoded_weights(tensors)
    assert checkpoint.tensors.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(checkpoint.read(name).astype(np.float32), values, name)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *EXACT, *CONVERTED])
def test_type_is_read_as_the_gguf_package_decodes_it(path, kind):
    keys, tensors = llama(width=256)
    tensors["blk.0.attn_q.weight"] = random_tensor(np.random.default_rng(1), (256, 256), kind)
    checkpoint, expected = open_checkpoint(write_gguf(path, keys, tensors)), decoded_weights(tensors)[QUERIES]
    assert_holds(checkpoint, tensors)
    for rows in (slice(5, 6), slice(30, 101), slice(250, 300), slice(7, 7)):
        np.testing.assert_array_equal(checkpoint.read(QUERIES, rows).astype(np.float32), expected[rows])
    stored = checkpoint.tensors[QUERIES]
    assert (stored.read_codes is not None) == (kind in EXACT)
    if stored.read_codes:
        packed = pack(stored.read_codes(slice(30, 101)))
        np.testing.assert_array_equal(decode_matrix(packed, Packing(stored.format, 71, 256)), expected[30:101])


@pytest.mark.parametrize("kind", sorted({kind.name for kind in Type} - {"F32", "F16", "BF16", *EXACT, *CONVERTED}))
def test_every_other_type_is_refused_by_name(path, kind):
    keys, tensors = llama()
    tensors["blk.0.ffn_up.weight"] = np.zeros((32, gguf.GGML_QUANT_SIZES[Type[kind]][1]), np.uint8), Type[kind]
    assert f"stores 'blk.0.ffn_up.weight' as {kind}, which cannot be read" in refusal(write_gguf(path, keys, tensors))


@pytest.mark.parametrize(("number", "name"), [(31, "Q4_0_4_4"), (43, "F8_E4M3"), (900, "the unknown type 900")])
def test_type_that_the_package_does_not_list_is_named(path, number, name):
    path.write_bytes(header(tensors=1) + text(b"w") + struct.pack("<IQIQ", 1, 32, number, 0))
    assert f"as {name}, which cannot be read" in refusal(path)


def test_nvfp4_takes_the_scale_of_its_whole_matrix(path):
    keys, tensors = llama(["NVFP4"], width=64)
    scales = {f"blk.0.attn_q.{name}": (np.float32([0.25]), Type.F32) for name in ("scale", "input_scale")}
    checkpoint = open_checkpoint(write_gguf(path, keys, tensors | scales))
    np.testing.assert_array_equal(checkpoint.read(QUERIES), decoded_weights(tensors)[QUERIES] / 4)


def test_file_is_known_without_its_suffix_and_with_any_alignment(tmp_path):
    keys, tensors = llama()
    assert_holds(
        open_checkpoint(write_gguf(tmp_path / "sha256-1f", keys | {"general.alignment": 512}, tensors)), tensors
    )


@pytest.mark.parametrize("options", [{}, {"small_first_shard": True}])
def test_split_model_is_read_whole_from_any_part_and_through_links(tmp_path, options):
    keys, tensors = llama(["Q8_0", "F16"])
    write_gguf(tmp_path / "blobs" / "tiny-Q8_0.gguf", keys, tensors, split_max_tensors=4, **options)
    for number, part in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (tmp_path / part.name).symlink_to(part.rename(part.with_name(str(number))))
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) >= 3
    for part in parts:
        assert open_checkpoint(part).name == "tiny-Q8_0"
        assert_holds(open_checkpoint(part), tensors)


def test_missing_renamed_and_foreign_parts_are_named(tmp_path):
    first = write_gguf(tmp_path / "tiny.gguf", *llama(), split_max_tensors=4)
    second, third = (tmp_path / f"tiny-0000{number}-of-00003.gguf" for number in (2, 3))
    second.rename(tmp_path / "kept.gguf")
    assert f"lacks {second.name}. Download" in refusal(first)
    assert "is part 2 of 3 of a model" in refusal(tmp_path / "kept.gguf")
    second.symlink_to("nowhere")
    assert f"{second} is a link to nowhere" in refusal(first)
    second.unlink()
    second.write_bytes(third.read_bytes())
    assert f"{second} is part 3 of 3" in refusal(first)
    other = write_gguf(tmp_path / "other" / "tiny.gguf", *llama(layers=2), split_max_tensors=7)
    other.with_name(second.name).replace(second)
    assert "are not of one model" in refusal(first)


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(data):
    return struct.pack("<Q", len(data)) + data


def one_list(kind, count):
    return header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, kind, count)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (header(tensors=2**63), f"it claims {2**63:,} tensors"),
        (header(keys=10**8), "it claims 100,000,000 keys"),
        (header(keys=1) + struct.pack("<Q", 10**9), "it claims 1,000,000,000 bytes for a name"),
        (header(keys=1) + text(b"k") + struct.pack("<IQ", 8, 10**9), "it claims 1,000,000,045 bytes"),
        (one_list(8, 10**8), "it claims 100,000,000 items in a list"),
        (one_list(0, 10**9), "it claims 1,000,000,000 items in a list"),
        (one_list(9, 1), "a value has the type 9"),
        (header(tensors=1) + text(b"w") + struct.pack("<I", 2**31), "dimensions for 'w'"),
        (header(tensors=1) + text(b"w") + struct.pack("<IQQIQ", 2, 2**62, 2**62, 0, 0), "is truncated or damaged"),
        (header(tensors=1) + text(b"w") + struct.pack("<IQIQ", 1, 33, 2, 0), "not a whole number of Q4_0 blocks"),
        (header(tensors=2) + b"".join(text(n) + struct.pack("<IQIQ", 1, 32, 0, 0) for n in (b"a", b"b")), "overlaps"),
        (header(version=1), "GGUF version 1"),
        (header(version=3 << 24), "big-endian"),
        (b"<!DOCTYPE html>", "is not a GGUF file: it starts with b'<!DOCTYP'"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_header_is_refused_in_little_memory_even_in_a_file_large_enough_for_it(path, start, cause):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(2 * 10**9)
    refusal(path)  # So that the imports are not counted.
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("mutated") / "mutated.gguf"


@SEEDED
@given(st.data())
def test_truncated_file_is_refused_with_its_size(scratch, data):
    whole = (FIXTURES / "llama.gguf").read_bytes()
    # The last tensor is followed by padding, which nothing needs.
    kept = data.draw(st.integers(0, 64) | st.integers(0, len(whole) - 32))
    scratch.write_bytes(whole[:kept])
    assert f"is truncated or damaged: it has {kept:,} bytes" in refusal(scratch)


@pytest.fixture(scope="module")
def originals():
    """Each fixture's bytes, and where its values and tensor descriptions lie, which random offsets seldom hit."""
    found = []
    for path in sorted(FIXTURES.glob("*.gguf")):
        reader = gguf.GGUFReader(path)
        fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:6])]
        ends = (field.offset + sum(part.nbytes for part in field.parts[:n]) for field in fields for n in range(2, 6))
        found.append((path.read_bytes(), sorted(set(ends)), reader.data_offset))
    return found


@SEEDED
@given(st.data())
def test_mutated_header_is_refused_or_gives_a_model_that_can_be_read(scratch, originals, data):
    whole, places, end = originals[data.draw(st.integers(0, len(originals) - 1))]
    mutated = bytearray(whole)
    extremes = st.sampled_from([bytes(4), b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\x40", b"\x01"])
    edit = st.tuples(st.sampled_from(places) | st.integers(0, end), extremes | st.binary(min_size=1, max_size=4))
    for offset, replacement in data.draw(st.lists(edit, min_size=1, max_size=2)):
        mutated[offset : offset + len(replacement)] = replacement
    scratch.write_bytes(mutated)
    with suppress(CompileError):
        checkpoint = open_checkpoint(scratch)
        for name, stored in checkpoint.tensors.items():
            assert checkpoint.read(name).shape == stored.shape
        assert max(Tokenizer(checkpoint.tokenizer_json).encode("It is 1 café.")) < checkpoint.config["vocab_size"]
