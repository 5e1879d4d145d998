"""Compiled models against transformers in float32, by the mean absolute error of a text's logprobs."""

import numpy as np
import pytest

from precast.compiler import compile
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from support.bundles import score
from support.checkpoints import tiny_config
from support.reference import PROSE, TINY_CHECKPOINTS, TINY_FAMILIES, load_reference

F32_LIMIT = 1e-5
"""For a float32 cache. The error is 3e-6, most of it from the recordings' five decimals."""

USUAL_F16_LIMIT = 0.0018
F16_LIMITS = {
    "tiny-biased-f16": 0.0012,
    "tiny-gemma3": 0.003,
    "tiny-phi3-long": 0.0027,
    "tiny-qwen3": 0.00075,
    "tiny-qwen3.5": 0.00022,
}
"""For an f16 cache, whose rounding is nearly all of the error. A limit is about 1.5 times what is measured."""

WITH_EXPERTS = [name for name, config in TINY_FAMILIES.items() if any("expert" in key for key in tiny_config(**config))]


def mean_error(bundle, recording):
    tokens, expected = load_reference(recording)
    encoded = Tokenizer(Bundle.open(bundle).tokenizer_json).encode(PROSE.read_text(), add_special_tokens=False)
    assert tuple(encoded[: len(tokens)]) == tokens
    return np.abs(score(bundle, tokens) - expected).mean()


@pytest.mark.parametrize("name", TINY_CHECKPOINTS)
def test_tiny_checkpoint_with_awkward_sizes_matches_transformers(tiny_bundle, name):
    assert mean_error(tiny_bundle("none", **TINY_CHECKPOINTS[name]), name) < F16_LIMITS.get(name, USUAL_F16_LIMIT)


@pytest.mark.parametrize("name", [name for name in TINY_FAMILIES if name not in (*WITH_EXPERTS, "tiny-phi3-long")])
def test_each_dense_family_matches_transformers(family_bundle, name):
    assert mean_error(family_bundle(name), name) < F16_LIMITS.get(name, USUAL_F16_LIMIT)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_each_family_with_experts_matches_transformers(family_bundle, name):
    """An f16 cache would flip a router's near ties, and one flip costs more than all the rounding."""
    assert mean_error(family_bundle(name, kv_dtype="f32"), name) < F32_LIMIT


def test_calibrated_4_bit_experts_stay_near(tiny_checkpoint, tmp_path):
    name = "tiny-qwen3-moe"
    bundle = compile(tiny_checkpoint(**TINY_FAMILIES[name]), tmp_path / "out", quant="q4", kv_dtype="f32")
    # Random weights suffer more from rounding than trained ones: the error is 0.49.
    assert mean_error(bundle, name) < 0.55


def test_long_context_is_chosen_by_the_compile_and_needs_no_new_weights(family_bundle, tmp_path):
    short = family_bundle("tiny-phi3-long")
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
