"""An export's text input under libFuzzer, AddressSanitizer and UBSan."""

import shutil
import subprocess
from pathlib import Path

import pytest

from precast.compiler.export.text.compile import compile_text
from precast.runtime.bundle.manifest import Text
from support import templates
from support.any_text import any_texts
from support.any_tokenizer import byte_level_bpe, precompiled, tokenizer_json, unigram, wordpiece
from support.commands import fuzz, require
from support.exported_text import FOLDER, SOURCES

MARKERS = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>", "<|call|>"]
ANSWER = "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>"
NORMALIZERS = [
    precompiled({"\xaa": "a", "e\u0301": ""}),
    {"type": "NFC"},
    {"type": "Strip", "strip_left": True, "strip_right": True},
]
KINDS = {
    "bpe": (byte_level_bpe, templates.HARMONY, {"decoder": {"type": "ByteLevel"}, "pre_tokenizer": {"type": "Digits"}}),
    "unigram": (unigram, templates.NO_SYSTEM, {"normalizer": {"type": "Sequence", "normalizers": NORMALIZERS}}),
    "wordpiece": (wordpiece, None, {"pre_tokenizer": {"type": "BertPreTokenizer"}}),
}


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    require(shutil.which("clang"), "Install clang and libclang-rt-dev.")
    program, target = tmp_path_factory.mktemp("fuzz") / "fuzz", Path(__file__).with_name("fuzz_text.c")
    flags = ["-g", "-O0", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", f"-I{FOLDER}"]
    subprocess.run(["clang", *flags, *SOURCES, target, "-o", program], check=True)
    return program


@pytest.mark.parametrize("kind", ["bpe", pytest.param("unigram", marks=pytest.mark.matrix), "wordpiece"])
def test_no_text_or_token_trips_a_sanitizer(fuzzer, kind, tmp_path):
    model, template, parts = KINDS[kind]
    added = [{"content": name, "special": True, "lstrip": "end" in name, "rstrip": "end" in name} for name in MARKERS]
    tables = compile_text(tokenizer_json(model(), added, **parts), template, Text((), {}, {}), lowercase=not template)
    (tmp_path / "tables").write_bytes(tables)
    (corpus := tmp_path / "corpus").mkdir()
    for index, text in enumerate(each.encode() for each in any_texts(0, 40, MARKERS)):
        calls = [b"\x08" + text, *[b"\xc9" + text, b"\x3b" + ANSWER.encode() + text] * 3]
        (corpus / str(index)).write_bytes(b"\xff".join(calls))
    fuzz(fuzzer, corpus, runs=400, env={"TABLES": tmp_path / "tables"}, cwd=tmp_path)
