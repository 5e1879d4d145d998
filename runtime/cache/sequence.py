"""A request in the engine, and the part of it that runs in one step."""

from array import array
from dataclasses import dataclass, field

from precast.runtime.device.arrays import Floats
from precast.runtime.request import Logprob, Request, Tile


class Sequence:
    """A request's tokens so far. Its place in the cache can be dropped at any time, and rebuilt from them."""

    def __init__(self, request: Request, context: int) -> None:
        self.request = request
        self.tokens = array("i", (*request.prompt, *request.generated))
        self.limit = context if request.max_tokens is None else min(context, len(request.prompt) + request.max_tokens)
        """The length at which it ends."""
        self.samples = len(self.tokens) < self.limit
        """False where it only reads its prompt."""
        self.scores: list[Logprob] | None = [] if request.score_prompt else None
        """The logprobs of the prompt so far, until they are reported."""
        self.call: object = object() if request.call is None else request.call
        """Equal for the sequences that have one share of the engine between them."""
        self.started = 0
        """Its number in the order of first admission, from 1."""
        self.cached_tokens: int | None = None
        """Set when it first runs."""

        self.running = False
        """Whether it has a place in the cache."""
        self.restoring = False
        """Whether some of the pages that it resumes from are still on their way from the disk."""
        self.computed = 0
        """Positions below this are in the cache."""
        self.exact = self.limit
        """Positions below this do not depend on moved text."""
        self.hashes: list[bytes] = []
        """Those of its full pages."""
        self.moved: list[range] = []
        """Positions past `computed` that were copied from elsewhere in the cache, in order."""
        self.features: dict[int, Floats] = {}
        """What the image encoder made of the next few tiles, by the start of each."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the token after them."""
        return range(0) if self.scores is None else range(len(self.scores), len(self.request.prompt) - 1)

    def next_unencoded(self) -> Tile | None:
        """Return the first tile that is still to be read, and has no features yet."""
        ahead = self.request.tiles_within(self.computed, len(self.tokens))
        return next((tile for tile in ahead if tile.start not in self.features), None) if ahead else None

    def next_gap(self) -> range:
        """Return the first run of positions that are neither computed nor copied, as far as they can run by now."""
        start = self.computed
        for run in self.moved:
            if run.start > start:
                return range(start, run.start)
            start = run.stop
        tile = self.next_unencoded()
        return range(start, max(tile.start, start) if tile else len(self.tokens))


@dataclass(slots=True)
class Chunk:
    """The positions from `start` to `end` of one sequence: its own tokens up to `stop`, then draft tokens."""

    sequence: Sequence
    start: int
    stop: int
    draft: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.stop + len(self.draft)

    @property
    def samples(self) -> bool:
        """Whether it reaches the last known token, so that its logits pick the next. Ask before they have."""
        return self.sequence.samples and self.stop == len(self.sequence.tokens)

    def outputs(self) -> list[int]:
        """List the positions whose logits are needed."""
        positions: list[int] = []
        if self.sequence.scores is not None:
            unscored = self.sequence.unscored
            positions += range(max(self.start, unscored.start), min(self.stop, unscored.stop))
        if self.samples:
            positions += range(self.stop - 1, self.stop + len(self.draft))
        return positions


@dataclass(frozen=True, slots=True)
class Move:
    """A copy of cached positions into a sequence's slots, where they stand `distance` positions later."""

    sequence: Sequence
    sources: list[int]
    destinations: list[int]
    distance: int


@dataclass(slots=True)
class Batch:
    """The work of one step."""

    chunks: list[Chunk]
    moves: list[Move] = field(default_factory=list)
    """To be made in order, before any chunk runs."""
