"""Models that see, against what transformers gave for the same chat."""

import numpy as np
import pytest

from precast.runtime import Model
from support.seeing import MODELS, recorded_chat, recording


def scores(model, **options):
    completion = model.chat(recorded_chat(), add_generation_prompt=False, score_prompt=True, max_tokens=0, **options)
    return [each.value for each in completion.prompt_logprobs]


@pytest.mark.parametrize("name", MODELS)
def test_a_chat_with_two_images_has_transformers_tokens_and_logprobs(seeing_bundle, name):
    expected = recording(name)
    with Model(seeing_bundle(name), threads=1) as model:
        assert model.encode(recorded_chat(), add_generation_prompt=False) == expected["tokens"]
        assert np.abs(np.subtract(scores(model), expected["logprobs"])).max() < 3e-4
