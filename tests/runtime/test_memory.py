"""Memory is measured in a process of its own, which runs this file."""

import json
import sys
from pathlib import Path

import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.engine import Engine, EngineSettings
from precast.runtime.request import Request, Sampling

MB = 2**20


def private_bytes():
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) * 1024


def run_prompts(engine, lengths, salt):
    for length in lengths:
        request = Request(
            prompt=tuple(range(3, 259)) * (length // 256) + tuple(range(3, 3 + length % 256)),
            sampling=Sampling(top_k=length),
            seed=0,
            max_tokens=2,
            logprobs=length % 8,
            score_prompt=length < 70,
            cache_salt=f"{salt} {length}",
        )
        list(engine.generate_blocking(request))
    return private_bytes()


def measure(path):
    bundle = Bundle.open(path)
    before = private_bytes()
    unused = Engine(bundle, EngineSettings(kv_cache_tokens=1_000_000))
    figures = {"unused cache": run_prompts(unused, [5], "") - before}
    engine = Engine(bundle, EngineSettings(kv_cache_tokens=1024))
    largest = run_prompts(engine, [512, 69, 512, 512], "first")
    every_size = run_prompts(engine, range(1, 513), "second")
    again = run_prompts(engine, range(512, 0, -1), "third")
    return figures | {"every size": every_size - largest, "again": again - every_size}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_every_chunk_size_and_unused_pages_cost_none(tiny_bundle):
    from support.commands import output_of

    bundle = tiny_bundle()
    assert Bundle.open(bundle).manifest.decoder.cache_groups[0].page_bytes * 1_000_000 / 16 > 150 * MB
    growth = json.loads(output_of(sys.executable, "-P", __file__, bundle))
    assert growth["unused cache"] < 30 * MB, growth
    assert growth["every size"] < 4 * MB, growth
    assert growth["again"] < MB, growth


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
