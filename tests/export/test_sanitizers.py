"""The C that is written by hand, under clang's sanitizers and libFuzzer. The generated kernels are not instrumented.

FUZZ_RUNS lengthens the fuzzing.
"""

import os
import subprocess

import pytest

from precast.compiler.export.build import Export
from precast.compiler.export.description import Description
from precast.runtime.bundle.files import Contents
from support.commands import ROOT, output_of, require_program
from support.exports import CHAT, SAMPLED, SOURCES, printed, printed_by_python

FOLDERS = SOURCES / "c", SOURCES / "text" / "c", ROOT / "compiler" / "kernels" / "cpu"
FUZZER, CONTEXTS = ROOT / "tests" / "export" / "fuzz.c", ROOT / "tests" / "released" / "header-1" / "contexts.c"
ADDRESS = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"


def clang(*arguments, **options):
    flags = (
        "-std=gnu11",
        "-O0",
        "-gline-tables-only",
        "-Wall",
        "-Werror",
        "-pthread",
        *(f"-I{each}" for each in FOLDERS),
    )
    output_of(require_program("clang", "clang and libclang-rt-dev"), *flags, *arguments, **options)


def with_fixed_addresses(program):
    """Sanitizers older than the kernel can fail on its wider randomization."""
    return "setarch", "--addr-no-randomize", program


@pytest.fixture(scope="module")
def generated(bundle, tmp_path_factory):
    """The folder with the weights, and the generated files."""
    folder = tmp_path_factory.mktemp("generated")
    sources, objects = Export(folder, "native").generate(Description(Contents(bundle), False), folder, folder)
    return folder, [*sources, *objects]


@pytest.fixture(scope="module")
def library(generated, tmp_path_factory):
    objects = []
    for part in FOLDERS:
        folder = tmp_path_factory.mktemp("objects")
        clang(*ADDRESS, "-fsanitize=fuzzer-no-link", "-c", *part.glob("*.c"), cwd=folder)
        objects += folder.iterdir()
    return *ADDRESS, *objects, *generated[1], "-lm"


def test_run_is_clean(library, generated, bundle):
    program = generated[0] / "run"
    clang(*(SOURCES / "c" / "run").glob("*.c"), *library, "-o", program)
    utf16 = "\ufeffone 😀".encode("utf-16-le")
    for arguments, stdin in ((SAMPLED, CHAT + b'"""'), (("-", "--raw", "--stop=e", *SAMPLED), utf16)):
        found = printed(*with_fixed_addresses(program), *arguments, stdin=stdin)
        assert found == printed_by_python(bundle, *arguments, stdin=stdin)


def test_contexts_on_several_threads_share_weights_never_race_and_never_allocate(library, generated, tmp_path):
    folder, files = generated
    clang(CONTEXTS, *library, "-o", tmp_path / "address")
    sources = (file for part in FOLDERS for file in part.glob("*.c"))
    clang("-fsanitize=thread", CONTEXTS, *sources, *files, "-lm", "-o", tmp_path / "thread")
    first, second = (
        output_of(*with_fixed_addresses(tmp_path / name), folder / "weights.safetensors")
        for name in ("address", "thread")
    )
    assert first == second and len(set(first.split())) > 10


def test_fuzzing_the_weights_header_and_the_interface_finds_nothing(library, generated, tmp_path):
    clang("-fsanitize=fuzzer", FUZZER, *library, "-o", tmp_path / "fuzz")
    (seeds := tmp_path / "seeds").mkdir()
    (seeds / "header").write_bytes(b'\1\x08\0{"__metadata__":{"precast_export":"1","model":"tiny')
    (seeds / "chat").write_bytes(b"\x0e\2\3sys\7\1e\1\x0da<|im_end|>\xc3\xa9\xf9\0\1\3two\xf9\0\4\1\x20\0\2hi\xf9\0")
    runs = os.environ.get("FUZZ_RUNS", 1500)
    command = *with_fixed_addresses(tmp_path / "fuzz"), seeds, "-seed=1", f"-runs={runs}", "-max_len=600"
    env = os.environ | {"WEIGHTS": str(generated[0] / "weights.safetensors")}
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0 and f"Done {runs} runs".encode() in result.stderr, result.stderr[-4000:].decode(
        "latin-1"
    )
