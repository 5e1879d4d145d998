"""A real server among many clients: the same bits, every page returned, and flat memory."""

import asyncio
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.serving import precast_with_step, serve_process, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def idle(server):
    names = ("precast_requests_running", "precast_requests_waiting", "precast_cache_pages_in_use")
    return not any(map(server.metric, names))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def slow(tiny_bundle, tmp_path_factory):
    """Takes 4 tokens a step, slowly enough to be caught in any state, and has room for one long request."""
    flags = ["--threads=1", "--max-batch-tokens=4", "--kv-cache-tokens=1024", "--no-speculation"]
    command = precast_with_step("time.sleep(0.02)")
    with serve_process(tmp_path_factory.mktemp("slow"), tiny_bundle(), *flags, command=command) as clients:
        yield clients


def test_sixteen_at_once_give_the_bits_of_each_alone(tiny):
    kinds = [{"temperature": 0}, {"top_p": 0.9}, {"presence_penalty": 1}, {"response_format": {"type": "json_object"}}]

    def ask(index, salt):
        reply = tiny.openai.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": f"Question {index}. " * (1 + index)}],
            max_tokens=40,
            seed=index,
            logprobs=True,
            top_logprobs=3,
            extra_body={"cache_salt": salt},
            **kinds[index % 4],
        )
        return reply.choices[0]

    alone = [ask(index, f"alone {index}") for index in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16), itertools.repeat("together"))) == alone


def test_cache_hits_are_reported_and_kept_apart_by_salt(tiny):
    body = {"prompt": list(range(10, 110)), "temperature": 0, "logprobs": 1}
    replies = [tiny.post(COMPLETIONS, **body, cache_salt=salt) for salt in ("one", "one", "other")]
    assert list(map(cached, replies)) == [0, 96, 0]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]
    assert cached(tiny.post(COMPLETIONS, **body, n=4, cache_salt="a third")) == 0


def test_ask_again_cancel_and_ask_again(slow):
    body = {"messages": [{"role": "user", "content": "1" * 60}], "max_tokens": 12, "seed": 1, "logprobs": True}
    first, second = (slow.post(CHAT, **body, ignore_eos=True) for _ in range(2))
    with slow.http.stream("POST", CHAT, json=body | {"stream": True, "max_tokens": 900, "ignore_eos": True}) as stream:
        next(stream.iter_lines())
    third = slow.post(CHAT, **body, ignore_eos=True)
    assert first["choices"] == second["choices"] == third["choices"]
    assert cached(first) < cached(second) == cached(third)
    wait_until(lambda: idle(slow), seconds=10)


@pytest.mark.parametrize("stream", [False, True])
def test_hang_up_while_queued_in_prefill_or_decoding_stops_the_work(slow, stream):
    def begin(length):
        body = {"prompt": [50] * length, "max_tokens": 1000, "ignore_eos": True, "cache_salt": f"{stream} {length}"}
        return slow.begin(COMPLETIONS, body | {"stream": stream})

    before = slow.metric("precast_generated_tokens_total")
    with begin(1000):
        wait_until(lambda: slow.metric("precast_requests_running") == 1)
        with begin(999):
            wait_until(lambda: slow.metric("precast_requests_waiting") == 1)
        wait_until(lambda: slow.metric("precast_requests_waiting") == 0)
    wait_until(lambda: idle(slow))
    assert slow.metric("precast_generated_tokens_total") == before
    with begin(1):
        wait_until(lambda: slow.metric("precast_generated_tokens_total") > before)
    wait_until(lambda: idle(slow))
    assert slow.metric("precast_generated_tokens_total") < before + 200


def test_dead_engine_fails_its_requests_and_health(tiny_bundle, tmp_path):
    with serve_process(
        tmp_path, tiny_bundle(), command=precast_with_step("assert self.generated_tokens < 5")
    ) as server:
        assert "engine has stopped" in server.events(COMPLETIONS, prompt="a", ignore_eos=True)[-1]["error"]["message"]
        assert server.http.get("/health").status_code == 503
        assert server.http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 503


async def post_all(url, bodies, at_once):
    """Post from `at_once` connections, with a client each: httpx's pool is slow when it is large."""
    responses, pending = {}, iter(enumerate(bodies))

    async def work():
        async with httpx.AsyncClient(base_url=url, timeout=120, verify=False, trust_env=False) as client:
            for index, body in pending:
                responses[index] = await client.post(COMPLETIONS, json=body)

    await asyncio.gather(*(work() for _ in range(at_once)))
    return [responses[index] for index in range(len(bodies))]


def test_two_hundred_clients_get_the_right_answer_or_a_429(tiny_bundle, tmp_path):
    bodies = [{"prompt": [10 + index] * 40, "seed": index, "logprobs": 0, "ignore_eos": True} for index in range(200)]
    flags = ["--threads=1", "--max-queue=48", "--kv-cache-tokens=1024"]
    command = precast_with_step("time.sleep(0.02 * (len(self.scheduler.running) > 1))")
    with serve_process(tmp_path, tiny_bundle(), *flags, command=command) as server:
        responses = asyncio.run(post_all(server.url, bodies, 200))
        assert {response.status_code for response in responses} == {200, 429}
        for body, response in zip(bodies, responses, strict=True):
            if response.status_code == 200:
                assert response.json()["choices"] == server.post(COMPLETIONS, **body, cache_salt="alone")["choices"]
            else:
                assert response.headers["retry-after"] == "1"
        wait_until(lambda: idle(server))


@pytest.mark.skipif(sys.platform != "linux", reason="Resident memory is read from /proc.")
def test_memory_is_flat_once_the_cache_is_full(tiny_bundle, tmp_path):
    def resident_after(start, stop):
        bodies = [
            {
                "prompt": " ".join(f"{index:04}" * 6),
                "max_tokens": 4,
                "stream": index % 2 == 0,
                "logprobs": 2,
                "n": 1 + index % 3 // 2,
            }
            | ({"json_schema": {"const": index}} if index % 5 == 0 else {})
            for index in range(start, stop)
        ]
        assert {response.status_code for response in asyncio.run(post_all(server.url, bodies, 16))} == {200}
        return server.metric("process_resident_memory_bytes")

    # The tokenizer keeps 2 or 3 MB for each call that has ever run beside another, which is down to chance.
    in_turn = "from precast.server import workers; workers._LANES = dict.fromkeys(workers._LANES, 1)"
    command = sys.executable, "-P", "-c", f"{in_turn}; from precast.cli.main import main; main()"
    with serve_process(tmp_path, tiny_bundle(), "--threads=1", "--kv-cache-tokens=2048", command=command) as server:
        warm = resident_after(0, 600)
        assert server.metric("precast_cache_pages_cached") > 0.8 * server.metric("precast_cache_pages")
        growth = resident_after(600, 2600) - warm
    assert growth < 2 * 2**20
