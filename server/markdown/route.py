"""POST /markdown

A child process does the work. A lexer's regular expression can run for minutes on odd code, and would hold the GIL,
and so every answer, all that time. Only on a process's main thread can it be interrupted.
"""

import asyncio
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from precast.runtime.errors import RequestError
from precast.server import limits
from precast.server.errors import ApiError
from precast.server.protocols.fields import Document, parse
from precast.server.workers import Workers


class Body(msgspec.Struct):
    text: str


def _read(data: bytes) -> str:
    limits.check_fields(data)
    text = parse(data, Body, {}).text
    limits.check_size("The length of the text", len(text), limits.MARKDOWN_CHARACTERS, "text")
    return text


class Renderer:
    """Renders one text at a time. Its process starts with the first."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._thread = ThreadPoolExecutor(1, "precast-markdown")
        self._process: subprocess.Popen[bytes] | None = None

    async def answer(self, body: bytes) -> Document:
        text = await self._workers.run(lambda: _read(body), len(body))
        return await asyncio.wrap_future(self._thread.submit(self._exchange, text))

    def _exchange(self, text: str) -> Document:
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(text) + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            _stop(self._process)
            raise ApiError(500, "The process that renders Markdown has ended. Retry the request.", code="server_error")
        reply = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        if "error" in reply:
            raise RequestError(msgspec.json.decode(reply["error"]), "text")
        return reply

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "precast.server.markdown.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            # Out of reach of Ctrl-C, which is this process's to handle.
            process_group=0,
        )
        weakref.finalize(self, _stop, process)
        return process


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
