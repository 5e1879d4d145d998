"""The C that is written by hand, under clang's sanitizers and libFuzzer. The generated code is not instrumented.

FUZZ_RUNS lengthens the fuzzing.
"""

import pytest

from support.commands import ROOT, fuzz, output_of, require_program, with_fixed_addresses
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


@pytest.fixture(scope="module")
def library(folder, tmp_path_factory):
    """The linker takes from the static library only what the objects before it lack: the generated code."""
    objects = []
    for part in FOLDERS:
        built = tmp_path_factory.mktemp("objects")
        clang(*ADDRESS, "-fsanitize=fuzzer-no-link", "-c", *part.glob("*.c"), cwd=built)
        objects += built.iterdir()
    return *ADDRESS, *objects, folder / "libprecast.a", "-lm"


def test_run_is_clean(library, folder, bundle, tmp_path):
    clang(*(SOURCES / "c" / "run").glob("*.c"), *library, "-o", tmp_path / "run")
    command = *with_fixed_addresses(tmp_path / "run"), "--weights", folder / "weights.safetensors"
    utf16 = "\ufeffone 😀".encode("utf-16-le")
    for arguments, stdin in ((SAMPLED, CHAT + b'"""'), (("-", "--raw", "--stop=e", *SAMPLED), utf16)):
        assert printed(*command, *arguments, stdin=stdin) == printed_by_python(bundle, *arguments, stdin=stdin)


def test_contexts_on_several_threads_share_weights_never_race_and_never_allocate(library, folder, tmp_path):
    clang(CONTEXTS, *library, "-o", tmp_path / "address")
    sources = (file for part in FOLDERS for file in part.glob("*.c"))
    clang("-fsanitize=thread", CONTEXTS, *sources, folder / "libprecast.a", "-lm", "-o", tmp_path / "thread")
    first, second = (
        output_of(*with_fixed_addresses(tmp_path / name), folder / "weights.safetensors")
        for name in ("address", "thread")
    )
    assert first == second and len(set(first.split())) > 10


def test_fuzzing_the_weights_header_and_the_interface_finds_nothing(library, folder, tmp_path):
    clang("-fsanitize=fuzzer", FUZZER, *library, "-o", tmp_path / "fuzz")
    (seeds := tmp_path / "seeds").mkdir()
    (seeds / "header").write_bytes(b'\1\x08\0{"__metadata__":{"precast_export":"1","model":"tiny')
    (seeds / "chat").write_bytes(b"\x0e\2\3sys\7\1e\1\x0da<|im_end|>\xc3\xa9\xf9\0\1\3two\xf9\0\4\1\x20\0\2hi\xf9\0")
    fuzz(tmp_path / "fuzz", seeds, runs=1500, env={"WEIGHTS": folder / "weights.safetensors"}, cwd=tmp_path)
