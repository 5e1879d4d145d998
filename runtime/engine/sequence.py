"""A request's progress, and the pieces of several requests that make up one step."""

from array import array
from dataclasses import dataclass, field

from precast.runtime.request import Logprob, Request


class Progress:
    """How far a request has come. Its place in the cache can be dropped at any time, and rebuilt from `tokens`."""

    def __init__(self, request: Request, context: int) -> None:
        self.request = request
        self.tokens = array("i", (*request.prompt, *request.generated))
        self.limit = context if request.max_tokens is None else min(context, len(request.prompt) + request.max_tokens)
        """The length at which it ends."""
        self.samples = len(self.tokens) < self.limit
        """False where it only reads its prompt."""
        self.scores: list[Logprob] | None = [] if request.score_prompt else None
        """Of the prompt so far, until they are reported."""
        self.arrival = 0
        self.cached_tokens: int | None = None
        """Set when it first runs."""

        self.computed = 0
        """Positions below this are in the cache."""
        self.pages = array("i")
        self.windows: dict[int, array[int]] = {}
        """Its pages in the pool of each sliding window, by the window's size."""
        self.state_in = self.state_out = 0
        """The slots that recurrent layers read and write in its next chunk. Slot 0 reads as zeros."""
        self.digests: list[bytes] = []
        self.moved: list[range] = []
        """Positions past `computed` that were copied from elsewhere in the cache, in order."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the token after them."""
        return range(0) if self.scores is None else range(len(self.scores), len(self.request.prompt) - 1)


@dataclass(slots=True)
class Chunk:
    """The positions from `start` to `end` of one request: its own tokens up to `stop`, then a guess at the next."""

    progress: Progress
    start: int
    stop: int
    draft: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.stop + len(self.draft)

    @property
    def samples(self) -> bool:
        """Whether it reaches the last known token, so that its logits pick the next. Ask before they have."""
        return self.progress.samples and self.stop == len(self.progress.tokens)

    @property
    def repeatable(self) -> bool:
        """Whether it can run twice. It cannot if it overwrites the state that it starts from."""
        return not self.progress.state_in or self.progress.state_in != self.progress.state_out

    def outputs(self) -> list[int]:
        """List the positions whose logits are needed."""
        positions: list[int] = []
        if self.progress.scores is not None:
            unscored = self.progress.unscored
            positions += range(max(self.start, unscored.start), min(self.stop, unscored.stop))
        if self.samples:
            positions += range(self.stop - 1, self.end)
        return positions


@dataclass(frozen=True, slots=True)
class Move:
    """Cached positions to copy to other slots, `distance` positions later in their new sequence."""

    sources: list[int]
    destinations: list[int]
    distance: int


@dataclass(slots=True)
class Batch:
    chunks: list[Chunk]
    moves: list[tuple[Progress, Move]] = field(default_factory=list)
    """To be made in order, before any chunk runs."""
