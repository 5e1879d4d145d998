"""One POST from its first byte to its last: admitted, read, translated, generated and written."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from precast.runtime.chat.answers import Answer
from precast.runtime.request import TokenEvent
from precast.server import limits
from precast.server.errors import ERROR_KEY, ApiError
from precast.server.http.queue import RequestQueue, Ticket
from precast.server.metrics import MODEL_KEY, REPLY_KEY
from precast.server.protocols.encoding import encode
from precast.server.protocols.fields import Document, skim
from precast.server.protocols.replies import Deferred, Head, Reply
from precast.server.registry import Registry
from precast.server.served import Ability, EngineClient, ServedModel
from precast.server.workers import Workers

Translate = Callable[[bytes, ServedModel], Reply | Deferred | Document]
"""Reads a body, and returns what is left to do or the finished result."""

HUNG_UP = 499
KEEP_ALIVE_SECONDS = 10.0
"""How long a stream is silent before it gets a heartbeat, so that proxies do not hang up."""

_SLICE_BYTES = 2**17
"""How much of a reply is made and sent before other requests get their turn."""
_LARGE_BYTES = 2**19
"""Of a body and its reply, from which on the request leaves memory worth returning."""
_LONG_PROMPT = 1024
"""Handing a prompt to the engine takes the event loop a pass over its tokens. After this many, others get a turn."""
_LOGPROB_BYTES = 64
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    # Or nginx would hold the events back.
    (b"x-accel-buffering", b"no"),
]


class Post(NamedTuple):
    """A route that takes a body."""

    translate: Translate | None = None
    """None where the head always has the answer."""
    needs: Ability | None = None
    read_head: Callable[[bytes], Head] | None = None
    """None where a body has only `model` to say."""
    without_model: Callable[[bytes], Awaitable[Document]] | None = None
    """Answers a route that concerns no model, in place of all the above."""


class _Named(msgspec.Struct):
    model: str | None = None


@dataclass(frozen=True)
class Service:
    """What all requests share."""

    registry: Registry
    queue: RequestQueue
    workers: Workers


def require_health(engine: EngineClient) -> None:
    if not engine.healthy:
        raise ApiError(503, "The engine has stopped, and the server must be restarted.", code="engine_stopped")


class Endpoint:
    """One POST. Like Starlette's `HTTPEndpoint`, it is made for a request and then awaited."""

    def __init__(self, service: Service, post: Post, scope: Scope, receive: Receive, send: Send) -> None:
        self._post = post
        self._service = service
        self._scope = scope
        self._receive = receive
        self._send = send
        self._reply: Reply | None = None
        self._began = False
        self._load_seconds = 0.0
        self._traffic = 0
        """Bytes read and written."""

    def __await__(self) -> Generator[Any, None, None]:
        return self._run().__await__()

    async def _run(self) -> None:
        try:
            async with self._service.queue.admit() as ticket:
                body = await self._read_body(ticket)
                await self._check_text_size(body)
                watcher = asyncio.create_task(self._watch(ticket))
                try:
                    if self._post.without_model:
                        await self._write(encode(await self._post.without_model(body)), last=True)
                    else:
                        await self._dispatch(body, ticket)
                finally:
                    watcher.cancel()
        except Exception as error:
            await self._fail(ApiError.of(error))
        if self._traffic + (self._reply.logprobs * _LOGPROB_BYTES if self._reply else 0) > _LARGE_BYTES:
            self._service.workers.return_memory_soon()

    async def _read_body(self, ticket: Ticket) -> bytes:
        # Starlette's own limit answers in plain text, where clients expect their protocol's error.
        sees = any("vision" in entry.card.abilities for entry in self._service.registry.entries)
        most = limits.BODY_BYTES + limits.IMAGE_BYTES * sees
        too_large = ApiError(413, f"The body is past the limit of {most:,} bytes.")
        request, body = Request(self._scope, self._receive), bytearray()
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > most:
            raise too_large
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._traffic += len(chunk)
                    if len(body) > most:
                        raise too_large
                    self._service.queue.add_bytes(ticket, len(chunk))
        except ClientDisconnect:
            raise ApiError(HUNG_UP, "The client hung up.") from None
        except TimeoutError:
            message = f"The body did not arrive within {limits.STALL_SECONDS:g} seconds."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return bytes(body)

    async def _check_text_size(self, body: bytes) -> None:
        if len(body) > limits.BODY_BYTES:
            size = await self._service.workers.run(lambda: limits.bytes_beside_images(body), len(body))
            if size > limits.BODY_BYTES:
                raise ApiError(413, f"Without its images, the body is past the limit of {limits.BODY_BYTES:,} bytes.")

    async def _watch(self, ticket: Ticket) -> None:
        """Interrupt the request once its client has gone, or has been dropped for not reading."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        ticket.interrupt(ApiError(HUNG_UP, "The client hung up, or stopped reading."))

    async def _dispatch(self, body: bytes, ticket: Ticket) -> None:
        """Find the request's model, and load it only if it is needed and can answer."""
        registry, needs, head = self._service.registry, self._post.needs, Head()
        if self._post.read_head or not registry.lone:
            head = await self._service.workers.run(partial(self._post.read_head or _read_name, body), len(body))
        choice = registry.choose(head.model, needs)
        self._scope[MODEL_KEY] = choice.name
        if head.answer:
            registry.keep(choice.entry, head.keep_alive)
            await self._write(encode(head.answer(choice.name, choice.entry.card)), last=True)
            return
        if needs:
            choice.entry.card.require(needs)
        asked_at = time.perf_counter()
        async with registry.use(choice) as running:
            self._load_seconds = time.perf_counter() - asked_at
            registry.keep(choice.entry, head.keep_alive)
            await self._answer(body, ticket, *running)

    async def _answer(self, body: bytes, ticket: Ticket, engine: EngineClient, model: ServedModel) -> None:
        service = self._service
        reply = await service.workers.run(lambda: self._prepare(body, engine, model), len(body))
        if not isinstance(reply, Reply):
            await self._write(encode(reply if isinstance(reply, dict) else await reply(engine)), last=True)
            return
        require_health(engine)
        service.queue.reserve(ticket, len(reply.answers))
        self._scope[REPLY_KEY] = self._reply = reply
        reply.load_seconds = self._load_seconds
        opened, traffic = False, self._traffic
        async with aclosing(_read_tokens(engine, reply.answers)) as tokens:
            async for arrival in tokens:
                if arrival is None:
                    if reply.stream and traffic == self._traffic:
                        await self._write(reply.heartbeat())
                    traffic = self._traffic
                    continue
                answer, event = arrival
                deltas = reply.read(answer, event) if event.progress is None else None
                if reply.stream:
                    # Only with the first event is it known that the request was accepted, and so what its status is.
                    opening = () if opened else reply.opening()
                    events = reply.progress(answer, event) if deltas is None else reply.update(answer, deltas)
                    await self._write(chain(opening, events))
                    opened = True
        await self._write(reply.closing() if reply.stream else encode(reply.whole()), last=True)

    def _prepare(self, body: bytes, engine: EngineClient, model: ServedModel) -> Reply | Deferred | Document:
        assert self._post.translate
        limits.check_fields(body)
        reply = self._post.translate(body, model)
        if isinstance(reply, Reply):
            for answer in reply.answers:
                if answer.request.choice == 0:
                    engine.check(answer.request)
        return reply

    async def _write(self, pieces: Iterable[bytes], last: bool = False) -> None:
        """Send part of a reply, making it no faster than the client reads it."""
        pending = bytearray()
        for piece in pieces:
            pending += piece
            while len(pending) > _SLICE_BYTES:
                await self._send_bytes(bytes(pending[:_SLICE_BYTES]), last=False)
                del pending[:_SLICE_BYTES]
                await asyncio.sleep(0)
        if pending or last or not self._began:
            await self._send_bytes(bytes(pending), last)

    async def _send_bytes(self, data: bytes, last: bool) -> None:
        if not self._began:
            headers = _JSON_HEADERS + ([(b"content-length", b"%d" % len(data))] if last else [])
            if self._reply and self._reply.stream:
                headers = [(b"content-type", self._reply.stream_type), *_STREAM_HEADERS]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._began = True
        self._traffic += len(data)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _fail(self, error: ApiError) -> None:
        self._scope[ERROR_KEY] = error
        # A client that has stopped reading cannot be told, and nor can one that has half of a JSON reply.
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                if not self._began:
                    await error.response(self._scope)(self._scope, self._receive, self._send)
                elif self._reply and self._reply.stream:
                    await self._write(self._reply.failure(error), last=True)


