"""Each family builds whole for the targets that cannot run here."""

from importlib.util import find_spec

import pytest

from precast.compiler import compile
from precast.runtime import Model
from precast.runtime.bundle.files import Contents
from precast.runtime.host import processor
from support.commands import require
from support.encoders import RECORDED, results, saved_bundle
from support.matrix import cases_on

ELF_FOR_ARM, MACH_O_FOR_ARM = (18, b"\xb7\x00"), (0, b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01")
"""Where a file's header names its processor, and how."""


def libraries(bundle, output, target, header):
    require(find_spec("ziglang"), 'zig is missing: pip install ".[cross]"')
    contents = Contents(compile(bundle, output, target=target))
    found = [bytes(contents.files[library.file]) for library in contents.manifest.target.libraries]
    assert all(library[header[0] :].startswith(header[1]) for library in found)
    return found


@pytest.mark.parametrize("name", cases_on("aarch64"))
def test_family_builds_for_aarch64(family_bundle, tmp_path, name):
    assert len(libraries(family_bundle(name), tmp_path / name, "aarch64", ELF_FOR_ARM)) == 3


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["bert-modules", "mpnet"])
def test_encoder_builds_for_aarch64_and_has_the_same_bits_on_each_x86_variant(tmp_path, monkeypatch, name):
    bundle = saved_bundle(name)
    libraries(bundle, tmp_path / "arm", "aarch64", ELF_FOR_ARM)
    expected = results(Model(bundle), name, RECORDED["texts"], truncate=True).tobytes()
    portable = compile(bundle, tmp_path / "x86", target="x86-64")
    for library in Contents(portable).manifest.target.libraries:
        if processor.features().issuperset(library.features):
            monkeypatch.setenv("PRECAST_VARIANT", library.variant)
            assert results(Model(portable), name, RECORDED["texts"], truncate=True).tobytes() == expected


@pytest.mark.parametrize("name", cases_on("metal"))
def test_family_builds_for_metal(family_bundle, tmp_path, name):
    (library,) = libraries(family_bundle(name), tmp_path / name, "metal", MACH_O_FOR_ARM)
    assert b"#include <metal_stdlib>" in library
