import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from click.testing import CliRunner

from precast.cli.main import main
from precast.compiler import cache
from precast.runtime.errors import CompileError
from support.adapters import write_tiny_adapter
from support.bundles import edit_manifest
from support.checkpoints import write_tiny_checkpoint
from support.serving import wait_until


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    return write_tiny_checkpoint(tmp_path / "mon modèle")


@pytest.fixture
def builds(tiny_bundle):
    """A function that looks a source up, and tells whether that took a build."""
    ready = tiny_bundle()

    def look_up(source, **options):
        built = []

        def build(output):
            time.sleep(0.02)
            built.append(shutil.copytree(ready, output, dirs_exist_ok=True))

        assert (cache.cached_bundle(source, build, **options) / "manifest.json").exists()
        return bool(built)

    return look_up


def precast(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_second_look_up_reuses_the_bundle_however_the_path_is_spelled(builds, source, monkeypatch):
    assert builds(source)
    monkeypatch.chdir(source)
    assert not builds(".", quant="q8", calibration="none")


def test_each_option_has_a_bundle_of_its_own(builds, source, tmp_path):
    text = tmp_path / "calibration.txt"
    text.write_text("One text.")
    choices = [{}, {"kv_dtype": "q8"}, *({"quant": "q4", "calibration": way} for way in (None, "none", text))]
    assert all(builds(source, **options) for options in choices)
    assert not any(builds(source, **options) for options in choices)
    text.write_text("Two texts")
    assert builds(source, **choices[-1])


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_changed_source_replaces_the_bundle_even_with_the_same_size_and_date(builds, source, file):
    (source / file).touch()
    builds(source)
    before = (source / file).stat()
    (source / file).write_bytes((source / file).read_bytes()[::-1])
    os.utime(source / file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert builds(source)
    assert len(cache.entries()) == 1


def test_changed_compiler_replaces_the_bundle(builds, source, tmp_path, monkeypatch):
    kernel = tmp_path / "package" / "compiler" / "kernels" / "matmul.py"
    kernel.parent.mkdir(parents=True)
    kernel.write_text("TILE = 4")
    monkeypatch.setattr(cache, "__file__", str(kernel.parent.with_name("cache.py")))
    assert [builds(source), builds(source)] == [True, False]
    kernel.write_text("TILE = 8")
    assert builds(source)


def test_hub_model_follows_the_downloaded_commit_and_outlives_the_download(builds, tmp_path):
    reference = tmp_path / "hub" / "models--example--tiny" / "refs" / "main"
    reference.parent.mkdir(parents=True)
    reference.write_text("a" * 40)
    assert [builds("example/tiny"), builds("example/tiny")] == [True, False]
    reference.write_text("b" * 40)
    assert builds("example/tiny")
    shutil.rmtree(tmp_path / "hub")
    assert not builds("example/tiny")
    assert builds("example/tiny", revision="v2")


def test_bundle_that_no_longer_opens_is_replaced(builds, source):
    builds(source)
    (entry,) = cache.entries()
    (entry.path / "tokenizer.json").unlink()
    assert builds(source)
    edit_manifest(entry.path, lambda manifest: manifest.update(tvm_version="0.1"))
    assert builds(source)


def test_simultaneous_look_ups_build_once(builds, source):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(builds, [source] * 4)) == [False, False, False, True]


def test_failed_build_leaves_the_cache_empty(source, root):
    def fail(output):
        raise CompileError("No.")

    with pytest.raises(CompileError, match="No"):
        cache.cached_bundle(source, fail)
    assert list(root.iterdir()) == []


def test_look_up_that_waits_for_a_build_that_fails_builds_for_itself(builds, source):
    def fail(output):
        waiting.append(pool.submit(builds, source, progress=progress))
        wait_until(lambda: progress.say.called)
        raise CompileError("No.")

    waiting, progress = [], mock.Mock()
    with ThreadPoolExecutor(1) as pool, pytest.raises(CompileError, match="No"):
        cache.cached_bundle(source, fail)
    assert waiting[0].result()


def test_old_bundle_is_found_all_through_a_pull_which_may_be_killed(builds):
    def build(output):
        assert cache.Recipe("example/tiny").find() == output
        raise CompileError("No.")

    builds("example/tiny", commit="a" * 40)
    with pytest.raises(CompileError, match="No"):
        cache.cached_bundle("example/tiny", build, commit="b" * 40)


def test_unusable_cache_folder_names_the_variable(builds, source, root):
    root.touch()
    with pytest.raises(CompileError, match="set PRECAST_CACHE"):
        builds(source)


def test_list_and_remove(builds, source, root):
    assert (precast("cache", "list").exit_code, precast("cache", "list").stdout) == (0, "")
    for model in (source, "example/one", "example/two"):
        builds(model)
    (root / "holiday-0123456789").mkdir()
    _, *rows = precast("cache", "list").stdout.splitlines()
    assert [row.rpartition("  ")[2] for row in rows] == [str(source), "example/one", "example/two"]

    assert precast("cache", "remove").exit_code == 2
    assert precast("cache", "remove", "example/one", "..").exit_code == 1
    assert len(cache.entries()) == 3
    assert precast("cache", "remove", source, rows[1].split()[0]).exit_code == 0
    assert [entry.origin.source for entry in cache.entries()] == ["example/two"]
    assert precast("cache", "remove", "--all").exit_code == 0
    assert [path.name for path in root.iterdir()] == ["holiday-0123456789"]


def test_adapter_and_long_context_are_part_of_the_key(builds, source, tmp_path):
    first, second = (write_tiny_adapter(tmp_path / name) for name in ("first", "second"))
    choices = [{}, {"lora": first}, {"lora": second}, {"long_context": True}]
    assert all(builds(source, **options) for options in choices)
    write_tiny_adapter(second, seed=2)
    assert [builds(source, **options) for options in choices] == [False, False, True, False]
