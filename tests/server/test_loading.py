import pytest

from precast.runtime.bundle.files import Contents
from precast.runtime.engine.components import footprint
from precast.runtime.settings import EngineSettings
from precast.server.loading import Budget
from released.driving import RELEASES


@pytest.mark.parametrize(
    ("needs", "shares"),
    [([10], [100]), ([10, 20, 40], [20, 30, 50]), ([40] * 3, [50] * 3), ([70, 70, 10], [80, 80, 20])],
)
def test_models_that_fit_together_divide_what_is_left(needs, shares):
    budget = Budget(lambda: 200, limit=100)
    budget.needs = dict(enumerate(needs))
    assert list(map(budget.share_of, budget.needs)) == shares


def test_room_shrinks_when_another_program_takes_memory():
    free = [100]
    budget = Budget(lambda: free[0], limit=None)
    budget.held = {"a": 30, "b": 20}
    assert (budget.room_beside(["a", "b"]), budget.room_beside(["a"])) == (50, 70)
    free[0] = 10
    assert (budget.room_beside(["a", "b"]), budget.room_beside(["a"])) == (10, 30)


@pytest.mark.parametrize("name", ["dense", "recurrent", "windowed.precast", "latent.precast", "encoder.precast"])
def test_any_share_from_the_least_upwards_holds_the_context_and_a_full_cache(name):
    manifests = [Contents(min(RELEASES.glob(f"*/{name}"))).manifest]
    alone = footprint(manifests, EngineSettings(), 10**9)
    for extra in (0, 10**5, 10**6, 10**8):
        memory = alone.least_bytes + extra
        shared = footprint(manifests, EngineSettings(max_context=alone.context), memory)
        assert shared.context == alone.context and alone.least_bytes <= shared.most_bytes <= memory
