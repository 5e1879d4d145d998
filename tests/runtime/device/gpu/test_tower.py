"""The device memory that images take."""

from unittest import mock

import numpy as np
import pytest

from precast.compiler.targets import resolve_target
from precast.runtime.device.gpu.device import Device
from precast.runtime.device.gpu.tower import GpuTower

PAGE_BYTES, LARGEST = 256, 200


@pytest.fixture
def device(emulated_cuda):
    return Device(resolve_target(emulated_cuda.target), 0)


@pytest.mark.parametrize("sizes", [[LARGEST] * 50, range(1, LARGEST + 1)], ids=["same", "growing"])
def test_memory_is_bounded_by_the_largest_tile_however_many_come(device, sizes):
    bundle = mock.Mock(**{"manifest.components.image_encoder.page_bytes": PAGE_BYTES})
    tower, before = GpuTower(bundle, mock.Mock(), device, []), device.free_memory()
    for size in sizes:
        values = np.full((size, PAGE_BYTES), size, np.uint8)
        assert tower.pool(size).shape == values.shape
        assert np.array_equal(tower.place("hidden", values).read(), values)
    assert before - device.free_memory() < 4 * (2 * LARGEST * PAGE_BYTES)
