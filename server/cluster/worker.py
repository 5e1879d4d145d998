"""The work of one replica: attempts in, messages out. It knows nothing of Ray."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from precast.runtime.errors import PrecastError
from precast.runtime.request import Request, TokenEvent
from precast.server.cluster.messages import Attempt, Declined, Lost, Message
from precast.server.served import EngineClient

MESSAGE_GAP_SECONDS = 0.05
"""The least time between messages. Ray's cost is by the message, and is taken from the kernels' cores."""


class ReplicaWorker:
    def __init__(self, engine: EngineClient, fingerprint: str) -> None:
        self._engine = engine
        self._fingerprint = fingerprint
        self._running: set[Attempt] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._reserved = False

    async def run(self, attempt: Attempt) -> AsyncGenerator[Message, None]:
        if attempt.fingerprint != self._fingerprint or self._reserved or not self._engine.healthy:
            yield Declined()
            return
        self._reserved = attempt.alone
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
                yield await self._engine.embed(attempt.work)
        except PrecastError as error:
            yield error if self._engine.healthy else Lost()
        finally:
            self._running.discard(attempt)
            if not self._running:
                self._idle.set()
            if attempt.alone:
                self._reserved = False

    async def _generate(self, request: Request) -> AsyncGenerator[list[TokenEvent], None]:
        """Yield the first token and the last at once, and those between in batches."""
        pending: list[TokenEvent] = []
        arrived = asyncio.Event()

        async def read() -> None:
            async with aclosing(self._engine.generate(request)) as events:
                async for event in events:
                    pending.append(event)
                    arrived.set()

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: arrived.set())
        try:
            while pending or not reader.done():
                await arrived.wait()
                arrived.clear()
                if message := pending.copy():
                    pending.clear()
                    yield message
                    await asyncio.wait([reader], timeout=MESSAGE_GAP_SECONDS)
            reader.result()
        finally:
            reader.cancel()
