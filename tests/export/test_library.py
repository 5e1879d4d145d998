"""The C interface, against `Model`."""

import random
import re
import shutil
from ctypes import byref

import numpy as np
import pytest
from safetensors import safe_open

from precast.runtime.bundle.files import Contents
from support import exports
from support.commands import ROOT, output_of, require_program
from support.exports import Context, Refused, facts

PROMPT = "The ferry leaves at seven, and is back before noon."
WEIGHTS = "weights.safetensors"


@pytest.fixture
def context(folder):
    with Context(folder) as context:
        yield context


def refused(status, message, call, *arguments, **options):
    with pytest.raises(Refused, match=message) as caught:
        call(*arguments, **options)
    assert caught.value.status == status


def test_tokens_logprobs_and_text_are_pythons_under_any_sampling(context, model):
    choices = {
        "temperature": (0, 1e-7, 0.3, 1, 4),
        "top_k": (0, 0, 1, 5, 1000),
        "top_p": (1, 1, 0, 0.3, 0.9),
        "min_p": (0, 0, 0.05, 1),
        "typical_p": (1, 1, 0.2, 0.9),
        "repetition_penalty": (1, 0.7, 1.3),
        "presence_penalty": (0, -0.7, 1.1),
        "frequency_penalty": (0, -0.1, 0.3),
        "stop": ((), ("e",), ("an", "s")),
        "max_tokens": (1, 3, 30, 30),
    }
    draw, finishes = random.Random(0), set()
    for _ in range(60):
        options = {name: draw.choice(values) for name, values in choices.items()} | {"seed": draw.getrandbits(64)}
        context.call("rewind", 0)
        context.sample_with(**options)
        context.feed(PROMPT)
        found = context.answer()
        assert found == facts(model.generate(PROMPT, logprobs=0, **options)), options
        finishes.add(found[-1])
    assert finishes == {"stop", "length"}


def test_a_stop_string_in_the_last_token_is_a_stop(context, model):
    options = {"temperature": 1, "seed": 1, "max_tokens": 200, "stop": ["e"]}
    options["max_tokens"] = len(model.generate(PROMPT, **options).tokens)
    context.sample_with(**options)
    context.feed(PROMPT)
    assert context.answer()[-1] == model.generate(PROMPT, **options).finish_reason == "stop"


def test_a_turn_can_be_answered_anew_and_only_that_answer_is_remembered(context, model):
    options = {"temperature": 1, "max_tokens": 10}
    context.sample_with(seed=1, **options)
    context.turn("one")
    length, first = context.info.length, context.answer()
    context.call("rewind", length)
    context.sample_with(seed=2, **options)
    second = context.answer()
    context.turn("two")
    assert context.info.cached >= length
    messages = [{"role": "user", "content": "one"}, {"role": "assistant", "content": second[1]}]
    expected = model.chat([*messages, {"role": "user", "content": "two"}], seed=2, logprobs=0, **options)
    assert first != second and context.answer() == facts(expected)


def test_an_interrupted_answer_goes_on_unchanged(context, model):
    context.sample_with(max_tokens=3)
    context.feed(PROMPT)
    tokens = []
    for _ in range(3):
        context.library.precast_interrupt(context.handle)
        refused(exports.INTERRUPTED, "interrupted", context.next)
        tokens.append(context.next()[0])
    assert tuple(tokens) == model.generate(PROMPT, max_tokens=3, seed=0, temperature=0.6).tokens


def test_a_refused_call_names_the_cause_and_changes_nothing(folder, model):
    with Context(folder, capacity=60) as context:
        refused(exports.INVALID, "prompt is empty", context.next)
        context.feed(PROMPT)
        assert context.tokenize(PROMPT) == model.encode(PROMPT)
        refused(exports.TOO_LONG, "tokens", context.tokenize, PROMPT, capacity=3)
        refused(exports.TOO_LONG, "the context holds 60", context.feed, PROMPT)
        refused(exports.TOO_LONG, "the context holds 60", context.turn, PROMPT * 2)
        refused(exports.TOO_LONG, "too long", context.feed, "a" * 10**7)
        refused(exports.INVALID, "holds 301, but this model's token ids run from 0 to 300", context.feed, [5, 301])
        refused(exports.INVALID, "holds -1", context.feed, [-1])
        refused(exports.INVALID, "not UTF-8", context.call, "feed", b"\xff", 1)
        refused(exports.INVALID, "text is NULL", context.call, "feed", None, 1)
        refused(exports.INVALID, "Cannot go back to 59", context.call, "rewind", 59)
        refused(exports.INVALID, "temperature must be", context.sample_with, temperature=-1)
        refused(exports.INVALID, "at most 16 stop strings", context.sample_with, stop=["a"] * 17)
        refused(exports.INVALID, "1024 bytes in all", context.sample_with, stop=["a" * 600] * 2)
        refused(exports.UNSUPPORTED, "gives no embeddings", context.call, "embed", None, 0)
        room = 60 - context.info.length
        assert context.answer() == facts(model.generate(PROMPT, max_tokens=room, seed=0, temperature=0.6, logprobs=0))
        refused(exports.INVALID, "has ended", context.next)
        context.call("rewind", 60)
        refused(exports.TOO_LONG, "is full", context.next)
        refused(exports.INVALID, "context is NULL", context._call, "next", None, byref(exports.Piece()))
    refused(exports.INVALID, "at most 512 tokens", Context, folder, step_tokens=513)
    refused(exports.INVALID, "at most 1024 threads", Context, folder, threads=2**40)


