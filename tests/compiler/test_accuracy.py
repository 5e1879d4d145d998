"""Compiled models against transformers in float32, by the mean absolute error of a text's logprobs."""

import numpy as np
import pytest

from precast.compiler import compile
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from support.bundles import score
from support.families import CASES
from support.families.llama import LONG_PHI3
from support.reference import PROSE, TINY_CHECKPOINTS, TINY_FAMILIES, load_reference

F16_LIMITS = {"tiny-tied-bf16": 0.0018, "tiny-biased-f16": 0.0012, "tiny-llama3-f32": 0.0018, "tiny-phi3-long": 0.0027}
"""For an f16 cache, whose rounding is nearly all of the error. A limit is about 1.5 times what is measured."""


def mean_error(bundle, recording):
    tokens, expected = load_reference(recording)
    encoded = Tokenizer(Bundle.open(bundle).tokenizer_json).encode(PROSE.read_text(), add_special_tokens=False)
    assert tuple(encoded[: len(tokens)]) == tokens
    return np.abs(score(bundle, tokens) - expected).mean()


@pytest.mark.parametrize("name", TINY_CHECKPOINTS)
def test_tiny_checkpoint_with_awkward_sizes_matches_transformers(tiny_bundle, name):
    assert mean_error(tiny_bundle("none", **TINY_CHECKPOINTS[name]), name) < F16_LIMITS[name]


@pytest.mark.parametrize("name", CASES)
def test_each_family_matches_transformers(family_bundle, name):
    assert mean_error(family_bundle(name), name) < CASES[name].limit


def test_calibrated_4_bit_experts_stay_near(tiny_checkpoint, tmp_path):
    name = "tiny-qwen3-moe"
    bundle = compile(tiny_checkpoint(**TINY_FAMILIES[name]), tmp_path / "out", quant="q4", kv_dtype="f32")
    # Random weights suffer more from rounding than trained ones: the error is 0.49.
    assert mean_error(bundle, name) < 0.55


def test_long_context_is_chosen_by_the_compile_and_needs_no_new_weights(tiny_bundle, tmp_path):
    short = tiny_bundle("none", **LONG_PHI3)
    long = compile(short, tmp_path / "long", long_context=True)
    assert [Bundle.open(path).manifest.decoder.limits.context for path in (short, long)] == [64, 1024]
    assert mean_error(long, "tiny-phi3-long") < F16_LIMITS["tiny-phi3-long"]


@pytest.mark.real_weights
@pytest.mark.parametrize(
    ("quant", "calibrated", "limit"),
    [("none", False, 0.0009), ("q8", False, 0.075), ("q4", False, 0.48), ("q4", True, 0.26)],
)
def test_smollm2_tracks_transformers_over_700_tokens(smol_bundle, quant, calibrated, limit):
    assert mean_error(smol_bundle(quant, calibrated=calibrated), "smollm2-135m-instruct") < limit
