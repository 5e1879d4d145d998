import contextlib

import numpy as np
import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.engine import Engine
from support.fake_model import request_for
from support.reference import load_reference


@pytest.mark.real_weights
@pytest.mark.parametrize(("quant", "limit"), [pytest.param("q8", 0.08, marks=pytest.mark.matrix), ("q4", 0.5)])
def test_a_long_quantized_prompt_tracks_transformers_to_its_end(smol_bundle, quant, limit):
    tokens, expected = load_reference("smollm2-135m-instruct-long")
    assert len(tokens) == 7368
    with contextlib.closing(Engine(Bundle.open(smol_bundle(quant)))) as engine:
        events = list(engine.generate_blocking(request_for(tokens, score_prompt=True, logprobs=0, max_tokens=16)))
    errors = np.abs([logprob.value for logprob in events[0].prompt_logprobs] - expected)
    stretches = [float(stretch.mean()) for stretch in np.array_split(errors, 7)]
    assert max(stretches) < limit, stretches
    assert len({event.token for event in events}) > 5
