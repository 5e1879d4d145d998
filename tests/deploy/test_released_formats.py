"""A bundle from any release runs, or is refused with the rebuild that makes it run."""

import pytest

from precast.compiler import compile
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import FORMAT_VERSION
from precast.runtime.engine.self_test import replay
from precast.runtime.errors import BundleError
from support.bundles import score
from support.reference import FIXTURES

each_format = pytest.mark.parametrize(
    "path",
    [FIXTURES / f"format-{version + 1}.precast" for version in range(FORMAT_VERSION)],
    ids=lambda path: path.stem,
)


@each_format
def test_old_bundle_gives_its_recorded_bits_or_names_the_rebuild(path):
    Contents(path).verify()
    try:
        bundle = Bundle.open(path)
    except BundleError as error:
        assert f"precast compile {path}" in str(error).replace("'", "")
    else:
        assert replay(bundle, threads=1) == 31


@each_format
def test_rebuilt_bundle_gives_the_recorded_answer(path, tmp_path):
    recorded = Contents(path).manifest.probe
    rebuilt = compile(path, tmp_path / "rebuilt.precast", target="native")
    assert rebuilt.is_file()
    # Later kernels may round differently, and so move an 8-bit activation. Misread weights cost whole units.
    assert score(rebuilt, recorded.tokens) == pytest.approx(recorded.logprobs, abs=0.1)
