import shutil
import signal
import subprocess
import sys

import pytest

from precast.runtime.bundle import writing
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.writing import PREFIX, pack, publish, require_replaceable, staging_folder
from precast.runtime.errors import BundleError
from support.bundles import flip_byte

WRITE_FOREVER = """
import sys, time
from pathlib import Path
from precast.runtime.bundle.writing import staging_folder
with staging_folder(Path(sys.argv[1])) as folder:
    (folder / "weights").write_bytes(bytes(1000))
    print(flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize(("ending", "left"), [(signal.SIGINT, 0), (signal.SIGKILL, 1)])
def test_interrupted_writer_leaves_nothing_past_the_next_one(tmp_path, ending, left):
    command = [sys.executable, "-c", WRITE_FOREVER, tmp_path / "bundle"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as writer:
        writer.stdout.readline()
        assert len(list(tmp_path.iterdir())) == 1
        writer.send_signal(ending)
    assert len(list(tmp_path.iterdir())) == left
    with staging_folder(tmp_path / "another"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_next_writer_clears_what_a_power_cut_left_but_not_what_is_in_use(tmp_path):
    with staging_folder(tmp_path / "first") as in_use:
        (in_use / "weights").touch()
        abandoned = shutil.copytree(in_use, tmp_path / f"{PREFIX}abandoned")
        with staging_folder(tmp_path / "second"):
            assert not abandoned.exists()
            assert (in_use / "weights").exists()


def test_only_an_empty_folder_or_a_bare_bundle_is_replaceable(tiny_bundle, tmp_path):
    require_replaceable(tmp_path, packed=False)
    bundle = shutil.copytree(tiny_bundle(), tmp_path / "bundle")
    require_replaceable(bundle, packed=False)
    (bundle / "notes.txt").touch()
    with pytest.raises(BundleError, match=r"holds notes\.txt"):
        require_replaceable(bundle, packed=False)

    site = tmp_path / "site"
    site.mkdir()
    (site / "manifest.json").write_text('{"name": "A web application", "files": {}}')
    with pytest.raises(BundleError, match=r"holds manifest\.json"):
        require_replaceable(site, packed=False)


def test_current_folder_is_not_replaced_under_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BundleError, match="the current folder"):
        require_replaceable(tmp_path, packed=False)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_publishing_replaces_a_bundle_whole(tiny_bundle, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(writing, "_exchange", lambda first, second: False)
    output = shutil.copytree(tiny_bundle(), tmp_path / "bundle")
    with staging_folder(output) as folder:
        (folder / "new").mkdir()
        (folder / "new" / "only").touch()
        publish(folder / "new", output)
    assert sorted(tmp_path.rglob("*")) == [output, output / "only"]


def test_pack_is_reproducible_and_replaces_only_a_packed_bundle(tiny_bundle, tmp_path):
    first, second, notes = tmp_path / "first.precast", tmp_path / "second", tmp_path / "notes.txt"
    pack(tiny_bundle(), first)
    pack(first, second)
    pack(second, second)
    assert first.read_bytes() == second.read_bytes()
    notes.write_text("Keep me.")
    with pytest.raises(BundleError, match="is not a packed bundle"):
        pack(first, notes)
    assert notes.read_text() == "Keep me."
    assert sorted(tmp_path.iterdir()) == [first, notes, second]


def test_damaged_weights_are_not_packed(tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle(), tmp_path / "bundle")
    flip_byte(bundle / "weights.safetensors", -100)
    Bundle.open(bundle)
    with pytest.raises(BundleError, match=r"SHA-256 of weights\.safetensors"):
        pack(bundle, tmp_path / "tiny.precast")
    assert list(tmp_path.iterdir()) == [bundle]
