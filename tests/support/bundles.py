"""Altering a copy of a bundle, and asking a bundle for an answer."""

import json

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.manifest import checksum
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.engine import Engine, EngineSettings
from precast.runtime.engine.loading import load
from precast.runtime.request import Request, Sampling
from support.fake_model import run_together


def edit_manifest(folder, change, reseal=False):
    """Apply `change` to the manifest's JSON. With `reseal`, it looks as if a compiler had written it so."""
    path = folder / "manifest.json"
    document = json.loads(path.read_bytes())
    change(document)
    if reseal:
        document["checksum"] = checksum(document)
    path.write_text(json.dumps(document))


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)


def score(path, tokens):
    """Return the logprob of each token but the first."""
    engine = Engine(Bundle.open(path), EngineSettings())
    try:
        request = Request(prompt=tuple(tokens), sampling=Sampling(), seed=0, max_tokens=0, score_prompt=True)
        (event,) = engine.generate_blocking(request)
    finally:
        engine.close()
    return [logprob.value for logprob in event.prompt_logprobs]


def run_requests(path, requests, **settings):
    bundle = Bundle.open(path)
    core = load(bundle, EngineSettings(kv_cache_tokens=1024, **settings), Tokenizer(bundle.tokenizer_json)).core
    results = run_together(core, requests)
    core.scheduler.cache.close()
    return results
