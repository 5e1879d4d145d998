import functools

import pytest

from support.gpu import PLACES, Gpu


@pytest.fixture(scope="session")
def rebuilt(tiny_bundle, tmp_path_factory):
    """A function that returns the tiny 4-bit bundle, rebuilt for a GPU around the same weights."""
    return functools.cache(lambda gpu: gpu.rebuild(tiny_bundle("q4"), tmp_path_factory.mktemp(gpu.kind) / "tiny"))


@pytest.fixture(scope="module", params=PLACES)
def gpu(request):
    return Gpu.at(request)


@pytest.fixture(scope="module", params=["emulated-cuda"])
def emulated_cuda(request):
    return Gpu.at(request)
