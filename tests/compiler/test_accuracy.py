"""Compiled models against transformers in float32, by the mean absolute error of a text's logprobs."""

import numpy as np
import pytest

from precast.compiler import compile
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from support.bundles import score
from support.reference import PROSE, TINY_CHECKPOINTS, TINY_FAMILIES, load_reference


def mean_error(bundle, recording):
    tokens, expected = load_reference(recording)
    encoded = Tokenizer(Bundle.open(bundle).tokenizer_json).encode(PROSE.read_text(), add_special_tokens=False)
    assert tuple(encoded[: len(tokens)]) == tokens
    return np.abs(score(bundle, tokens) - expected).mean()


@pytest.mark.parametrize("name", TINY_CHECKPOINTS)
def test_tiny_checkpoint_with_awkward_sizes_matches_transformers(tiny_bundle, name):
    assert mean_error(tiny_bundle("none", **TINY_CHECKPOINTS[name]), name) < 0.01


@pytest.mark.parametrize("name", [name for name in TINY_FAMILIES if name != "tiny-phi3-long"])
def test_each_family_matches_transformers(family_bundle, name):
    assert mean_error(family_bundle(name), name) < 0.01


def test_calibrated_4_bit_experts_stay_near(tiny_checkpoint, tmp_path):
    name = "tiny-qwen3-moe"
    # Random weights suffer more from rounding than trained ones.
    assert mean_error(compile(tiny_checkpoint(**TINY_FAMILIES[name]), tmp_path / "out", quant="q4"), name) < 0.8


def test_long_context_is_chosen_by_the_compile_and_needs_no_new_weights(family_bundle, tmp_path):
    short = family_bundle("tiny-phi3-long")
    long = compile(short, tmp_path / "long", long_context=True)
    assert [Bundle.open(path).manifest.decoder.limits.context for path in (short, long)] == [64, 1024]
    assert mean_error(long, "tiny-phi3-long") < 0.01


@pytest.mark.real_weights
@pytest.mark.parametrize(
    ("quant", "calibrated", "limit"),
    [("none", False, 0.02), ("q8", False, 0.08), ("q4", False, 0.5), ("q4", True, 0.28)],
)
def test_smollm2_tracks_transformers_over_700_tokens(smol_bundle, quant, calibrated, limit):
    assert mean_error(smol_bundle(quant, calibrated=calibrated), "smollm2-135m-instruct") < limit
