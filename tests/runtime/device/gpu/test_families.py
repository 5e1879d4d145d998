"""Each family, whole, on a GPU."""

import numpy as np
import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.loading import load
from precast.runtime.settings import EngineSettings
from support.fake_model import bits, request_for, run_together
from support.gpu import PLACES, Gpu
from support.matrix import cases_on
from support.reference import load_reference

TOKENS = 75
"""Three of Gemma's windows."""


@pytest.fixture(scope="module", params=[place for place in PLACES if place != "emulated-metal"])
def gpu(request):
    """Metal's emulator runs these kernels one by one, which takes far less time."""
    return Gpu.at(request)


@pytest.mark.parametrize("name", cases_on("cuda"))
def test_family_matches_transformers_with_the_same_bits_in_any_chunks(gpu, family_bundle, tmp_path, name):
    bundle = Bundle.open(gpu.rebuild(family_bundle(name), tmp_path / name))
    tokens, expected = load_reference(name)
    request, answers = request_for(tokens[:TOKENS], max_tokens=2, score_prompt=True), []
    for step_tokens in (512, 16):
        settings = EngineSettings(kv_cache_tokens=128, max_batch_tokens=step_tokens, speculation=False)
        answers += run_together(load(bundle, settings, Tokenizer(bundle.tokenizer_json)).core, [request])
    found = [logprob.value for logprob in answers[0][0].prompt_logprobs]
    assert np.abs(found - expected[: TOKENS - 1]).mean() < 0.01
    assert bits(answers[0]) == bits(answers[1])
