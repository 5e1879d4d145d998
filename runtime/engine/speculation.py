"""Drafts a sequence's next tokens. The model checks them in one step, and a rejected one costs only time."""

from array import array
from collections.abc import Callable

from precast.runtime.cache.sequence import Batch, Chunk, Sequence
from precast.runtime.device.orders import Order
from precast.runtime.engine.executor import Executor

Reserve = Callable[[Chunk, int], int]
"""Tells how many of some draft tokens a chunk has room for."""

SPECULATIVE_STEP_TOKENS = 8
"""Draft tokens fill a step up to this size. A step waits mostly for memory until then, and for arithmetic after."""
_NGRAM = 3
_LONGEST_MATCH = 24


class _Record:
    """How often a sequence's recent draft tokens were right, whether or not they were sent to be checked."""

    def __init__(self) -> None:
        self.accuracy = 0.7
        self._position = 0
        self._draft: list[int] = []

    def expect(self, position: int, draft: list[int]) -> None:
        self._position, self._draft = position, draft

    def settle(self, tokens: "array[int]") -> None:
        for drafted, token in zip(self._draft, tokens[self._position :], strict=False):
            self.accuracy += ((drafted == token) - self.accuracy) / 8
            if drafted != token:
                break
        self._draft = []


def _worthwhile(accuracy: float, price: float, most: int) -> int:
    """Count the draft tokens whose chance of being accepted exceeds their `price`, as a share of a plain step."""
    count, chance = 0, accuracy
    while count < most and chance > price:
        count, chance = count + 1, chance * accuracy
    return count


def _room(batch: Batch, step_tokens: int) -> int:
    """Return the most draft tokens for each chunk."""
    spare = min(SPECULATIVE_STEP_TOKENS, step_tokens) - sum(chunk.stop - chunk.start for chunk in batch.chunks)
    return max(0, spare) // max(1, len(batch.chunks))


class _History(_Record):
    """Follows the earlier passage that the end of a sequence's tokens repeats."""

    def __init__(self) -> None:
        super().__init__()
        self._followers: dict[tuple[int, ...], int] = {}
        self._length = 0
        self.cursor = 0
        """The position that follows the passage."""
        self.matched = 0

    def follow(self, tokens: "array[int]") -> None:
        length = len(tokens)
        for position in range(max(self._length, _NGRAM), length):
            self._followers[tuple(tokens[position - _NGRAM : position])] = position
        fresh = length - self._length
        if self.matched and tokens[self.cursor : self.cursor + fresh] == tokens[self._length :]:
            self.cursor += fresh
            self.matched += fresh
        else:
            self.cursor, self.matched = self._followers.get(tuple(tokens[-_NGRAM:]), 0), 0
            while (
                self.matched < min(self.cursor, _LONGEST_MATCH)
                and tokens[self.cursor - 1 - self.matched] == tokens[-1 - self.matched]
            ):
                self.matched += 1
        self._length = length


class PromptLookup:
    """Drafts what followed the earlier copy of a passage that is being repeated."""

    _PRICE = 0.45

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._histories: dict[Sequence, _History] = {}

    def ignores(self, batch: Batch) -> bool:
        return not _room(batch, self._step_tokens)

    def propose(self, batch: Batch, reserve: Reserve) -> None:
        room = _room(batch, self._step_tokens)
        for chunk in batch.chunks if room else ():
            if not chunk.samples:
                continue
            tokens = chunk.sequence.tokens
            history = self._histories.get(chunk.sequence) or self._histories.setdefault(chunk.sequence, _History())
            history.settle(tokens)
            history.follow(tokens)
            if not history.matched:
                continue
            draft = tokens[history.cursor : history.cursor + room].tolist()
            history.expect(len(tokens), draft)
            # A long match is likelier to go on than a short one.
            accuracy = min(history.accuracy, history.matched / (history.matched + 2))
            if count := _worthwhile(accuracy, self._PRICE, len(draft)):
                chunk.draft = draft[: reserve(chunk, count)]

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)


class DraftModel:
    """Drafts with a small model. It runs every chunk into the same pages of a pool of its own.

    So it shares prefixes and is preempted with the large model, and needs no scheduler. Now and then one
    of its positions is left stale, which can spoil a draft but never an answer.
    """

    def __init__(self, executor: Executor, vocabulary: int, step_tokens: int, relative_size: float) -> None:
        self._executor = executor
        self._vocabulary = vocabulary
        self._step_tokens = step_tokens
        self._price = 0.25 + relative_size
        self._records: dict[Sequence, _Record] = {}
        self._reached: dict[Sequence, int] = {}

    def ignores(self, batch: Batch) -> bool:
        return False

    def propose(self, batch: Batch, reserve: Reserve) -> None:
        context = self._executor.limits.context
        for move in batch.moves:
            if abs(move.distance) < context:
                self._executor.move(move)
        room = _room(batch, self._step_tokens)
        spare = self._step_tokens - sum(chunk.stop - chunk.start for chunk in batch.chunks)
        pending, wanted = [], {}
        for chunk in batch.chunks:
            sequence = chunk.sequence
            if chunk.stop + room > context:
                continue
            # Its last draft token never ran here. If that was accepted, it runs now.
            behind = spare > 0 and self._reached.get(sequence) == chunk.start - 1
            spare -= behind
            pending.append(Chunk(sequence, chunk.start - behind, chunk.stop))
            if room and chunk.samples:
                record = self._records.setdefault(sequence, _Record())
                record.settle(sequence.tokens)
                wanted[sequence] = (chunk, reserve(chunk, _worthwhile(record.accuracy, self._price, room)), record)

        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in wanted}
        while pending:
            outputs = [[chunk.end - 1] if chunk.sequence in wanted else [] for chunk in pending]
            drafted: list[int] = []
            for logits in self._executor.run(pending, outputs):
                drafted += self._executor.sample(logits, [Order()] * len(logits), self._vocabulary)[:, 0].tolist()
            picks = (max(token, 0) for token in drafted)
            following = []
            for chunk in pending:
                self._reached[chunk.sequence] = chunk.end
                if chunk.sequence in wanted:
                    so_far = drafts[chunk.sequence]
                    so_far.append(next(picks))
                    if len(so_far) < wanted[chunk.sequence][1]:
                        following.append(Chunk(chunk.sequence, chunk.end, chunk.stop, so_far.copy()))
            pending = following
        for sequence, (chunk, count, record) in wanted.items():
            record.expect(len(sequence.tokens), drafts[sequence])
            chunk.draft = drafts[sequence][:count]

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._reached.pop(sequence, None)


Drafter = PromptLookup | DraftModel
"""Its `propose` sets `draft` on some chunks, unless it `ignores` the batch. `forget` drops an ended sequence."""
