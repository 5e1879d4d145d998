"""A bundle that a release wrote opens with no step by its owner, and can be compiled again with no source."""

import shutil

import numpy as np
import pytest

from precast.compiler import compile
from precast.runtime import Model
from released.driving import RELEASES, precast, recorded

ANSWERS = recorded("bundles")
each_bundle = pytest.mark.parametrize("name", ANSWERS)


def files_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_gives_the_recorded_answer(model, answer):
    assert model.context == answer["context"]
    assert model.encode(answer["text"]) == answer["tokens"]
    if "vector" in answer:
        np.testing.assert_allclose(model.embed(answer["text"]), answer["vector"], atol=1e-5)
        return
    assert model.encode(answer["messages"]) == answer["chat_tokens"]
    scored = model.generate(answer["tokens"], max_tokens=0, score_prompt=True).prompt_logprobs
    # Later kernels may round differently, and so move an 8-bit activation. Misread weights cost about 1.
    assert np.abs(np.subtract([each.value for each in scored], answer["logprobs"])).mean() < 0.02


@each_bundle
def test_bundle_opens_in_python_and_on_the_command_line_and_is_left_alone(releases, name):
    bundle, answer = releases / name, ANSWERS[name]
    precast("check", bundle)
    with Model(bundle, threads=1) as model:
        assert_gives_the_recorded_answer(model, answer)
        if "logprobs" in answer:
            text = model.generate("The", max_tokens=8, temperature=0).text
            printed = precast("run", bundle, "The", "--raw", "--max-tokens=8", "--temperature=0", "--threads=1")
            assert printed.split() == text.split()
    assert files_in(releases) == files_in(RELEASES)


@each_bundle
def test_bundle_is_compiled_again_in_place(releases, name, tmp_path):
    original, bundle = releases / name, tmp_path / (releases / name).name
    (shutil.copytree if original.is_dir() else shutil.copyfile)(original, bundle)
    before = bundle.stat().st_ino
    # A process for each would spend a quarter of its time on importing the compiler.
    if bundle.stem in ("dense", "windowed"):
        assert precast("compile", bundle) == f"{bundle}\n"
    else:
        assert compile(bundle, bundle) == bundle
    assert bundle.stat().st_ino != before
    assert bundle.is_dir() == original.is_dir()
    with Model(bundle, threads=1) as model:
        assert_gives_the_recorded_answer(model, ANSWERS[name])
