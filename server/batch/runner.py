"""Answers a batch's lines by calling the server's application, with no socket in between."""

import asyncio
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from starlette.types import Message

from precast.runtime.errors import GenerationError
from precast.server import limits
from precast.server.app import create_app
from precast.server.batch.files import Line, encode_result
from precast.server.http.access import Access
from precast.server.http.queue import RequestQueue
from precast.server.protocols.fields import Document
from precast.server.registry import Registry
from precast.server.served import EngineClient, ServedModel

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank")

RUNNING_LINES = 64
HELD_LINES = 1024
"""Those that run, and those that are done but wait for an earlier one to be written."""
HELD_BYTES = 2**25


class _Request(msgspec.Struct):
    custom_id: str
    url: str
    body: Document
    method: str = "POST"


class _Named(msgspec.Struct):
    custom_id: Any = None


class _BadLineError(Exception):
    """A line that is no request. Its arguments are a code and a message."""


class Runner:
    def __init__(self, engine: EngineClient, model: ServedModel, seed: int) -> None:
        self._engine, self._seed = engine, seed
        # It is `run` that limits the work in hand, so the queue never has to refuse.
        self._app = create_app(Registry.of(engine, model), RequestQueue(2 * RUNNING_LINES * limits.ANSWERS), Access())

    async def run(self, lines: Iterable[Line], write: Callable[[bytes], None]) -> None:
        """Answer many lines at once, and write their results in order."""
        held: deque[asyncio.Task[bytes]] = deque()
        running: dict[asyncio.Task[bytes], int] = {}
        held_bytes = 0

        async def advance() -> None:
            nonlocal held_bytes
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                held_bytes += len(task.result()) - running.pop(task)
            while held and held[0] not in running:
                write(result := held.popleft().result())
                held_bytes -= len(result)

        try:
            for line in lines:
                held_bytes += len(line.data)
                while running and held_bytes > HELD_BYTES:
                    await advance()
                held.append(asyncio.create_task(self._answer(line)))
                running[held[-1]] = len(line.data)
                while len(running) >= RUNNING_LINES or len(held) >= HELD_LINES:
                    await advance()
            while running:
                await advance()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _answer(self, line: Line) -> bytes:
        try:
            request = _read_request(line)
        except _BadLineError as error:
            code, message = error.args
            return encode_result(
                line, _custom_id(line), None, {"code": code, "message": f"Line {line.number} {message}"}
            )
        if request.body.get("seed") in (None, -1):
            digest = hashlib.sha256(b"%d %b" % (self._seed, line.data)).digest()
            request.body["seed"] = int.from_bytes(digest[:7])
        status, reply = await self._post(request.url, msgspec.json.encode(request.body))
        if status == 200:
            _make_repeatable(reply, line.digest)
        elif not self._engine.healthy:
            # No fault of this line's, so it must not be recorded as its result.
            raise GenerationError("The engine has stopped. Run the same command again to go on from here.")
        response = {"status_code": status, "request_id": f"req_{line.digest}", "body": reply}
        return encode_result(line, request.custom_id, response, None)

    async def _post(self, path: str, body: bytes) -> tuple[int, Document]:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        status, reply = 500, bytearray()

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            reply.extend(message.get("body", b""))

        await self._app(
            {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}, inbox.get, send
        )
        return status, msgspec.json.decode(reply)


def _read_request(line: Line) -> _Request:
    if line.too_long:
        most = f"{limits.BODY_BYTES:,} bytes, and {limits.IMAGE_BYTES:,} more of images"
        raise _BadLineError("request_too_large", f"has a body past the limit of {most}.")
    try:
        request = msgspec.json.decode(line.data, type=_Request)
    except msgspec.ValidationError as error:
        raise _BadLineError("invalid_request", f"is not a request with a custom_id, url and body: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise _BadLineError("invalid_json_line", f"is not valid JSON in UTF-8: {error}.") from None
    if request.method.upper() != "POST":
        raise _BadLineError("invalid_method", f"has the method {request.method!r:.20}. It must be POST.")
    if request.url not in URLS:
        raise _BadLineError("invalid_url", f"has the url {request.url!r:.100}. It must be one of {', '.join(URLS)}.")
    if request.body.get("stream"):
        raise _BadLineError("invalid_request", "asks for a stream, which a batch cannot hold. Leave out stream.")
    return request


def _custom_id(line: Line) -> Any:
    """Return the name of a line that is no request, where one can be made out."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(line.data, type=_Named).custom_id
    named = re.match(rb'\{\s*"custom_id"\s*:\s*"([^"\\]{0,512})"', line.data)
    return named and named[1].decode(errors="replace")


def _make_repeatable(reply: Document, digest: str) -> None:
    """Replace what differs from run to run: random ids, times, and how much of the prompt was cached."""
    calls = [call for choice in reply.get("choices", ()) for call in choice.get("message", {}).get("tool_calls", ())]
    for index, item in enumerate([reply, *calls, *reply.get("output", ())]):
        for name in item.keys() & {"id", "call_id"}:
            prefix = re.sub(r"[A-Za-z0-9]+$", "", item[name])
            item[name] = prefix + hashlib.sha256(f"{digest} {index}".encode()).hexdigest()[:24]
    reply.pop("timings", None)
    reply.update(dict.fromkeys(reply.keys() & {"created", "created_at", "completed_at"}, 0))
    for name in reply["usage"].keys() & {"prompt_tokens_details", "input_tokens_details"}:
        reply["usage"][name]["cached_tokens"] = 0
