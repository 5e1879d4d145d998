"""A Ray cluster of two machines, joined by `precast serve` and then deployed to by Ray's own tools."""

import contextlib
import json
import os
import shutil

import pytest

from support import commands
from support.clusters import (
    CHAT,
    CHATS,
    ENVIRONMENT,
    PATIENCE,
    RAY,
    SERVE,
    replicas_of,
    serve_replicas,
    streaming,
    transcript,
)
from support.serving import Clients, wait_until

HEAD, WORKER = "10.99.0.1", "10.99.0.2"
FLAGS = ["--replicas=2", f"--ray-address={HEAD}:6379"]
KEY = "sesame"
# Ray then gives up on a silent node after about 20 seconds, where it would take over a minute.
IMPATIENT = {"RAY_health_check_timeout_ms": "4000", "RAY_health_check_period_ms": "1000"}


def start_node(machine, address, *flags):
    machine.run("mount", "-t", "tmpfs", "none", "/dev/shm")
    common = [f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000"]
    machine.run(RAY, "start", *common, *flags, env=os.environ | ENVIRONMENT | IMPATIENT | {"PRECAST_API_KEY": KEY})


@pytest.fixture(scope="module")
def nodes(new_machine, tmp_path_factory):
    head = new_machine()
    worker = new_machine(beside=head)
    head.wire(HEAD, worker, WORKER)
    folder = f"/tmp/ray-test-{os.getpid()}"
    start_node(head, HEAD, "--head", f"--temp-dir={folder}", "--disable-usage-stats")
    start_node(worker, WORKER, f"--address={HEAD}:6379", f"--temp-dir={folder}")
    yield head, worker
    head.close()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize(
    ("other", "problem"),
    [pytest.param(None, "has no bundle at", marks=pytest.mark.matrix), ("q4", "has another bundle at")],
)
def test_node_without_the_bundle_is_named(nodes, tiny_bundle, tmp_path, other, problem):
    head, worker = nodes
    bundle = shutil.copytree(tiny_bundle(), tmp_path / "modèles à moi" / "tiny")
    worker.run("mount", "-t", "tmpfs", "none", bundle.parent)
    if other:
        worker.run("cp", "-r", tiny_bundle(other), bundle)
    result = commands.run(*head.enter, *commands.PRECAST, "serve", bundle, *FLAGS, env=ENVIRONMENT)
    assert result.returncode == 1
    assert f"{problem} {bundle}" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    wait_until(lambda: not any("ray::Serve" in line for each in nodes for line in each.processes().values()))


@pytest.mark.matrix
def test_serve_deploy_runs_the_builder_and_scaling_down_drains(nodes, tiny_bundle, tmp_path, expected, request):
    head, _ = nodes
    request.addfinalizer(lambda: head.run(SERVE, "shutdown", "--yes", env=os.environ | ENVIRONMENT))

    def deploy(replicas):
        application = {
            "name": "tiny",
            "route_prefix": "/tiny",
            "import_path": "precast.server.cluster:build",
            "args": {"model": str(tiny_bundle()), "threads": 1, "speculation": False, "grace_period": PATIENCE},
            "deployments": [{"name": "Replica", "num_replicas": replicas}],
        }
        (tmp_path / "serve.yaml").write_text(json.dumps({"proxy_location": "HeadOnly", "applications": [application]}))
        head.run(SERVE, "deploy", tmp_path / "serve.yaml", env=os.environ | ENVIRONMENT)

    deploy(2)
    wait_until(lambda: "127.0.0.1:8000" in head.listening() or "0.0.0.0:8000" in head.listening(), PATIENCE)
    with contextlib.closing(Clients(f"{head.url_for(8000)}/tiny")) as server:
        wait_until(lambda: server.http.get("/health").status_code == 200, PATIENCE)
        assert server.http.post(CHAT, json=CHATS[0]).json()["error"]["code"] == "invalid_api_key"
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        wait_until(lambda: len(replicas_of(server)) == 2, PATIENCE)
        with server.begin(f"/tiny{CHAT}", CHATS[0] | {"max_tokens": 900}, f"X-Api-Key: {KEY}"):
            wait_until(lambda: server.metric("precast_requests_running"))
        wait_until(lambda: not server.metric("precast_requests_running"))
        assert server.metric("precast_generated_tokens_total") < 500

        # Long enough to outlast the command.
        with streaming(server, [body | {"max_tokens": 950} for body in CHATS[:2]]) as streams:
            assert list(replicas_of(server).values()) == [1, 1]
            deploy(1)
            wait_until(lambda: len(replicas_of(server)) == 1)
            assert not any(events[-1]["choices"][0]["finish_reason"] for events in streams)
        for events, start in zip(streams, expected, strict=False):
            (parts,) = transcript(events).values()
            assert parts[:100] == start[0][:100]
            assert parts[-1]["finish_reason"] == "length"
        assert server.metric("precast_resumptions_total") == 0


def test_lost_node_changes_no_stream(nodes, tiny_bundle, tmp_path, expected):
    head, worker = nodes
    with serve_replicas(head, tmp_path, tiny_bundle(), *FLAGS) as server:
        with streaming(server, CHATS) as streams:
            assert {node for (node, _), load in replicas_of(server).items() if load} == {HEAD, WORKER}
            # As in a power cut: no socket is closed, and no process says goodbye.
            worker.run("ip", "link", "set", "wire", "down")
            worker.close()
            assert server.http.get("/health").status_code == 200
            assert [node for node, _ in replicas_of(server)] == [HEAD]
        assert list(map(transcript, streams)) == expected
        assert server.metric("precast_resumptions_total") > 0
        assert transcript(server.events(CHAT, **CHATS[1])) == expected[1]
        head.signal(server.pid, "TERM")
        assert server.process.wait(PATIENCE) == 0
    wait_until(lambda: not any("ServeReplica" in line for line in head.processes().values()))
