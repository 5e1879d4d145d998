import io
import os
import shutil
import sys
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import ABI_VERSION, FORMAT_VERSION
from precast.runtime.bundle.writing import pack
from precast.runtime.errors import BundleError
from precast.runtime.host import processor
from precast.runtime.host.tvm_runtime import runtime_version
from support.bundles import edit_manifest, flip_byte, score
from support.checkpoints import CHAT_TEMPLATE
from support.commands import PRECAST, output_of

DATA_FILES = ["weights.safetensors", "tokenizer.json", "chat_template.jinja"]


@pytest.fixture
def folder(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle(), tmp_path / "mon modèle")


@pytest.fixture
def packed(folder):
    pack(folder, folder.parent / "tiny.precast")
    return folder.parent / "tiny.precast"


def refusal(path):
    with pytest.raises(BundleError) as caught:
        Bundle.open(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def set_variants(folder, **features):
    """Offer the one library under several names."""

    def change(manifest):
        (library,) = manifest["target"]["libraries"]
        variants = [library | {"variant": name, "features": needed} for name, needed in features.items()]
        manifest["target"]["libraries"] = variants

    edit_manifest(folder, change, reseal=True)


def test_weights_are_aligned_read_only_views_of_a_real_safetensors_file(folder, packed):
    expected = load_file(folder / "weights.safetensors")
    for bundle in map(Bundle.open, (folder, packed)):
        assert bundle.chat_template == CHAT_TEMPLATE
        assert bundle.library_path().read_bytes() == (folder / bundle.library.file).read_bytes()
        for tensor, view in zip(bundle.manifest.tensors, bundle.weights(), strict=True):
            np.testing.assert_array_equal(view, expected[tensor.name], strict=True)
            assert view.ctypes.data % 64 == 0
            assert not view.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_packed_weights_are_mapped_in_place_and_can_be_pinned(packed):
    bundle = Bundle.open(packed)
    bundle.lock_weights()
    address = bundle.weights()[1].ctypes.data
    with open("/proc/self/smaps") as maps:  # noqa: PTH123
        for line in maps:
            if "-" in line.split()[0]:
                start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
                file = line.split()[-1]
            elif line.startswith("VmFlags") and start <= address < end:
                assert file == str(packed)
                assert "lo" in line.split()
                return
    pytest.fail("The weights are in no mapping.")


def test_pinning_past_the_limit_gives_both_sizes(packed):
    script = """
import os, resource, sys
from precast.runtime.bundle.bundle import Bundle, BundleError
bundle = Bundle.open(sys.argv[1])
resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
if os.geteuid() == 0:
    os.setuid(65534)  # The limit does not bind root.
try:
    bundle.lock_weights()
except BundleError as error:
    print(error)
"""
    size = sum(tensor.size for tensor in Bundle.open(packed).manifest.tensors)
    message = output_of(sys.executable, "-c", script, packed)
    assert f"{size:,} bytes of weights in memory, with a limit of 4,096 bytes" in message


def test_packed_bundle_is_a_tar_file_of_the_folder(folder, packed):
    with tarfile.open(packed) as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}
    assert members == {file.name: file.read_bytes() for file in folder.iterdir()}


def test_open_bundle_outlives_its_files(folder):
    bundle, expected = Bundle.open(folder), load_file(folder / "weights.safetensors")
    shutil.rmtree(folder)
    assert bundle.library_path().stat().st_size == bundle.manifest.files[bundle.library.file].size
    np.testing.assert_array_equal(bundle.weights()[-1], expected[bundle.manifest.tensors[-1].name])


def test_best_variant_that_the_processor_has_is_chosen(folder, monkeypatch):
    present = min(processor.features())
    set_variants(folder, fastest=[present, "WARP9"], fast=[present], plain=[])
    assert Bundle.open(folder).library.variant == "fast"
    monkeypatch.setenv("PRECAST_VARIANT", "plain")
    assert Bundle.open(folder).library.variant == "plain"
    monkeypatch.setenv("PRECAST_VARIANT", "fastest")
    assert "needs WARP9 for its variant fastest" in refusal(folder)
    monkeypatch.setenv("PRECAST_VARIANT", "fats")
    assert "fastest, fast, plain" in refusal(folder)


def test_missing_feature_is_named_with_the_rebuild(folder):
    set_variants(folder, only=[min(processor.features()), "WARP9"])
    message = refusal(folder)
    assert "needs WARP9 for" in message
    assert f"precast compile '{folder}' --target" in message


@pytest.mark.parametrize(
    ("field", "value", "needed"),
    [("system", "freebsd", processor.system()), ("architecture", "riscv64", processor.architecture())],
)
def test_another_platform_is_refused_with_both_names(folder, field, value, needed):
    edit_manifest(folder, lambda manifest: manifest["target"].update({field: value}), reseal=True)
    found, _, here = refusal(folder).partition("this machine is")
    assert value in found
    assert needed in here


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("format_version", 77, f"format 77, and this release reads up to format {FORMAT_VERSION}. Upgrade"),
        ("abi_version", 77, f"step ABI 77, and this release runs step ABI {ABI_VERSION}. Rebuild"),
        ("abi_version", 0, f"step ABI 0, and this release runs step ABI {ABI_VERSION}. Rebuild"),
        ("tvm_version", "0.19.0", f"TVM 0.19.0, and this runtime is {runtime_version()}. Rebuild"),
    ],
)
def test_with_no_compiler_a_version_mismatch_is_refused_with_both_versions(folder, monkeypatch, field, value, expected):
    monkeypatch.setattr("precast.runtime.bundle.bundle.has_compiler", lambda: False)
    edit_manifest(folder, lambda manifest: manifest.update({field: value}))
    assert expected in refusal(folder)


