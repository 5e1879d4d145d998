from pathlib import Path

import pytest

from precast.runtime.cache.sizing import fit
from precast.runtime.errors import SettingsError
from precast.runtime.settings import EngineSettings
from support.fake_model import fake_manifest

GB = 10**9


def sizes(memory, *, token_bytes=50_000, context=8192, models=1, **settings):
    """Return the context and the cached tokens of a model with 1 GB of weights."""
    manifest = fake_manifest(context=context, page_bytes=16 * token_bytes, weight_bytes=GB)
    capacity = fit([manifest] * models, EngineSettings(**settings), int(memory))
    return capacity.context, capacity.managers[0].pages * 16


def test_a_large_machine_gets_a_modest_cache():
    assert sizes(500 * GB) == (8192, 32_768)
    assert sizes(500 * GB, context=131_072) == (32_768, 32_768)
    assert sizes(500 * GB, token_bytes=250_000) == (8192, 16_000)


def test_a_small_machine_gets_three_quarters_of_what_the_weights_leave():
    assert sizes(1.5 * GB) == (6000, 6000)
    assert sizes(2.5 * GB, models=2) == (2992, 2992)


def test_flags_override_the_defaults():
    assert sizes(500 * GB, context=131_072, max_context=100_000) == (100_000, 100_000)
    assert sizes(500 * GB, kv_cache_tokens=100) == (112, 112)
    assert sizes(500 * GB, kv_cache_tokens=1_000_000, max_context=50) == (50, 1_000_000)
    assert sizes(1.5 * GB, max_context=8000) == (8000, 8000)


@pytest.mark.parametrize(
    ("memory", "settings", "message"),
    [
        (0.9 * GB, {}, "1.0 GB for weights.* 900 MB of memory is available.*smaller model"),
        (1.5 * GB, {"max_context": 8192}, "410 MB for a cache of 8192 tokens.*--max-context to 8000"),
        (1.5 * GB, {"kv_cache_tokens": 100_000}, "5.0 GB for a cache.*1.5 GB of memory.*--kv-cache-tokens to 8000"),
        (9 * GB, {"max_context": 9000}, "9000.*8192"),
        (9 * GB, {"max_context": 4096, "kv_cache_tokens": 1024}, "4096.*1024"),
        (9 * GB, {"max_batch_tokens": 513}, "513.*512"),
        (9 * GB, {"threads": 0}, "--threads.*at least 1"),
        (9 * GB, {"cache_reuse": -1}, "--cache-reuse"),
        (9 * GB, {"draft": Path("small"), "speculation": False}, "--draft.*--no-speculation"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(memory, settings, message):
    with pytest.raises(SettingsError, match=message):
        sizes(memory, **settings)
