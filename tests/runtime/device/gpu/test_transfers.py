"""Copies and waits, on stand-in devices that run their queue as late as they may."""

import numpy as np
import pytest

from precast.compiler.targets import resolve_target
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.device.gpu import device as devices
from precast.runtime.device.gpu.transfers import Inputs, fetch
from precast.runtime.device.program import open_program
from precast.runtime.engine.executor import Executor
from support import emulator


@pytest.fixture
def device(gpu):
    return devices.Device(resolve_target(gpu.target), 0)


def sent_without_a_wait(device, count):
    inputs, kept = Inputs(device, {"a": 12, "b": 100}), device.allocate((count, 2), "float32")
    for number in range(count):
        places = inputs.send({"a": np.arange(3, dtype=np.int32), "b": np.full((1, 2), number, np.float32)})
        kept[number : number + 1].write(places["b"])
    return kept.read()[:, 1].tolist()


def test_every_one_of_many_copies_arrives_though_nothing_is_read_back(device):
    assert sent_without_a_wait(device, 200) == list(range(200))


@pytest.mark.parametrize("gpu", ["emulated-metal"], indirect=True)
def test_the_metal_stand_in_overwrites_a_staged_copy_as_tvms_runtime_does(device, monkeypatch):
    device.wait()
    monkeypatch.setattr(devices, "_STAGING_BUFFERS", 65)
    assert sent_without_a_wait(device, 65)[:2] == [64, 1]


def test_an_input_past_its_room_is_refused(device):
    with pytest.raises(IndexError, match="has 16 bytes, and room for 12"):
        Inputs(device, {"a": 12, "b": 100}).send({"a": np.zeros(4, np.int32)})


def test_a_fetch_gives_the_values_of_its_time(device):
    array, inputs = device.allocate((5,), "int32"), Inputs(device, {"a": 20})
    fetched = []
    for number in range(3):
        array.write(inputs.send({"a": np.full(5, number, np.int32)})["a"])
        fetched.append(fetch(array))
    assert fetched[0]().tolist() == [0] * 5
    if device.name == "Emulated GPU":
        assert emulator.install_cuda().queued
    assert [each()[0] for each in (fetch(array), *fetched)] == [2, 0, 1, 2]


@pytest.mark.parametrize("gpu", ["emulated-cuda", "emulated-metal"], indirect=True)
def test_a_step_is_one_copy_in_and_no_wait(gpu, rebuilt, monkeypatch):
    counts = emulator.install_cuda() if gpu.kind == "cuda" else emulator.install_metal()
    executor = Executor.for_one_text(Bundle.open(rebuilt(gpu)), 16, 1)
    step, costs = executor.program.step, []

    def counted(inputs):
        copies, waits = counts.copies_to_device, counts.waits
        hidden = step(inputs)
        costs.append((counts.copies_to_device - copies, counts.waits - waits, counts.queued > 0))
        return hidden

    monkeypatch.setattr(executor.program, "step", counted)
    for logits in executor.read(range(8), 1):
        assert np.isfinite(logits.read()).all()
    assert costs == [(1, 0, True)] * 7


def test_the_stand_in_that_does_nothing_takes_a_large_cache_and_gives_zeros(emulated_cuda, rebuilt, monkeypatch):
    bundle = Bundle.open(rebuilt(emulated_cuda))
    monkeypatch.setenv(emulator.DOES_NOTHING, "1")
    monkeypatch.setenv("EMULATED_MEMORY", str(80 * 10**9))
    program = open_program(bundle, [60 * 10**9 // bundle.manifest.decoder.cache_groups[0].page_bytes], 1)
    assert not program.read_page(0, 10**6).any()
    pieces = [logits.read() for logits in Executor.for_one_text(bundle, 16, 1).read(range(4), 1)]
    assert len(pieces) == 3
    assert not np.any(pieces)
