"""Calls to the replicas through a Ray Serve handle."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from precast.server.cluster.messages import Attempt, Declined, Lost, Message, Report

_POLL_SECONDS = 2


class RayTransport:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._streaming = handle.options(stream=True, method_name="run")

    async def send(self, attempt: Attempt) -> AsyncGenerator[Message, None]:
        response: Any = self._streaming.remote(attempt)
        try:
            async for message in response:
                yield message
        except DeploymentUnavailableError:
            yield Declined()
        except RayError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                # Ray turns the caller's own cancellation into an error of its own.
                raise asyncio.CancelledError from None
            if isinstance(error, RayTaskError) and not isinstance(error, TaskCancelledError):
                raise
            yield Lost()
        finally:
            if not attempt.finished:
                with suppress(RayError, DeploymentUnavailableError):
                    response.cancel()

    async def poll(self) -> list[Report]:
        """Return the reports of the replicas that answer in time."""
        reports: list[Report] = []

        async def hear(call: Any) -> None:
            reports.append(await call.get_async())

        with suppress(TimeoutError, RayError, DeploymentUnavailableError):
            async with asyncio.timeout(_POLL_SECONDS):
                # The public `results_async` gives all or nothing, so one silent node would hide every replica.
                calls = await self._handle.broadcast("report")._fetch_replica_results_async()
                await asyncio.gather(*map(hear, calls), return_exceptions=True)
        return reports
