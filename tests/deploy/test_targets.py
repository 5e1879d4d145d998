"""Every variant gives the bits that this machine gives. qemu-user stands in for the processors that it is not."""

import json
import re
import sys

import pytest

from precast.compiler import compile
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.errors import BundleError
from precast.runtime.host import processor
from support import answers
from support.commands import PRECAST, ROOT, output_of, refusal, require, require_program
from support.gguf_files import llama, write_gguf

pytestmark = pytest.mark.skipif(
    (processor.system(), processor.architecture()) != ("linux", "x86_64"), reason="emulates from x86-64 Linux"
)

# Between them: the 4-bit, 8-bit and float kernels, and two kinds of cache.
FORMATS = [("q4", "q8"), ("none", "f16")]
ARM_ROOT = ROOT / "build" / "arm64"


@pytest.fixture(scope="module")
def expected(cross_bundle):
    found = [answers.answers(cross_bundle("x86-64", *formats)) for formats in FORMATS]
    assert all(len({tuple(tokens) for tokens in each["tokens"]}) > 3 for each in found)
    return found


@pytest.fixture(scope="module")
def arm_python(runtime_wheels, tmp_path_factory):
    """A function from a processor's name to the command that starts an arm64 Python with the runtime-only wheel."""
    qemu = require_program("qemu-aarch64", "qemu-user")
    python = ARM_ROOT / "usr" / "bin" / "python3"
    require(python.exists(), "arm64 Python is missing: run build_scripts/fetch_arm64_python.sh")
    version = python.resolve().name.removeprefix("python")
    wheels = sorted(runtime_wheels("--platform=aarch64", f"--python-version={version}").iterdir())
    tags = {tag for wheel in wheels for tag in wheel.stem.rpartition("-")[2].split(".")}
    site = tmp_path_factory.mktemp("site")
    install = "pip", "install", "--no-deps", "--no-index", "--no-compile", f"--python-version={version}"
    output_of(sys.executable, "-m", *install, f"--target={site}", *(f"--platform={tag}" for tag in tags), *wheels)
    return lambda cpu: (qemu, "-cpu", cpu, "-L", ARM_ROOT, "-E", f"PYTHONPATH={site}", python, "-P")


def on_variant(expected, variant):
    return [each | {"variant": variant} for each in expected]


def libraries(bundle):
    return {library.variant: bundle / library.file for library in Contents(bundle).manifest.target.libraries}


@pytest.mark.parametrize(("cpu", "variant"), [("cortex-a72", "neon"), ("cortex-a76", "dotprod"), ("max", "i8mm")])
def test_arm_processor_picks_its_variant_and_gives_the_bits_of_x86(cross_bundle, arm_python, expected, cpu, variant):
    bundles = [cross_bundle("aarch64", *formats) for formats in FORMATS]
    assert json.loads(output_of(*arm_python(cpu), answers.__file__, *bundles)) == on_variant(expected, variant)


def test_arm_processor_passes_the_check_that_x86_recorded(cross_bundle, arm_python, tmp_path):
    packed = tmp_path / "tiny.precast"
    output_of(*PRECAST, "pack", cross_bundle("aarch64"), "-o", packed)
    command = *arm_python("cortex-a76"), "-m", "precast.cli", "check", packed
    assert "to the bit, on dotprod" in output_of(*command)


def test_old_x86_processor_picks_the_baseline_and_gives_the_same_bits(cross_bundle, expected):
    # An environment may pin NumPy's BLAS to the real processor.
    nehalem = require_program("qemu-x86_64", "qemu-user"), "-cpu", "Nehalem", "-U", "OPENBLAS_CORETYPE"
    bundles = [cross_bundle("x86-64", *formats) for formats in FORMATS]
    found = output_of(*nehalem, sys.executable, "-P", answers.__file__, *bundles)
    assert json.loads(found) == on_variant(expected, "x86-64-v2")
    message = refusal(*nehalem, *PRECAST, "run", bundles[0], "Hello", env={"PRECAST_VARIANT": "avx2"})
    assert re.search(r"needs .*AVX2.* which this processor lacks", message)


def test_each_variant_that_runs_here_gives_the_same_bits(cross_bundle, expected, monkeypatch):
    bundles = [cross_bundle("x86-64", *formats) for formats in FORMATS]
    assert list(libraries(bundles[0])) == ["avx512vnni", "avxvnni", "avx2", "x86-64-v2"]
    for library in Contents(bundles[0]).manifest.target.libraries:
        if processor.features().issuperset(library.features):
            monkeypatch.setenv("PRECAST_VARIANT", library.variant)
            assert list(map(answers.answers, bundles)) == on_variant(expected, library.variant)


def test_bundle_for_another_machine_has_the_same_weights_and_is_refused_here(cross_bundle):
    arm, x86 = Contents(cross_bundle("aarch64")), Contents(cross_bundle("x86-64"))
    assert arm.files["weights.safetensors"] == x86.files["weights.safetensors"]
    assert {file.name for file in arm.path.iterdir()} == arm.files.keys()
    with pytest.raises(
        BundleError, match=r"for linux on aarch64, and this machine is linux on x86_64.*--target x86-64"
    ):
        Bundle.open(arm.path)


@pytest.mark.parametrize("target", ["x86-64", "aarch64"])
def test_linux_libraries_need_nothing_but_glibc_2_28(cross_bundle, target):
    for library in libraries(cross_bundle(target)).values():
        listing = output_of(require_program("readelf", "binutils"), "--dynamic", "--version-info", library)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 28
        assert all(
            re.match(r"lib(c|m|pthread)\.so|ld-linux", name) for name in re.findall(r"library: \[(.*)]", listing)
        )


def test_arm_libraries_hold_their_instructions_and_no_later_ones(cross_bundle, tmp_path):
    apple = tmp_path / "apple"
    output_of(*PRECAST, "compile", cross_bundle("x86-64"), "--target=macos-arm64", "-o", apple)
    objdump = require_program("llvm-objdump", "llvm")
    for bundle, file_format in ((cross_bundle("aarch64"), "elf64-littleaarch64"), (apple, "mach-o arm64")):
        used = {}
        for variant, library in libraries(bundle).items():
            listing = output_of(objdump, "--disassemble", "--mattr=+dotprod,+i8mm", library)
            assert file_format in listing
            used[variant] = set(re.findall(r"\b(sdot|smmla)\b", listing))
        assert (used["neon"], used["dotprod"]) == (set(), {"sdot"})
        assert "smmla" in used["i8mm"]


@pytest.mark.matrix
def test_arm_processors_decode_tables_and_grids_to_the_bits_of_x86(arm_python, tmp_path):
    types = ["IQ2_XS", "Q3_K", "NVFP4", "IQ4_XS", "IQ2_XXS", "Q2_K", "IQ3_S", "MXFP4"]
    bundle = compile(write_gguf(tmp_path / "tiny.gguf", *llama(types, width=256)), tmp_path / "b", target="aarch64")
    for cpu in ("cortex-a72", "max"):
        assert "to the bit" in output_of(*arm_python(cpu), "-m", "precast.cli", "check", bundle)