def test_libraries_of_another_step_abi_are_rebuilt_once_into_the_cache(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE", str(tmp_path / "cache"))
    expected = score(folder, range(3, 43))
    edit_manifest(folder, lambda manifest: manifest.update(abi_version=0))
    pack(folder, packed := tmp_path / "ancien modèle.precast")
    before = packed.read_bytes()
    assert "first use builds" in output_of(*PRECAST, "inspect", packed)
    assert score(packed, range(3, 43)) == expected
    copy = Bundle.open(packed).path
    built = (copy / "manifest.json").stat().st_mtime_ns
    assert "logprobs match" in output_of(*PRECAST, "check", packed)
    assert copy.parent == tmp_path / "cache"
    assert (copy / "manifest.json").stat().st_mtime_ns == built
    assert packed.read_bytes() == before


def test_failed_rebuild_gives_its_cause(folder):
    edit_manifest(folder, lambda manifest: manifest.update(abi_version=0))
    flip_byte(folder / "weights.safetensors", -100)
    assert "SHA-256 of weights.safetensors" in refusal(folder)


def test_newer_format_is_named_even_if_nothing_else_is_understood(folder):
    (folder / "manifest.json").write_text('{"format_version": 77}')
    assert "Upgrade precast" in refusal(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["components"]["decoder"].update(vocab_size=100_000),
        lambda manifest: manifest["components"]["decoder"]["limits"].update(step_tokens=100_000),
        lambda manifest: manifest["components"]["decoder"]["cache_groups"][0].update(page_bytes=64),
        lambda manifest: manifest["components"]["decoder"]["functions"]["step"].reverse(),
        lambda manifest: manifest["target"]["libraries"][0].update(file="tokenizer.json"),
    ],
)
def test_sizes_that_the_kernels_rely_on_cannot_change(folder, change):
    edit_manifest(folder, change)
    assert "has changed since the compile" in refusal(folder)


@pytest.mark.parametrize("name", [*DATA_FILES, "library"])
def test_damaged_file_is_named(folder, name):
    path = folder / (Bundle.open(folder).library.file if name == "library" else name)
    size = path.stat().st_size
    flip_byte(path, 20)
    assert f"of {path.name}" in refusal(folder)
    os.truncate(path, size - 1)
    assert f"{path.name} is truncated: it has {size - 1:,} bytes, and the manifest says {size:,}" in refusal(folder)
    path.unlink()
    assert f"{path.name} is missing" in refusal(folder)


@pytest.mark.parametrize("share", [0, 0.001, 0.02, 0.5, 0.98])
def test_truncated_archive_is_refused(packed, share):
    os.truncate(packed, int(packed.stat().st_size * share))
    assert "truncated" in refusal(packed) or "is missing" in refusal(packed)


@pytest.mark.parametrize("name", ["../outside.so", "/tmp/outside.so", "inner/../../outside.so", "..", "a\\b", ""])
def test_manifest_path_cannot_leave_the_bundle(folder, name):
    library = Bundle.open(folder).library.file
    shutil.copy(folder / library, folder.parent / "outside.so")

    def change(manifest):
        manifest["files"][name] = manifest["files"].pop(library)
        manifest["target"]["libraries"][0]["file"] = name

    edit_manifest(folder, change, reseal=True)
    assert f"{name!r}, but a path may not leave the bundle" in refusal(folder)


def test_link_cannot_leave_the_bundle(folder):
    outside = (folder / "tokenizer.json").rename(folder.parent / "outside.json")
    (folder / "tokenizer.json").symlink_to(outside)
    assert "may not leave the bundle" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("../outside", tarfile.REGTYPE, "may not leave the bundle"),
        ("/tmp/outside", tarfile.REGTYPE, "may not leave the bundle"),
        ("extra", tarfile.SYMTYPE, "only regular files"),
        ("extra", tarfile.LNKTYPE, "only regular files"),
        ("tokenizer.json", tarfile.REGTYPE, "once each"),
    ],
)
def test_archive_holds_only_plain_files(packed, name, kind, cause):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../outside"
    with tarfile.open(packed, "a", format=tarfile.GNU_FORMAT) as archive:
        archive.addfile(member, io.BytesIO())
    assert cause in refusal(packed)


def test_what_is_no_bundle_says_how_to_make_one(tmp_path):
    (tmp_path / "notes.precast").write_text("Remember the milk. " * 100)
    assert "precast compile" in refusal(tmp_path / "nowhere")
    assert "precast compile" in refusal(tmp_path)
    assert "precast pack" in refusal(tmp_path / "notes.precast")
