"""Driving precast from outside, as a user's program does. Nothing here imports precast or the other tests' support."""

import contextlib
import json
import os
import re
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

RELEASES = Path(__file__).parent.parent / "fixtures" / "released"
PRECAST = Path(sysconfig.get_path("scripts"), "precast")

NONSENSE = [[-1.5]]
"""A value that no field of a request can take."""

_ENUMERATED = {"code", "finish_reason", "model", "object", "param", "role", "status", "stop_reason", "type"}


def recorded(name):
    """Map `VERSION/KEY` to each entry of the file `name`.json of every release."""
    files = sorted(RELEASES.glob(f"*/{name}.json"))
    assert files
    return {f"{file.parent.name}/{key}": entry for file in files for key, entry in json.loads(file.read_text()).items()}


def attempt(*arguments, env=None, input=""):
    command, environment = [PRECAST, *map(str, arguments)], os.environ | (env or {})
    return subprocess.run(command, env=environment, input=input, capture_output=True, text=True, timeout=600)


def precast(*arguments, **options):
    """Return the standard output of a command that must succeed."""
    result = attempt(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextlib.contextmanager
def serving(*arguments, env=None):
    """Yield an HTTP client of `precast serve`, which must then end with status 0 on SIGTERM."""
    command = [PRECAST, "serve", "--port=0", "--threads=1", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=os.environ | (env or {}), stdin=subprocess.DEVNULL, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 600
            while not (address := re.search(r"Listening on (\S+)\s", said := Path(log.name).read_text())):
                assert process.poll() is None and time.monotonic() < deadline, said
                time.sleep(0.02)
            with httpx.Client(base_url=address[1], timeout=120, trust_env=False) as client:
                yield client
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def send(client, request, **changes):
    """Send a request's `body` to its `path`, or GET the path if it has none."""
    if "body" not in request:
        return client.get(request["path"])
    return client.post(request["path"], json=request["body"] | changes)


def reply_facts(response, exact=()):
    """What a client may rely on in a reply, whole or streamed, as a set to which a later release may only add."""
    media_type = response.headers["content-type"].partition(";")[0]
    found = {f"HTTP {response.status_code} {media_type}"}
    if media_type == "application/json":
        found.update(facts(response.json(), exact))
    elif media_type == "text/event-stream":
        for line in response.text.split("\n"):
            if line.startswith("data: {"):
                found.update(facts([json.loads(line.removeprefix("data: "))], exact))
            elif line:
                found.add(line)
    elif media_type == "text/plain":
        for family in text_string_to_metric_families(response.text):
            if family.name.startswith("precast_") and not family.name.endswith("_created"):
                found.add(f"{family.type} {family.name}")
                found.update(f"{family.name} by {label}" for sample in family.samples for label in sample.labels)
    return found


def facts(value, exact=(), path="$"):
    """Yield the path of each field of a JSON document, and its type. A field named in `exact` gives its value."""
    yield path
    name = path.rpartition(".")[2]
    if value is None:
        return
    if name in exact or (name in _ENUMERATED and isinstance(value, str)):
        yield f"{path} = {json.dumps(value)}"
    elif isinstance(value, dict):
        for key, item in value.items():
            # The keys of a completion's top logprobs are tokens, not names.
            is_token = path.endswith("logprobs.top_logprobs[]")
            yield from facts(item, exact, f"{path}.{'*' if is_token else key}")
    elif isinstance(value, list):
        yield f"{path}: list"
        for item in value:
            tag = item.get("type", "") if isinstance(item, dict) else ""
            yield from facts(item, exact, f"{path}[{tag}]")
    else:
        yield f"{path}: {'string' if isinstance(value, str) else 'boolean' if isinstance(value, bool) else 'number'}"
