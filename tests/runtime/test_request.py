import dataclasses
import pickle
import tracemalloc
from types import SimpleNamespace

import pytest

from precast.runtime import Logprob, RequestError
from precast.runtime.engine.admission import Admission
from precast.runtime.request import Sampling
from support.fake_model import VOCABULARY, bits, fake_core, fake_manifest, request_for, run_together


def admission():
    return Admission(fake_manifest(context=256, windows=[None]), SimpleNamespace(size=VOCABULARY), 256)


def test_a_logprob_is_small_and_still_a_plain_dataclass():
    tracemalloc.start()
    kept = [Logprob(-0.1, [(1000 + rank, -0.1 * rank) for rank in range(20)]) for _ in range(2000)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 500 * len(kept)
    assert dataclasses.astuple(kept[0]) == (-0.1, tuple((1000 + rank, -0.1 * rank) for rank in range(20)))
    assert {pickle.loads(pickle.dumps(kept[0])), dataclasses.replace(kept[1])} == {kept[2]}
    assert repr(Logprob(0.5, ((1, 0.25),))) == "Logprob(value=0.5, top=((1, 0.25),))"


def test_choices_read_their_logit_bias_once():
    class Counting(dict):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    bias = Counting.fromkeys(range(1, VOCABULARY), -100)
    sampling = Sampling(logit_bias=bias)
    requests = [request_for([1], sampling=sampling, choice=choice, max_tokens=1) for choice in range(128)]
    for request in requests:
        admission().check(request)
    assert {bits(events)[0][0] for events in run_together(fake_core(), requests)} == {0}
    assert bias.passes == 1


@pytest.mark.parametrize(
    "fields",
    [{"min_tokens": 9}, {"min_tokens": -1}, {"stop_token_ids": (VOCABULARY,)}, {"stop_token_ids": (1,) * 257}],
)
def test_bad_stopping_fields_are_refused_by_name(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        admission().check(request_for([1], max_tokens=8, **fields))
