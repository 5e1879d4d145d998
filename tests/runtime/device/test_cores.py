from concurrent.futures import ThreadPoolExecutor

import pytest

from precast.runtime.device import cores


@pytest.fixture(autouse=True)
def eight_idle_cores(monkeypatch):
    monkeypatch.setattr(cores, "default_threads", lambda: 8)
    monkeypatch.setattr(cores, "_shares", ())
    monkeypatch.setattr(cores, "LINGER_SECONDS", 0)


def threads_of(share):
    with share as threads:
        return threads


@pytest.mark.parametrize(("ours", "theirs", "expected"), [(8, 8, 4), (8, 2, 6), (2, 8, 2), (16, 16, 4)])
def test_library_gives_up_cores_only_while_another_thread_uses_one(ours, theirs, expected):
    first, second = cores.Share(ours), cores.Share(theirs)
    with ThreadPoolExecutor(1) as elsewhere:
        with second:
            assert elsewhere.submit(threads_of, first).result() == expected
            assert threads_of(first) == ours
        assert elsewhere.submit(threads_of, first).result() == ours
