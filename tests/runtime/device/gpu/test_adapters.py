import numpy as np
import pytest

from precast.compiler import compile
from support.bundles import run_requests
from support.fake_model import bits, request_for
from support.reference import load_reference


@pytest.mark.matrix
def test_a_gpu_mixes_adapters_with_the_bits_of_each_alone_and_the_logprobs_of_peft(gpu, adapted_bundle, tmp_path):
    with gpu.compiling(with_nvcc=False):
        path = compile(adapted_bundle("none"), tmp_path / "out", target=gpu.target)
    recordings = {"wide": "tiny-lora-wide", "": "tiny-tied-bf16", "narrow": "tiny-lora-narrow"}
    prompt = load_reference("tiny-lora-wide")[0][:7]
    requests = [request_for(prompt, adapter=name, max_tokens=1, score_prompt=True) for name in recordings]
    together = run_requests(path, requests)
    for (event,), recording in zip(together, recordings.values(), strict=True):
        found = [each.value for each in event.prompt_logprobs]
        np.testing.assert_allclose(found, load_reference(recording)[1][:6], atol=0.03)
    assert bits(run_requests(path, requests[2:])[0]) == bits(together[2])
