"""Whatever is done to a bundle, it is either refused with a `PrecastError` or still runs."""

import json
import shutil
from contextlib import suppress

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from precast.cli.main import main
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.writing import pack
from precast.runtime.errors import PrecastError
from support.bundles import score

PROMPT = range(3, 43)
SEEDED = settings(max_examples=200, derandomize=True, deadline=None, database=None)

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["../x", 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module", autouse=True)
def no_rebuilds():
    """Each change of a version would otherwise cost a compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("precast.runtime.bundle.bundle.has_compiler", lambda: False)
        yield


@pytest.fixture(scope="module")
def original(tiny_bundle):
    return tiny_bundle(), score(tiny_bundle(), PROMPT)


@pytest.fixture(scope="module")
def folder(original, tmp_path_factory):
    return shutil.copytree(original[0], tmp_path_factory.mktemp("mutated") / "bundle")


@pytest.fixture(scope="module")
def archive(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("mutated") / "tiny.precast"
    pack(original[0], path)
    return path, path.read_bytes()


def replace_file(path, data):
    """Write a new file, as the old one may still be mapped."""
    path.unlink()
    path.write_bytes(data)


def use(path):
    """Try every way of opening a bundle. Return whether it passed its check, and its logprobs if it ran."""
    for command in ("inspect", "check"):
        result = CliRunner().invoke(main, [command, str(path)], catch_exceptions=False)
        assert result.exit_code in (0, 1)
    with suppress(PrecastError):
        return result.exit_code == 0, score(path, PROMPT)
    return False, None


def mutate(data, node):
    """Change, drop or repeat one value, at any depth."""
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    value = node[key]
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 5)):
        mutate(data, value)
    elif not data.draw(st.integers(0, 5)):
        del node[key]
    elif type(value) is int:
        node[key] = data.draw(st.sampled_from([0, -value, value - 1, value + 1, value * 64]) | JSON)
    elif isinstance(value, list):
        node[key] = data.draw(st.sampled_from([value * 2, value[::-1], value[1:]]) | JSON)
    else:
        node[key] = data.draw(JSON)


@SEEDED
@given(data=st.data())
def test_mutated_manifest_is_refused_or_gives_the_same_bits(original, folder, data):
    manifest = json.loads((original[0] / "manifest.json").read_bytes())
    for _ in range(data.draw(st.integers(1, 2))):
        mutate(data, manifest)
    replace_file(folder / "manifest.json", json.dumps(manifest).encode())
    assert use(folder)[1] in (None, original[1])


@SEEDED
@given(data=st.data())
def test_mutated_archive_fails_its_check_or_gives_the_same_bits(original, archive, data):
    path, sound = archive
    # Aim at each member's header and first bytes, which are a small share of the file.
    starts = [sound.index(name.encode() + b"\0" * 50) for name in Contents(original[0]).files]
    near_a_start = st.builds(int.__add__, st.sampled_from(starts), st.integers(0, 160) | st.integers(512, 2000))
    offset = data.draw(near_a_start | st.integers(0, len(sound)))
    written = data.draw(st.binary(max_size=8))
    dropped = data.draw(st.sampled_from([len(written)] * 4 + [0, 512, len(sound)]))
    replace_file(path, sound[:offset] + written + sound[offset + dropped :])
    passed, logprobs = use(path)
    assert not passed or logprobs == original[1]