def _read_name(body: bytes) -> Head:
    return Head(skim(body, _Named).model)


async def _read_tokens(
    engine: EngineClient, answers: Sequence[Answer]
) -> AsyncGenerator[tuple[Answer, TokenEvent] | None, None]:
    """Yield the answers' tokens as they arrive, and None every `KEEP_ALIVE_SECONDS`.

    A stop string may finish an answer before the engine does.
    """
    queue: asyncio.Queue[tuple[Answer, TokenEvent | Exception] | None] = asyncio.Queue(len(answers))

    async def tick() -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await queue.put(None)

    async def forward(answer: Answer) -> None:
        try:
            async with aclosing(engine.generate(answer.request)) as events:
                async for event in events:
                    await queue.put((answer, event))
        except Exception as error:
            await queue.put((answer, error))

    unfinished: dict[Answer, asyncio.Task[None]] = {}
    ticker = asyncio.create_task(tick())
    try:
        for answer in answers:
            unfinished[answer] = asyncio.create_task(forward(answer))
            if len(answer.request.prompt) > _LONG_PROMPT:
                await asyncio.sleep(0)
        while unfinished:
            if (arrival := await queue.get()) is None:
                yield None
                continue
            answer, event = arrival
            if answer not in unfinished:
                continue
            if isinstance(event, Exception):
                raise event
            yield answer, event
            if answer.finish:
                unfinished.pop(answer).cancel()
    finally:
        for task in (ticker, *unfinished.values()):
            task.cancel()