def test_another_header_and_other_weights_are_refused_by_name(folder, bundle, tmp_path):
    refused(exports.WRONG_VERSION, "version 2 of precast.h, and the library has version 1", Context, folder, version=2)
    refused(exports.UNREADABLE, "No such file", Context, folder, tmp_path / "none")
    refused(exports.UNREADABLE, "Is a directory", Context, folder, tmp_path)
    refused(
        exports.WRONG_WEIGHTS, "not the weights of an export.*those of tiny at q8", Context, folder, bundle / WEIGHTS
    )
    whole = (folder / WEIGHTS).read_bytes()
    tables = 8 + int.from_bytes(whole[:8], "little") + 100
    for data, message in (
        (b"", "not the weights of an export"),
        (whole[:-1], "is truncated"),
        (whole + b"\0", "has changed"),
        (
            whole.replace(b'"precast_export":"1"', b'"precast_export":"2"'),
            "has format 2, and this library reads format 1",
        ),
        (whole.replace(b"tiny at q8", b"huge at q4"), "holds huge at q4 .* exported with tiny at q8"),
        (whole[:tables] + bytes([whole[tables] ^ 1]) + whole[tables + 1 :], "damaged in its header or its tokenizer"),
    ):
        (tmp_path / WEIGHTS).write_bytes(data)
        refused(exports.WRONG_WEIGHTS, message, Context, folder, tmp_path / WEIGHTS)


def test_weights_are_the_bundles_in_a_valid_safetensors_file(folder, bundle):
    with safe_open(folder / WEIGHTS, "numpy") as found, safe_open(bundle / WEIGHTS, "numpy") as original:
        assert all(np.array_equal(found.get_tensor(name), original.get_tensor(name)) for name in original.keys())  # noqa: SIM118


def test_logits_that_are_not_finite_are_an_error(folder, bundle, tmp_path):
    size = Contents(bundle).manifest.tensors[-1].size
    (tmp_path / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-size] + b"\xff" * size)
    with Context(folder, tmp_path / WEIGHTS) as context:
        context.feed([5, 6])
        refused(exports.NOT_FINITE, "non-finite logits at position 1", context.next)


def test_shared_library_gives_only_the_headers_functions_and_cannot_print_or_abort(folder):
    symbols = output_of(require_program("nm", "binutils"), "--dynamic", folder / "libprecast.so")
    declared = re.findall(r"(precast_\w+)\(", (folder / "precast.h").read_text())
    assert set(re.findall(r"^\w+ [A-Z] (\w+)", symbols, re.MULTILINE)) == set(declared)
    assert not re.search(r" U (__)?(abort|_?exit|assert_fail|v?f?printf|f?puts|f?write|perror|TVM)", symbols)


def test_example_builds_with_cmake_and_with_pkg_config_wherever_the_folder_is(folder, model, tmp_path):
    moved, example = shutil.copytree(folder, tmp_path / "moved"), ROOT / "examples" / "chat"
    cmake, pkg_config = require_program("cmake", "cmake"), require_program("pkg-config", "pkgconf")
    output_of(cmake, "-S", example, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={moved}")
    output_of(cmake, "--build", tmp_path)
    flags = output_of(pkg_config, "--cflags", "--libs", "--static", "precast", env={"PKG_CONFIG_PATH": moved}).split()
    strict = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
    output_of("cc", *strict, example / "chat.c", "-static", *flags, "-o", tmp_path / "chat-alone")
    output_of(require_program("c++", "g++"), "-fsyntax-only", *strict[1:], "-x", "c++", moved / "precast.h")

    messages, expected = [], b""
    for text in ("one", "two"):
        messages.append({"role": "user", "content": text})
        messages.append(
            {"role": "assistant", "content": model.chat(messages, seed=0, temperature=0.6, max_tokens=64).text}
        )
        expected += messages[-1]["content"].encode() + b"\n"
    for program in ("chat", "chat-shared", "chat-alone"):
        assert exports.printed(tmp_path / program, moved / WEIGHTS, "one", "two") == expected
