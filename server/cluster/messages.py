"""What passes between a front end and a replica."""

from dataclasses import dataclass

from precast.runtime.errors import PrecastError
from precast.runtime.request import EngineStats, Request, TokenEvent
from precast.server.served import EmbeddingRequest, Embeddings


@dataclass(eq=False, kw_only=True)
class Attempt:
    """One try at a request, on one replica."""

    work: Request | EmbeddingRequest
    fingerprint: str
    alone: bool = False
    """Whether the replica must run nothing else meanwhile."""
    finished: bool = False
    """Set by the front end with the last result, after which there is nothing to cancel."""
    ended: bool = False
    """Set by the front end however it ends, for the router in its own process."""


class Declined:
    """The replica began nothing. It has another bundle, or is reserved for a request that must run alone."""


class Lost:
    """The replica died, or its engine stopped, with the work unfinished."""


Message = list[TokenEvent] | Embeddings | PrecastError | Declined | Lost
"""What a replica sends back. An error travels as a value, which Ray neither wraps nor logs."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """A replica's answer to a poll."""

    replica: str
    node: str
    process: int
    fingerprint: str
    stats: EngineStats
    description: list[str]
