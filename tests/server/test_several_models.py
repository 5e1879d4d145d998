import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

import anthropic
import numpy as np
import ollama
import openai
import pytest

from support import swapping
from support.commands import children_of
from support.encoders import export_bundle
from support.serving import HELLO, serve_process, wait_until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="This reads /proc.")


@pytest.fixture(scope="module")
def server(tiny_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for name in ("a=b", "damaged"):
        shutil.copytree(tiny_bundle(), folder / name)
    (folder / "damaged" / "tokenizer.json").write_text("{")
    models = (folder / "a=b", f"vectors={export_bundle('xlm-roberta')}", folder / "damaged")
    with serve_process(folder, *models, "--threads=1") as clients:
        clients.folder = folder
        yield clients
        assert "Traceback" not in clients.log.read_text()


def states(server):
    return {card.id: card.state for card in server.openai.models.list()}


def test_models_are_listed_and_load_at_first_use(server):
    cards = {card.id: card.abilities for card in server.openai.models.list()}
    assert cards == {"tiny": ["completion", "chat"], "vectors": ["embedding"], "damaged": []}
    with pytest.raises(openai.BadRequestError, match="vectors is an encoder"):
        server.openai.chat.completions.create(model="vectors", messages=HELLO)
    assert states(server)["vectors"] == "unloaded"
    assert server.openai.embeddings.create(model="vectors", input="a cat").model == "vectors"
    assert states(server)["vectors"] == "loaded"
    assert server.metric("precast_prompt_tokens_total", model="vectors") > 0
    assert server.metric("precast_http_requests_total", model="vectors", status="200") == 1


def test_what_was_typed_selects_a_model_and_so_does_a_route_that_only_one_can_answer(server):
    for name in (str(server.folder / "a=b"), None):
        assert server.post("/v1/chat/completions", model=name, messages=HELLO, max_tokens=1)["model"] == "tiny"
    assert "Name a model" in server.http.post("/tokenize", json={"content": "a"}).text
    assert "Name a model" in server.http.get("/tokenizer_info").text


def test_name_that_the_operator_did_not_give_is_not_found_even_if_it_is_a_bundle(server, tiny_bundle):
    with pytest.raises(openai.NotFoundError, match="'tiny', 'vectors', 'damaged'"):
        server.openai.chat.completions.create(model=str(tiny_bundle()), messages=HELLO)
    with pytest.raises(anthropic.NotFoundError):
        server.anthropic.messages.create(model="org/other", messages=HELLO, max_tokens=1)
    assert "org/other" not in server.http.get("/metrics").text


def test_ollamas_client_lists_describes_loads_and_unloads(server):
    client = server.ollama

    def running():
        return {each.model: (each.expires_at - datetime.now(UTC)).total_seconds() for each in client.ps().models}

    listed = {each.model: each for each in client.list().models}
    assert list(listed) == ["tiny:latest", "vectors:latest", "damaged:latest"]
    assert client.generate("tiny:latest", keep_alive=0).done_reason == "unload"
    wait_until(lambda: "tiny:latest" not in running())
    loads = server.metric("precast_model_loads_total", model="tiny")
    assert client.chat("tiny", keep_alive="0s").done_reason == "unload"
    shown = client.show("tiny:latest")
    assert (shown.capabilities, client.show("vectors").capabilities) == (["completion"], ["embedding"])
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 1024
    assert shown.modelinfo["general.parameter_count"] < listed["tiny:latest"].size
    assert server.post("/api/show", name="tiny")["template"] == shown.template != ""
    assert client.pull("tiny").status == "success"
    with pytest.raises(ollama.ResponseError, match="This server has 'tiny', 'vectors'"):
        client.pull("org/other")
    assert server.metric("precast_model_loads_total", model="tiny") == loads

    assert client.chat("tiny", keep_alive="1h").done_reason == "load"
    assert 3000 < running()["tiny:latest"] <= 3600
    assert client.generate("tiny", "a", options={"num_predict": 1}, keep_alive=0).eval_count == 1
    wait_until(lambda: "tiny:latest" not in running())
    client.generate("tiny")
    assert running()["tiny:latest"] > 1e9


def test_ollamas_vectors_have_unit_length_and_its_long_inputs_are_cut(server):
    texts = ["a cat", "a dog"]
    given = np.array([each.embedding for each in server.openai.embeddings.create(model="vectors", input=texts).data])
    unit = given / np.linalg.norm(given, axis=1, keepdims=True)
    np.testing.assert_allclose(server.ollama.embed("vectors", texts).embeddings, unit, atol=1e-6)
    assert server.ollama.embeddings("vectors", "a cat").embedding == given[0].tolist()
    context = server.openai.models.retrieve("vectors").max_model_len
    assert server.ollama.embed("vectors", "a " * 2000).prompt_eval_count == context
    with pytest.raises(ollama.ResponseError, match="too long"):
        server.ollama.embed("vectors", "a " * 2000, truncate=False)


def test_damaged_model_fails_its_own_requests_until_it_is_mended(server, tiny_bundle):
    with pytest.raises(openai.InternalServerError, match=r"tokenizer\.json is truncated"):
        server.openai.chat.completions.create(model="damaged", messages=HELLO)
    assert states(server)["damaged"] == "failed"
    assert server.http.get("/health").status_code == 200
    shutil.copy(tiny_bundle() / "tokenizer.json", server.folder / "damaged")
    assert server.post("/v1/completions", model="damaged", prompt="a")["model"] == "damaged"


def test_health_fails_while_a_lone_model_cannot_load_and_returns_with_no_request(tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle(), tmp_path / "tiny")
    with serve_process(tmp_path, bundle, "--keep-alive=0", "--threads=1") as server:
        wait_until(lambda: "Unloaded tiny" in server.log.read_text())
        away = bundle.rename(tmp_path / "away")
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        assert server.http.get("/health").status_code == 503
        away.rename(bundle)
        assert server.http.get("/health").status_code == 200


def test_with_no_model_the_cached_bundles_that_open_are_offered(tiny_bundle, tmp_path):
    for bundle in (tiny_bundle(), tiny_bundle("q4")):
        shutil.copytree(bundle, tmp_path / bundle.name)
        shutil.copy(f"{bundle}.json", tmp_path)
    (tmp_path / "broken-q8-0123456789").mkdir()
    (tmp_path / "broken-q8-0123456789.json").touch()
    with serve_process(tmp_path, "--threads=1", env={"PRECAST_CACHE": str(tmp_path)}) as server:
        assert states(server) == dict.fromkeys([tiny_bundle().name, tiny_bundle("q4").name], "unloaded")
        assert server.post("/v1/completions", model=tiny_bundle().name, prompt="a")["choices"]


@on_linux
def test_quiet_model_gives_back_its_mappings_and_its_grammar_process(tiny_bundle, tmp_path):
    with serve_process(tmp_path, tiny_bundle(), "--keep-alive=0.05", "--threads=2") as server:
        process = Path(f"/proc/{server.process.pid}")
        for unloads in (1, 2):
            wait_until(lambda unloads=unloads: server.log.read_text().count("Unloaded tiny") == unloads)
            assert tiny_bundle().name not in (process / "maps").read_text()
            assert not children_of(server.process.pid)
            assert server.post("/v1/completions", model="any", prompt="a", regex="yes")["choices"][0]["text"] == "yes"


@on_linux
def test_three_models_in_memory_for_two_keep_their_bits_and_leak_nothing(tiny_bundle, tmp_path):
    bundles = [tiny_bundle(quant) for quant in ("q8", "q4", "none")]
    expected = swapping.answers_alone(tmp_path, bundles, "--threads=1")
    with swapping.with_memory_for_two(tmp_path, bundles, "--threads=2") as server:
        swapping.swap(server, expected, loads=10)
        before = swapping.resources(server, expected)
        swapping.swap(server, expected, loads=35)
        after = swapping.resources(server, expected)
    memory, threads, files, mappings = (late - early for early, late in zip(before, after, strict=True))
    # Threads that read requests start only when needed, and so do connections.
    assert memory < 15e6 and threads <= 4 and files <= 3 and mappings < 40, (before, after)
