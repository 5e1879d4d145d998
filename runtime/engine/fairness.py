"""The queue of waiting sequences, in which calls take turns. A call is all the prompts and choices of one request."""

import bisect
import itertools
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

from precast.runtime.cache.sequence import Sequence

_PRIORITY = attrgetter("seats", "turn")


@dataclass(eq=False, slots=True)
class _Call:
    turn: int
    seats: int = 0
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)


class FairQueue:
    """First comes the call with the fewest seats, and among equals the one that has waited longest for another."""

    def __init__(self) -> None:
        self._calls: dict[object, _Call] = {}
        self._line: list[_Call] = []
        """The calls that have waiting sequences, by priority."""
        self._turns = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._line)

    def __len__(self) -> int:
        return sum(len(call.waiting) for call in self._line)

    def first(self) -> Sequence:
        return next(iter(self._line[0].waiting))

    def seats(self, sequence: Sequence) -> int:
        """Count the seats of a sequence's call."""
        return self._calls[sequence.call].seats

    def add(self, sequence: Sequence) -> None:
        call = self._take_out(sequence)
        call.waiting[sequence] = None
        self._put_back(sequence, call)

    def seat(self, sequence: Sequence, *, uses_turn: bool) -> None:
        call = self._take_out(sequence)
        del call.waiting[sequence]
        call.seats += 1
        if uses_turn and call.waiting:
            call.turn = next(self._turns)
        self._put_back(sequence, call)

    def unseat(self, sequence: Sequence) -> None:
        """Have a seated sequence wait again, at the front of its call."""
        call = self._take_out(sequence)
        call.seats -= 1
        call.waiting[sequence] = None
        call.waiting.move_to_end(sequence, last=False)
        self._put_back(sequence, call)

    def remove(self, sequence: Sequence) -> None:
        call = self._take_out(sequence)
        if sequence in call.waiting:
            del call.waiting[sequence]
        else:
            call.seats -= 1
        self._put_back(sequence, call)

    def _take_out(self, sequence: Sequence) -> _Call:
        call = self._calls.pop(sequence.call, None) or _Call(next(self._turns))
        if call.waiting:
            del self._line[bisect.bisect_left(self._line, _PRIORITY(call), key=_PRIORITY)]
        return call

    def _put_back(self, sequence: Sequence, call: _Call) -> None:
        if call.waiting:
            bisect.insort(self._line, call, key=_PRIORITY)
        if call.waiting or call.seats:
            self._calls[sequence.call] = call
