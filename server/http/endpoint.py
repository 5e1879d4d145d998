"""One POST from its first byte to its last: admitted, read, translated, generated and written."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from precast.runtime.chat.answers import Answer
from precast.runtime.request import TokenEvent
from precast.server import limits
from precast.server.errors import ApiError, json_response
from precast.server.http.queue import RequestQueue, Ticket
from precast.server.metrics import ERROR_KEY, REPLY_KEY
from precast.server.protocols.fields import Document
from precast.server.protocols.replies import Deferred, Reply
from precast.server.served import EngineClient, ServedModel

Translate = Callable[[bytes, ServedModel], Reply | Deferred | Document]
"""Reads a body, and returns what is left to do or the finished result."""

HUNG_UP = 499

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx would hold the events back.
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Service:
    """What all requests share."""

    engine: EngineClient
    model: ServedModel
    queue: RequestQueue
    workers: ThreadPoolExecutor

    def require_health(self) -> None:
        if not self.engine.healthy:
            raise ApiError(503, "The engine has stopped, and the server must be restarted.", code="engine_stopped")


class Endpoint:
    """One POST. Like Starlette's `HTTPEndpoint`, it is made for a request and then awaited."""

    def __init__(self, service: Service, translate: Translate, scope: Scope, receive: Receive, send: Send) -> None:
        self._translate = translate
        self._service = service
        self._scope = scope
        self._receive = receive
        self._send = send
        self._streaming: Reply | None = None
        self._writing_since: float | None = None

    def __await__(self) -> Generator[Any, None, None]:
        return self._run().__await__()

    async def _run(self) -> None:
        try:
            async with self._service.queue.admit() as ticket:
                body = await self._read_body()
                watcher = asyncio.create_task(self._watch(ticket))
                try:
                    response = await self._answer(body, ticket)
                finally:
                    watcher.cancel()
        except Exception as error:
            await self._fail(ApiError.of(error))
        else:
            if response is not None:
                await response(self._scope, self._receive, self._send)

    async def _read_body(self) -> bytes:
        # Starlette's own limit answers in plain text, where clients expect their protocol's error.
        too_large = ApiError(413, f"The body is past the limit of {limits.BODY_BYTES:,} bytes.")
        request, body = Request(self._scope, self._receive), bytearray()
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limits.BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limits.BODY_BYTES:
                        raise too_large
        except ClientDisconnect:
            raise ApiError(HUNG_UP, "The client hung up.") from None
        except TimeoutError:
            message = f"The body did not arrive within {limits.STALL_SECONDS:g} seconds."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return bytes(body)

    async def _watch(self, ticket: Ticket) -> None:
        """Interrupt the request once its client has gone, or has long stopped reading."""
        while self._writing_since is None or time.monotonic() - self._writing_since < limits.STALL_SECONDS:
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.STALL_SECONDS / 4):
                    if (await self._receive())["type"] == "http.disconnect":
                        break
        ticket.interrupt(ApiError(HUNG_UP, "The client hung up, or stopped reading."))

    async def _answer(self, body: bytes, ticket: Ticket) -> Response | None:
        """Return the response, or None once it has been streamed."""
        service, loop = self._service, asyncio.get_running_loop()
        reply = await loop.run_in_executor(service.workers, self._prepare, body)
        if isinstance(reply, Response):
            return reply
        if not isinstance(reply, Reply):
            return await loop.run_in_executor(service.workers, json_response, await reply(service.engine))
        service.require_health()
        service.queue.reserve(ticket, len(reply.answers))
        self._scope[REPLY_KEY] = reply
        async with aclosing(_read_tokens(service.engine, reply.answers)) as tokens:
            async for answer, token in tokens:
                deltas = reply.read(answer, token)
                if not reply.stream:
                    continue
                # Only with the first token is it known that the request was accepted, and so what its status is.
                if self._streaming is None:
                    self._streaming = reply
                    await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await self._write(reply.opening() + reply.update(answer, deltas))
                elif events := reply.update(answer, deltas):
                    await self._write(events)
        if not reply.stream:
            return await loop.run_in_executor(service.workers, lambda: json_response(reply.whole()))
        await self._write(reply.closing(), more=False)
        return None

    def _prepare(self, body: bytes) -> Reply | Deferred | Response:
        reply = self._translate(body, self._service.model)
        if isinstance(reply, dict):
            return json_response(reply)
        if isinstance(reply, Reply):
            for answer in reply.answers:
                if answer.request.choice == 0:
                    self._service.engine.check(answer.request)
        return reply

    async def _write(self, events: bytes, more: bool = True) -> None:
        self._writing_since = time.monotonic()
        await self._send({"type": "http.response.body", "body": events, "more_body": more})
        self._writing_since = None

    async def _fail(self, error: ApiError) -> None:
        self._scope[ERROR_KEY] = error
        # A client that has stopped reading cannot be told.
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                if self._streaming is None:
                    await error.response(self._scope)(self._scope, self._receive, self._send)
                else:
                    await self._write(self._streaming.failure(error), more=False)


async def _read_tokens(
    engine: EngineClient, answers: Sequence[Answer]
) -> AsyncGenerator[tuple[Answer, TokenEvent], None]:
    """Yield the answers' tokens as they arrive. A stop string may finish an answer before the engine does."""
    queue: asyncio.Queue[tuple[Answer, TokenEvent | Exception]] = asyncio.Queue(len(answers))

    async def forward(answer: Answer) -> None:
        try:
            async with aclosing(engine.generate(answer.request)) as events:
                async for event in events:
                    await queue.put((answer, event))
        except Exception as error:
            await queue.put((answer, error))

    unfinished = {answer: asyncio.create_task(forward(answer)) for answer in answers}
    try:
        while unfinished:
            answer, event = await queue.get()
            if answer not in unfinished:
                continue
            if isinstance(event, Exception):
                raise event
            yield answer, event
            if answer.finish:
                unfinished.pop(answer).cancel()
    finally:
        for task in unfinished.values():
            task.cancel()
