import contextlib
import errno
import os
import threading

import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.folder import PageFolder
from precast.runtime.cache.sequence import Sequence
from precast.runtime.engine.engine import Engine, EngineSettings
from precast.runtime.errors import SettingsError
from support.disks import page_files, with_disk
from support.fake_model import bits, fake_core, request_for, run_together, tokens_from

PROMPT = tokens_from(0, 170)
MODELS = [{}, {"drafter": "model"}, {"windows": (None, 20), "tight": True}, {"states": 4}, {"states": 2, "windows": ()}]


def after_restart(path, prompt=PROMPT, limit=10**9, model=None, **fields):
    """Return how many tokens a new core finds cached, having checked its bits against a cold run's."""
    core, request = with_disk(fake_core(**model or {}), path, limit), request_for(prompt, **fields)
    (events,) = run_together(core, [request])
    core.scheduler.cache.close()
    assert bits(events) == bits(run_together(fake_core(**model or {}), [request])[0])
    return events[0].cached_tokens


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_pages_of_every_kind_outlive_a_restart_under_their_salt(tmp_path, model):
    assert [after_restart(tmp_path, model=model, cache_salt=salt) for salt in "aab"] == [0, 160, 0]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_pages_outlive_eviction_and_are_read_once_for_all_choices(tmp_path, model, monkeypatch):
    core, reads, read = with_disk(fake_core(pages=16, **model), tmp_path), [], PageFolder.read
    monkeypatch.setattr(PageFolder, "read", lambda self, key, size: reads.append(key) or read(self, key, size))
    for prompt in (PROMPT, tokens_from(1, 247)):
        run_together(core, [request_for(prompt, max_tokens=2)])
    results = run_together(core, [request_for(PROMPT, choice=choice, max_tokens=2) for choice in range(3)])
    assert [events[0].cached_tokens for events in results] == [160] * 3
    assert len(reads) == len(set(reads)) >= 10


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:50]])
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    after_restart(tmp_path, max_tokens=1)
    fourth = sorted(page_files(tmp_path), key=lambda path: -path.stat().st_mtime_ns)[3]
    fourth.write_bytes(damage(fourth.read_bytes()))
    assert [after_restart(tmp_path), after_restart(tmp_path)] == [48, 160]


def test_the_limit_evicts_the_end_of_the_oldest_text_and_no_other_file(tmp_path):
    limit = 16 * 4096
    after_restart(tmp_path, limit=limit, max_tokens=1)
    (notes := page_files(tmp_path)[0].with_name("notes.txt")).touch()
    os.utime(notes, (0, 0))
    after_restart(tmp_path, tokens_from(1, 170), limit, max_tokens=1)
    assert len(page_files(tmp_path)) == 16 and notes.exists()
    assert after_restart(tmp_path) == 96


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_harms_no_request(tmp_path, monkeypatch, caplog, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    after_restart(tmp_path, PROMPT[:40])
    monkeypatch.setattr("tempfile.mkstemp", refuse)
    assert after_restart(tmp_path) == 32
    assert caplog.text.count(os.strerror(code)) == 1


def test_approximate_pages_are_not_saved(tmp_path):
    core = with_disk(fake_core(cache_reuse=16), tmp_path)
    run_together(core, [request_for(PROMPT)])
    saved = page_files(tmp_path)
    assert run_together(core, [request_for(PROMPT[5:])])[0][0].cached_tokens > 100
    assert page_files(tmp_path) == saved


def test_a_stream_goes_on_while_the_disk_is_slow_and_a_restore_can_be_cancelled(tmp_path, monkeypatch):
    after_restart(tmp_path)
    core, gate = with_disk(fake_core(), tmp_path), threading.Event()
    monkeypatch.setattr(PageFolder, "read", lambda *arguments: gate.wait() and None)
    core.add(restored := Sequence(request_for(PROMPT), 256))
    while not restored.restoring:
        core.step()
    core.add(stream := Sequence(request_for([1, 2]), 256))
    assert [sequence for _ in range(8) for sequence, _ in core.step()] == [stream] * 8
    core.remove(restored)
    gate.set()
    pool = core.scheduler.cache.pool
    assert (pool.available, pool.idle) == (pool.size, 0)


def test_an_engine_saves_as_it_stops_and_another_bundle_misses(tiny_bundle, tmp_path):
    def run(path):
        with contextlib.closing(Engine(Bundle.open(path), EngineSettings(prompt_cache=tmp_path / "é x"))) as engine:
            return list(engine.generate_blocking(request_for(PROMPT[:70])))

    cold, warm, other = run(tiny_bundle()), run(tiny_bundle()), run(tiny_bundle("q4"))
    assert bits(warm) == bits(cold)
    assert [events[0].cached_tokens for events in (cold, warm, other)] == [0, 64, 0]


def test_a_file_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match="needs a folder"):
        PageFolder(tmp_path / "file", 1, b"")
