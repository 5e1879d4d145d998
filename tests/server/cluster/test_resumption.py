"""The front end and a replica's worker with no Ray between them, so that a replica can die at an exact token."""

import asyncio
import contextlib
import pickle
from dataclasses import replace

import pytest

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.admission import Admission
from precast.runtime.engine.engine import Engine, EngineSettings
from precast.runtime.errors import GenerationError, InputLengthError, RequestError
from precast.runtime.request import Constraint, Request, Sampling
from precast.server.cluster import client
from precast.server.cluster.messages import Attempt, Declined, Lost
from precast.server.cluster.spec import memory_share, threads_each
from precast.server.cluster.worker import ReplicaWorker
from precast.server.errors import ApiError
from support.clusters import CHAT
from support.commands import PRECAST, run
from support.serving import HELLO, serve_process

REQUEST = Request(
    prompt=tuple(range(10, 50)),
    sampling=Sampling(frequency_penalty=0.7, dry_multiplier=1, xtc_probability=0.3),
    seed=5,
    max_tokens=12,
    logprobs=2,
    score_prompt=True,
    constraint=Constraint(grammar="start: /[a-f]{3}(-[0-9]{2}){20}/"),
)


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with contextlib.closing(Engine(Bundle.open(tiny_bundle()), EngineSettings(threads=1))) as engine:
        yield engine


class Mortal:
    """A transport whose replicas each die after so many tokens."""

    def __init__(self, engine, lives):
        self.attempts = []
        self._worker, self._lives = ReplicaWorker(engine, "bundle"), iter(lives)

    async def send(self, attempt):
        self.attempts.append(attempt)
        left = next(self._lives, 1000)
        async with contextlib.aclosing(self._worker.run(attempt)) as messages:
            async for message in messages:
                if not isinstance(message, list):
                    yield pickle.loads(pickle.dumps(message))
                    return
                if message[:left]:
                    yield message[:left]
                left -= len(message)
                if left <= 0:
                    yield Lost()

    async def poll(self):
        return []


def answer(engine, transport, request=REQUEST, fingerprint="bundle"):
    async def read():
        replicas = client.ClusterClient(
            transport, fingerprint, Admission(engine.bundle.manifest, engine.tokenizer, 1024)
        )
        return [replace(event, cached_tokens=0) async for event in replicas.generate(request)]

    return asyncio.run(read())


@pytest.mark.parametrize("lives", [[0], [1], [11], [12], [0, 0], [3, 1], [5, 6]])
def test_answer_is_the_same_wherever_its_replicas_die(engine, lives):
    expected = [replace(event, cached_tokens=0) for event in engine.generate_blocking(REQUEST)]
    transport = Mortal(engine, lives)
    assert answer(engine, transport) == expected
    assert [attempt.alone for attempt in transport.attempts] == [False, False, True][: len(lives) + (sum(lives) < 12)]


def test_third_death_is_the_last(engine):
    transport = Mortal(engine, [1, 1, 1])
    with pytest.raises(GenerationError, match="3 replicas died"):
        answer(engine, transport)
    assert len(transport.attempts) == 3


def test_refusal_is_passed_on_and_not_retried(engine):
    transport = Mortal(engine, [])
    with pytest.raises(RequestError, match="missing"):
        answer(engine, transport, replace(REQUEST, constraint=Constraint(grammar="start: missing")))
    assert len(transport.attempts) == 1
    error = pickle.loads(pickle.dumps(InputLengthError(9, 8, "It")))
    assert (type(error), str(error)[:15], error.context, error.field) == (
        InputLengthError,
        "It has 9 tokens",
        8,
        "input",
    )


def test_replica_of_another_bundle_generates_nothing_and_the_wait_for_one_ends(engine, monkeypatch):
    monkeypatch.setattr(client, "NO_REPLICA_SECONDS", 0.1)
    before = engine.stats().generated_tokens
    with pytest.raises(ApiError, match="No replica") as raised:
        answer(engine, Mortal(engine, []), fingerprint="another")
    assert (raised.value.status, engine.stats().generated_tokens) == (503, before)


def test_request_that_must_be_alone_waits_for_those_running_and_keeps_out_new_ones(engine):
    async def scene():
        worker = ReplicaWorker(engine, "bundle")
        first, suspect, late, later = (
            worker.run(Attempt(work=REQUEST, fingerprint="bundle", alone=alone))
            for alone in (False, True, False, False)
        )
        await anext(first)
        waiting = asyncio.ensure_future(anext(suspect))
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        assert isinstance(await anext(late), Declined)
        await first.aclose()
        assert isinstance(await waiting, list)
        await suspect.aclose()
        assert isinstance(await anext(later), list)

    asyncio.run(scene())


def test_replicas_divide_cores_and_all_memory_but_the_weights():
    assert [threads_each([16], replicas) for replicas in (1, 3, 16, 20)] == [16, 5, 1, 1]
    assert threads_each([0, 8, 8, 4], 5) == 4
    assert memory_share(10_000, 4_000, 1 / 3) == 6_000
    assert memory_share(3_000, 4_000, 1 / 3) == 3_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray-address=head:6379"], "no use without --replicas"),
        (["--replicas=2", "--ray-address=ray://head:10001"], "cannot stream"),
        (["--replicas=2", "--ray-address=http://head:8265"], "HOST:PORT"),
        (["--replicas=2", "--device=1"], "Ray gives each replica a GPU"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_ray_starts(flags, message):
    result = run(*PRECAST, "serve", "never read", *flags)
    assert (result.returncode, message in result.stderr) == (2, True)


def test_single_server_never_imports_ray(tiny_bundle, tmp_path):
    (tmp_path / "ray.py").write_text("import os; os._exit(3)")
    with serve_process(tmp_path, tiny_bundle(), env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.post(CHAT, messages=HELLO, max_tokens=1)["usage"]["completion_tokens"] == 1
        assert server.metric("precast_healthy") == 1
