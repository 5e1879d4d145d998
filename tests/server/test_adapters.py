"""A request's `model` chooses an adapter."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from precast.runtime import Model
from support.clusters import serve_replicas
from support.commands import PRECAST
from support.namespaces import Machine, require_isolated_ray
from support.serving import HELLO, serve_process

NAMES = ["tiny", "wide", "narrow"]


def check_server(server, bundle):
    listed = server.http.get("/v1/models").json()["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [
        ("tiny", None),
        ("wide", "tiny"),
        ("narrow", "tiny"),
    ]
    options = {"max_tokens": 6, "temperature": 0}

    def ask(name):
        reply = server.post("/v1/chat/completions", model=name, messages=HELLO, logprobs=True, **options)
        assert reply["model"] == name
        return tuple(each["logprob"] for each in reply["choices"][0]["logprobs"]["content"])

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(ask, NAMES * 2))
    with Model(bundle, threads=1) as model:
        answers = [model.chat(HELLO, adapter=name, logprobs=0, **options) for name in (None, *NAMES[1:])]
    assert found == [tuple(each.value for each in answer.logprobs) for answer in answers] * 2
    assert len(set(found)) == 3
    unknown = server.http.post("/v1/chat/completions", json={"model": "other", "messages": HELLO})
    assert (unknown.status_code, "'narrow'" in unknown.text) == (404, True)


def test_each_name_gives_its_adapters_answer(adapted_bundle, tmp_path):
    with serve_process(tmp_path, adapted_bundle(), "--threads=1") as server:
        check_server(server, adapted_bundle())


@pytest.mark.matrix
def test_replicas_serve_adapters(adapted_bundle, tmp_path):
    require_isolated_ray()
    with (
        contextlib.closing(Machine(None)) as machine,
        serve_replicas(machine, tmp_path, adapted_bundle(), "--replicas=2") as server,
    ):
        check_server(server, adapted_bundle())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["serve", "tiny", "--lora=a", "--lora=b"], "--adapter NAME=PATH"),
        (["serve", "tiny", "--adapter=./sql"], "as NAME=PATH"),
        (["serve", "tiny", "--adapter=a=b", "--adapter=a=c"], "Two adapters are named 'a'"),
    ],
)
def test_mistaken_flags_are_refused(arguments, named):
    result = subprocess.run([*PRECAST, *arguments], capture_output=True, text=True, check=False)
    assert (result.returncode, named in result.stderr) == (2, True), result.stderr
