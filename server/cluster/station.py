"""The work of one replica: attempts in, messages out. It knows nothing of Ray."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from precast.runtime.errors import PrecastError
from precast.runtime.request import Request, TokenEvent
from precast.server.cluster.messages import Attempt, Declined, Lost, Message
from precast.server.protocols.embeddings import EncoderBackend
from precast.server.served import EngineClient

MESSAGE_GAP_SECONDS = 0.05
"""Tokens that come faster travel together: Ray's cost is by the message, and is taken from the kernels' cores."""


class Station:
    def __init__(self, backend: EngineClient, fingerprint: str) -> None:
        self._backend = backend
        self._fingerprint = fingerprint
        self._running: set[Attempt] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._kept = False

    async def run(self, attempt: Attempt) -> AsyncGenerator[Message, None]:
        if attempt.fingerprint != self._fingerprint or self._kept or not self._backend.healthy:
            yield Declined()
            return
        self._kept = attempt.alone
        try:
            if attempt.alone:
                await self._idle.wait()
            self._running.add(attempt)
            self._idle.clear()
            if isinstance(attempt.work, Request):
                async with aclosing(self._generate(attempt.work)) as messages:
                    async for message in messages:
                        yield message
            else:
                assert isinstance(self._backend, EncoderBackend)
                yield await (await asyncio.to_thread(self._backend.create, attempt.work)).finish()
        except PrecastError as error:
            yield error if self._backend.healthy else Lost()
        finally:
            self._running.discard(attempt)
            if not self._running:
                self._idle.set()
            if attempt.alone:
                self._kept = False

    async def _generate(self, request: Request) -> AsyncGenerator[list[TokenEvent], None]:
        """Yield the first token and the last at once, and those between in bunches."""
        bunch: list[TokenEvent] = []
        arrived = asyncio.Event()

        async def read() -> None:
            async with aclosing(self._backend.generate(request)) as events:
                async for event in events:
                    bunch.append(event)
                    arrived.set()

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: arrived.set())
        try:
            while bunch or not reader.done():
                await arrived.wait()
                arrived.clear()
                if message := bunch.copy():
                    bunch.clear()
                    yield message
                    await asyncio.wait([reader], timeout=MESSAGE_GAP_SECONDS)
            reader.result()
        finally:
            reader.cancel()
