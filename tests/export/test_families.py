"""Each family, and so each kind of cache, gives Python's bits, however a context came by its tokens."""

import random

import pytest

from precast.runtime import Model
from precast.runtime.bundle.files import Contents
from support.exports import CHAT, SAMPLED, Context, exported, facts, printed, printed_by_python
from support.families import CASES

KEPT = {"tiny-gemma2": 250, "tiny-lfm2": 242}
"""A window and recurrent states, with what each keeps of a prompt of 250 tokens once its answer is taken back."""
QUANTIZED = [
    ("tiny-gemma4", "q8", None),
    ("tiny-gpt-oss", "q4", None),
    ("tiny-qwen3.5", "q4", None),
    ("tiny-qwen4-moe", "q8", None),
    ("tiny-nemotron-h", "q8", None),
    ("tiny-deepseek-v3", "q8", None),
    ("tiny-mistral", "q4", "q8"),
    ("tiny-qwen3-vl", "q8", "bf16"),
]
"""A cache of None is the default one."""
OPTIONS = {"temperature": 1, "seed": 4, "max_tokens": 6}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in KEPT else pytest.mark.matrix) for name in CASES]
)
def test_family_chats_and_rewinds_to_pythons_bits(family_bundle, name):
    assert_pythons_bits(family_bundle(name))


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "quant", "kv_dtype"), QUANTIZED)
def test_quantized_weights_and_each_type_of_cache_give_pythons_bits(family_bundle, name, quant, kv_dtype):
    assert_pythons_bits(family_bundle(name, quant, kv_dtype=kv_dtype))


def assert_pythons_bits(bundle):
    folder, draw, tokens = exported(bundle), random.Random(0), []
    assert printed(folder / "run", *SAMPLED, stdin=CHAT) == printed_by_python(bundle, *SAMPLED, stdin=CHAT)
    capacity = min(300, Contents(bundle).manifest.main.limits.context)
    with Model(bundle, threads=1) as model, Context(folder, capacity=capacity, step_tokens=13) as context:
        context.sample_with(**OPTIONS)
        for back, more in [(0, 200), *((draw.choice((1, 7, 20, 50, 70, 150)), draw.randrange(90)) for _ in range(20))]:
            del tokens[max(len(tokens) - back, 1) :]
            context.call("rewind", len(tokens))
            added = [draw.randrange(3, 259) for _ in range(min(more, capacity - 20 - len(tokens)))]
            context.feed(added)
            expected = model.generate(tokens + added, logprobs=0, **OPTIONS)
            assert context.answer() == facts(expected)
            tokens += [*added, *expected.tokens]


@pytest.mark.parametrize(("name", "kept"), KEPT.items())
def test_a_short_way_back_reads_little_again_and_a_long_way_all(family_bundle, name, kept):
    with Context(exported(family_bundle(name)), capacity=300, step_tokens=16) as context:
        context.sample_with(**OPTIONS)
        context.feed(list(range(3, 253)))
        context.answer()
        context.call("rewind", 250)
        assert context.info.cached == kept
        context.call("rewind", 100)
        assert context.info.cached == 0
