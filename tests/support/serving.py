"""Servers for tests: `precast serve` in a process of its own, and the application in front of a scripted model."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import fields

import anthropic
import httpx
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

from precast.runtime.chat.prompts import Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import ContextLengthError
from precast.runtime.request import EngineStats, Logprob, Sampling, TokenEvent
from precast.server.app import create_app
from precast.server.http.access import Access
from precast.server.http.listener import Server, listen, url_of
from precast.server.http.queue import RequestQueue
from precast.server.registry import Registry
from precast.server.served import ServedModel
from support import templates
from support.commands import PRECAST
from support.vocabularies import END, byte_level, guides_for, speak

HELLO = [{"role": "user", "content": "Hello"}]


def wait_until(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(pause)
    return result


class Clients:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
        self.ollama = ollama.Client(url, timeout=120, trust_env=False)

    def close(self):
        for client in (self.http, self.openai, self.anthropic, self.ollama):
            client.close()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.http.post(path, json={**body, "stream": True})
        assert response.status_code == 200, response.text
        return parse_events(response.text)

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def begin(self, path, body=None, headers=""):
        """Send a request, or only its head, on a socket that the caller reads or closes."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        data = b"" if body is None else json.dumps(body).encode()
        if body is not None or not headers:
            headers = f"Content-Length: {len(data)}\r\n{headers}".strip()
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + data)
        return connection


def parse_events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


@contextlib.contextmanager
def serve_process(folder, bundle, *flags, env=None, command=PRECAST):
    """Yield clients of a real server, with its `process`, and its `log` as a path."""
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "serve", bundle, "--port=0", *map(str, flags)],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        wait_until(lambda: "Listening on " in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        with contextlib.closing(Clients(log.read_text().partition("Listening on ")[2].split()[0])) as clients:
            clients.process, clients.log = process, log
            yield clients
    finally:
        process.kill()
        process.wait()


class ScriptedModel:
    """Says its `script`, within the request's real constraint, and then stops."""

    context = 4096
    stalled = False

    def __init__(self, tokenizer=None):
        self.tokenizer = tokenizer or byte_level(plain=["<think>", "</think>", "<tool_call>", "</tool_call>"])
        self._guides = guides_for(self.tokenizer)
        self.reset()

    def reset(self):
        self.script = "Hi."
        self.healthy = True
        self.then = None
        """In place of stopping: an exception to raise, "wait" or "repeat"."""
        self.delay = 0
        """Seconds before each token."""
        self.read = None
        """While this is a number, a request for progress is told it and gets no token."""
        self.requests = []
        self.running = 0
        self.tokens = 0

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt, skip_special_tokens=False)

    def check(self, request):
        if len(request.prompt) >= self.context:
            raise ContextLengthError(len(request.prompt), self.context)

    def stats(self):
        return EngineStats(**{field.name: 0 for field in fields(EngineStats)} | {"running": self.running})

    async def generate(self, request):
        self.requests.append(request)
        guide = self._guides.start(request.constraint) if request.constraint else None
        self.running += 1
        try:
            while request.report_progress and self.read is not None:
                yield TokenEvent(token=None, progress=self.read)
                await asyncio.sleep(0.05)
            for count, token in enumerate(speak(self.tokenizer, guide, self.script), 1):
                if token == END and self.then:
                    break
                await asyncio.sleep(self.delay)
                finish = "stop" if token == END else "length" if count == request.max_tokens else None
                yield self._event(request, token, finish)
                if finish:
                    return
            if isinstance(self.then, Exception):
                raise self.then
            while True:
                await asyncio.sleep(3600 if self.then == "wait" else 0)
                yield self._event(request, 3 + ord("x"), None)
        finally:
            self.running -= 1

    def _event(self, request, token, finish):
        self.tokens += 1
        logprob = None if request.logprobs is None else Logprob(-0.5, ((token, -0.5),) * request.logprobs)
        return TokenEvent(token=token, finish=finish, logprob=logprob, cached_tokens=min(2, len(request.prompt) - 1))


@contextlib.contextmanager
def serve_scripted(template=templates.QWEN, max_queue=64, tokenizer=None, **access):
    """Yield clients of the application, run on a thread, with its `model`."""
    scripted = ScriptedModel(tokenizer)
    model = ServedModel(
        name="org/scripted",
        tokenizer=scripted.tokenizer,
        prompter=template and Prompter(ChatTemplate(template, {}), scripted.tokenizer),
        context=scripted.context,
        default_sampling=Sampling(temperature=0.6, top_k=20),
    )
    with serve_registry(Registry.of(scripted, model), max_queue, **access) as clients:
        clients.model = scripted
        yield clients


@contextlib.contextmanager
def serve_registry(registry, max_queue=64, **access):
    queue = RequestQueue(max_queue)
    server = Server(create_app(registry, queue, Access(**access)), queue, 0, lambda: None)
    with (
        listen("127.0.0.1", 0) as listener,
        contextlib.closing(Clients(url_of(listener))) as clients,
    ):
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield clients
        finally:
            server.should_exit = True
            thread.join()


def precast_under(**caps):
    """Return a `precast` command that runs under resource limits, such as `NOFILE=256`."""
    settings = "".join(f"resource.setrlimit(resource.RLIMIT_{name}, ({cap}, {cap})); " for name, cap in caps.items())
    return (sys.executable, "-P", "-c", f"import resource; {settings}from precast.cli.main import main; main()")


def precast_with_step(statement):
    """Return a `precast` command whose engine runs a statement before each step, with its core as `self`."""
    program = (
        "import time; from precast.runtime.engine.step import EngineCore; from precast.cli.main import main\n"
        "def step(self, step=EngineCore.step):\n"
        f"    {statement}\n"
        "    return step(self)\n"
        "EngineCore.step = step; main()"
    )
    return (sys.executable, "-P", "-c", program)
