"""An exported embedder gives `Model.embed`'s bits."""

import json

import numpy as np
import pytest

from precast.runtime import Model
from precast.runtime.errors import CompileError
from support.encoders import RECORDED, saved_bundle
from support.exports import Context, Refused, exported, printed

TEXTS = [*RECORDED["texts"][:3], "ΟΔΥΣΣΕΥΣ İ 東京 😀"]
OTHERS = "bert", "bert-masked", "bert.gguf", "roberta", "mpnet", "embeddinggemma", "qwen3"


@pytest.mark.parametrize("name", ["bert-modules", *(pytest.param(name, marks=pytest.mark.matrix) for name in OTHERS)])
def test_library_and_run_give_pythons_vectors(name):
    bundle = saved_bundle(name)
    folder = exported(bundle)
    with Model(bundle, threads=1) as model, Context(folder, threads=2) as context:
        expected = model.embed(TEXTS)
        assert [context.embed(text) for text in TEXTS] == expected.tolist()
        longest = model.encode("a " * 5000)
        longest[model.context - 1 :] = longest[-1:]
        assert context.embed(longest) == model.embed(longest).tolist()
    lines = printed(folder / "run", stdin="\n".join(TEXTS[:2]).encode()).splitlines()
    assert np.array_equal(np.float32(list(map(json.loads, lines))), expected[:2])


def test_an_embedder_refuses_what_it_cannot_do():
    with Context(exported(saved_bundle("bert-modules")), capacity=8) as context:
        for call, message in (
            (lambda: context.embed([]), "input is empty"),
            (lambda: context.embed("a " * 7), "has 9 tokens, but the context holds 8"),
            (lambda: context.call("embed", b"four", 1), "dimensions, not 1"),
            (context.next, "generates no text"),
            (lambda: context.turn("a"), "no chat template"),
            (lambda: [context.feed("a"), context.feed("b")], "one text at a time"),
        ):
            with pytest.raises(Refused, match=message):
                call()


@pytest.mark.matrix
def test_an_embedder_with_a_template_takes_only_tokens():
    bundle = saved_bundle("qwen3-chat")
    with pytest.raises(CompileError, match=r"through a chat template.*--tokens-only"):
        exported(bundle)
    with Model(bundle, threads=1) as model, Context(exported(bundle, tokens_only=True)) as context:
        assert context.embed([5, 6, 7]) == model.embed([5, 6, 7]).tolist()
