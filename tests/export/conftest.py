import pytest

from precast.runtime import Model
from support.exports import exported


@pytest.fixture(scope="session")
def bundle(tiny_bundle):
    return tiny_bundle()


@pytest.fixture(scope="session")
def usual_bundle(tiny_bundle):
    """With the cache that quantized weights get by default."""
    return tiny_bundle("q8", "q12")


@pytest.fixture(scope="session")
def folder(bundle):
    return exported(bundle)


@pytest.fixture(scope="module")
def model(bundle):
    with Model(bundle, threads=1) as model:
        yield model
