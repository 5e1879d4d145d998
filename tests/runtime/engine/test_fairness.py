import pytest

from precast.runtime.cache.sequence import Sequence
from support.fake_model import bits, fake_core, request_for, run_together, tokens_from

PROMPTS = [request_for(tokens_from(seed, 3), call=1, max_tokens=12, logprobs=None) for seed in range(256)]
CHOICES = [
    request_for(tokens_from(0, 17), call=1, choice=choice, max_tokens=12, logprobs=None) for choice in range(128)
]


def new_core(**model):
    core = fake_core(**{"pages": 512, "step_tokens": 128} | model)
    core.scheduler.pacer.allowance, core.scheduler.pacer.record = 1e9, lambda batch, seconds: None
    return core


@pytest.mark.parametrize(
    ("batch", "model"),
    [(PROMPTS, {}), (CHOICES, {}), (PROMPTS[:40], {"pages": 16}), (PROMPTS[:40], {"states": 6})],
    ids=["seats", "choices", "pages", "slots"],
)
def test_a_newcomer_is_answered_at_once_beside_a_batch_whose_bits_do_not_change(batch, model):
    core, results = new_core(**model), {Sequence(request, 256): [] for request in batch}

    def step():
        for sequence, event in core.step():
            results[sequence].append(event)

    for sequence in results:
        core.add(sequence)
    for _ in range(8):
        step()
    core.add(newcomer := Sequence(request_for(tokens_from(999, 30), max_tokens=1), 256))
    results[newcomer] = []
    step()
    assert newcomer.computed or results[newcomer]
    # The oldest prompt may have had some of its tokens.
    step()
    assert results.pop(newcomer)
    while core.busy:
        step()
    assert list(map(bits, results.values())) == list(map(bits, run_together(new_core(**model), batch)))


def test_a_lone_batch_takes_the_steps_of_separate_requests():
    def steps(call):
        core = new_core(step_tokens=16)
        run_together(core, [request_for(tokens_from(seed, 5), call=call) for seed in range(40)])
        return core.executor.program.steps

    assert steps(1) == steps(None)


def test_two_batches_get_equal_seats():
    core = new_core(step_tokens=8)
    for call in (1, 2):
        for seed in range(20):
            core.add(Sequence(request_for([seed], call=call, max_tokens=50), 256))
        core.step()
    assert [sequence.call for sequence in core.scheduler.running] == [1] * 4 + [2] * 4


def test_calls_take_turns_where_they_outnumber_the_seats():
    core = new_core(step_tokens=1)
    for call in (1, 1, 1, 2, 2, 3):
        core.add(Sequence(request_for([call], call=call, max_tokens=1), 256))
    assert [sequence.call for _ in range(6) for sequence, _ in core.step()] == [1, 2, 3, 1, 2, 1]
