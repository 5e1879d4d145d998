from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.loading import load
from precast.runtime.settings import EngineSettings
from support.fake_model import bits, request_for, run_together, tokens_from


def test_a_gpu_restores_its_own_pages_and_not_the_cpus(gpu, rebuilt, tiny_bundle, tmp_path):
    def run(path):
        bundle = Bundle.open(path)
        settings = EngineSettings(kv_cache_tokens=64, speculation=False, prompt_cache=tmp_path)
        core = load(bundle, settings, Tokenizer(bundle.tokenizer_json)).core
        (events,) = run_together(core, [request_for(tokens_from(0, 34), max_tokens=1)])
        core.scheduler.cache.close()
        return events

    _, cold, warm = map(run, (tiny_bundle("q4"), rebuilt(gpu), rebuilt(gpu)))
    assert (cold[0].cached_tokens, warm[0].cached_tokens) == (0, 32)
    assert bits(warm) == bits(cold)
