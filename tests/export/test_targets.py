"""An export for another machine prints what `precast run` prints here. qemu-user and Wine stand in for them."""

import re
import shutil
import sys

import pytest

from precast.compiler.targets import TARGETS
from precast.runtime.host import processor
from support.commands import ROOT, output_of, refusal, require, require_program, run
from support.exports import CHAT, SAMPLED, SOURCES, exported, printed, printed_by_python

pytestmark = pytest.mark.skipif(
    (processor.system(), processor.architecture()) != ("linux", "x86_64"), reason="emulates from x86-64 Linux"
)

FLAGS = *SAMPLED, "--system", "Réponds vite 😀"
RUNNABLE = [each.name for each in TARGETS["x86-64"].variants if processor.features().issuperset(each.features)]


@pytest.fixture(scope="module")
def expected(usual_bundle):
    return printed_by_python(usual_bundle, *FLAGS, stdin=CHAT)


def needs_only_glibc_2_28(file):
    listing = output_of(require_program("readelf", "binutils"), "--dynamic", "--version-info", file)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 28
    assert all(re.match(r"lib(c|m|pthread)\.so|ld-linux", name) for name in re.findall(r"library: \[(.*)]", listing))


def test_the_library_can_detect_every_feature_that_a_variant_needs():
    needed = {feature for target in TARGETS.values() for variant in target.variants for feature in variant.features}
    assert needed <= set(re.findall(r'"(\w+)"', (SOURCES / "c" / "processor.c").read_text()))


@pytest.mark.parametrize("variants", [("i8mm", "dotprod"), pytest.param(None, marks=pytest.mark.matrix)], ids=str)
@pytest.mark.parametrize(("cpu", "variant"), [("cortex-a72", "neon"), ("cortex-a76", "dotprod"), ("max", "i8mm")])
def test_arm_processor_picks_its_variant_and_prints_the_same(usual_bundle, expected, cpu, variant, variants):
    root, folder = ROOT / "build" / "arm64", exported(usual_bundle, "aarch64", variants=variants)
    require(root.exists(), "arm64's libc is missing: run build_scripts/fetch_arm64_python.sh")
    command = require_program("qemu-aarch64", "qemu-user"), "-cpu", cpu, "-L", root, folder / "run"
    if variants and variant not in variants:
        assert "needs ASIMDDP, which this processor lacks" in refusal(*command)
        return
    assert f"Kernels  {variant} on" in run(*command).stderr
    assert printed(*command, *FLAGS, stdin=CHAT) == expected
    needs_only_glibc_2_28(folder / "run")
    needs_only_glibc_2_28(folder / "libprecast.so")


@pytest.mark.parametrize("variants", [RUNNABLE[:1], pytest.param(None, marks=pytest.mark.matrix)], ids=["best", "all"])
def test_windows_prints_the_same_under_wine(usual_bundle, expected, tmp_path, variants):
    wine = require_program("wine", "wine and wine64")
    folder = exported(usual_bundle, "windows-x86-64", variants=variants)
    assert {file.name for file in folder.glob("*.[del][lxi]?")} == {"precast.dll", "precast.lib", "run.exe"}
    # With no Mono or Gecko, which Wine would offer to download.
    env = {
        "WINEPREFIX": tmp_path / "wine",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=",
        "LC_ALL": "C.UTF-8",
    }
    try:
        assert printed(wine, folder / "run.exe", *FLAGS, stdin=CHAT, env=env) == expected
        assert f"Kernels  {RUNNABLE[0]} on" in run(wine, folder / "run.exe", env=env).stderr
        for variant in (variants or RUNNABLE)[1:]:
            forced = env | {"PRECAST_VARIANT": variant}
            assert printed(wine, folder / "run.exe", *FLAGS, stdin=CHAT, env=forced) == expected

        zig = sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O2", "-s", f"-I{folder}"
        output_of(*zig, ROOT / "examples" / "chat" / "chat.c", folder / "precast.lib", "-o", tmp_path / "chat.exe")
        shutil.copy(folder / "precast.dll", tmp_path)
        shutil.copy(folder / "weights.safetensors", tmp_path)
        found = printed(wine, tmp_path / "chat.exe", tmp_path / "weights.safetensors", "one", env=env)
        once = printed_by_python(usual_bundle, "one", "--seed=0", "--max-tokens=64")
        assert found.replace(b"\r\n", b"\n").rstrip(b"\n") == once.rstrip(b"\n")
    finally:
        output_of(require_program("wineserver", "wine"), "--wait", env=env)
        shutil.rmtree(env["WINEPREFIX"])


@pytest.mark.matrix
def test_x86_processors_pick_their_variants_and_print_the_same(usual_bundle, expected, tmp_path):
    folder, qemu = exported(usual_bundle, "x86-64"), require_program("qemu-x86_64", "qemu-user")
    assert f"Kernels  {RUNNABLE[0]} on" in run(folder / "run").stderr
    for variant in RUNNABLE:
        assert printed(folder / "run", *FLAGS, stdin=CHAT, env={"PRECAST_VARIANT": variant}) == expected
    for cpu, variant in (("Nehalem", "x86-64-v2"), ("Haswell", "avx2")):
        assert f"Kernels  {variant} on" in run(qemu, "-cpu", cpu, folder / "run").stderr
        assert printed(qemu, "-cpu", cpu, folder / "run", *FLAGS, stdin=CHAT) == expected
    assert "needs SSE41, which this processor lacks" in refusal(qemu, "-cpu", "core2duo", folder / "run")
    assert "no such variant" in refusal(folder / "run", env={"PRECAST_VARIANT": "neon"})
    needs_only_glibc_2_28(folder / "run")
    # The static library is for this machine's own compiler and glibc too.
    example = ROOT / "examples" / "chat" / "chat.c"
    output_of("cc", example, f"-I{folder}", folder / "libprecast.a", "-pthread", "-lm", "-o", tmp_path / "chat")
    assert printed(tmp_path / "chat", folder / "weights.safetensors", "one")


@pytest.mark.matrix
def test_macos_links_against_its_system_library_alone(usual_bundle):
    folder, objdump = exported(usual_bundle, "macos-arm64"), require_program("llvm-objdump", "llvm")
    assert (folder / "libprecast.a").read_bytes().startswith(b"!<arch>\n#1/"), "Apple's linker needs BSD's form"
    for name, own in (("run", set()), ("libprecast.dylib", {"@rpath/libprecast.dylib"})):
        used = output_of(objdump, "--macho", "--dylibs-used", folder / name)
        assert set(re.findall(r"^\t(\S+)", used, re.MULTILINE)) == {"/usr/lib/libSystem.B.dylib", *own}
        assert "smmla" in output_of(objdump, "--disassemble", "--mattr=+dotprod,+i8mm", folder / name)
