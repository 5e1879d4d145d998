"""A request that a release answered is still answered, with every field that the reply had then."""

import contextlib
import functools
import subprocess
import sys
from importlib.util import find_spec

import pytest

from released.driving import NONSENSE, recorded, reply_facts, send, serving

REQUESTS = recorded("requests")
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def server_of(releases):
    """A function from a request's name to a client of its bundle's server."""
    with contextlib.ExitStack() as stack:
        start = functools.cache(lambda bundle: stack.enter_context(serving(bundle)))
        yield lambda name: start((releases / name).with_name(REQUESTS[name]["bundle"]))


@pytest.mark.parametrize("name", REQUESTS)
def test_reply_has_every_field_that_it_had(server_of, name):
    request = REQUESTS[name]
    # The metrics have no labels until a request has ended.
    server_of(name).get("/health")
    response = send(server_of(name), request)
    assert sorted(set(request["reply"]) - reply_facts(response, request.get("exact", ()))) == [], response.text


@pytest.mark.parametrize("name", [name for name, request in REQUESTS.items() if request.get("read")])
def test_every_field_of_a_request_is_still_read(server_of, name):
    """Unknown fields pass in silence, so only the refusal of nonsense shows that one is known."""
    request, client = REQUESTS[name], server_of(name)
    assert [field for field in request["read"] if send(client, request, **{field: NONSENSE}).status_code != 400] == []


def test_flags_and_the_keys_variable_take_effect(first, tmp_path):
    (template := tmp_path / "template.jinja").write_text("Say {{ messages[0].content }}")
    flags = [
        *("--host=127.0.0.1", "--alias=org/other", f"--chat-template={template}", "--max-context=96"),
        *("--allow-origin=https://example.com", "--allow-host=proxy.example", "--max-queue=4", "--grace-period=1"),
    ]
    with serving(first / "dense", *flags, env={"PRECAST_API_KEY": "secret"}) as client:
        assert client.get("/health").status_code == 200
        refused = client.get("/v1/models")
        assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")
        card = client.get("/v1/models/org/other", headers={"X-Api-Key": "secret"}).json()
        assert (card["id"], card["max_model_len"]) == ("org/other", 96)

        client.headers.update({"Authorization": "Bearer secret", "Origin": "https://example.com"})
        response = client.post("/apply-template", json=HELLO, headers={"Host": "proxy.example"})
        assert response.json()["prompt"] == "Say Hello"
        assert response.headers["Access-Control-Allow-Origin"] == "https://example.com"


_BUILD = """
import sys

def stay_offline(event, arguments):
    assert event not in ("socket.connect", "socket.sendto", "socket.getaddrinfo"), arguments

sys.addaudithook(stay_offline)

import ray
from ray import serve
from precast.server.cluster import build

bundle, template = sys.argv[1:]
assert isinstance(build({"model": bundle}), serve.Application)
application = build({
    "model": bundle, "draft": bundle, "replicas": 3, "threads": 1, "alias": "other", "chat_template": template,
    "allow_origin": ["https://example.com"], "allow_host": ["proxy.example"], "max_queue": 4, "grace_period": 1.5,
    "max_context": 96, "kv_cache_tokens": "512", "max_batch_tokens": 32, "cache_reuse": 0, "speculation": True,
    "mlock": False,
})
front = application._bound_deployment
given = (*front.init_args, *front.init_kwargs.values())
(replica,) = (each._bound_deployment for each in given if isinstance(each, serve.Application))
print(front.name, replica.name, replica.num_replicas, ray.is_initialized())
"""


@pytest.mark.skipif(not find_spec("ray"), reason="This needs the extra `ray`.")
def test_ray_builder_takes_its_arguments_and_names_its_deployments(first):
    command = [sys.executable, "-P", "-c", _BUILD, first / "dense", first / "dense" / "chat_template.jinja"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.stdout == "FrontEnd Replica 3 False\n", result.stderr
