"""A tokenizer's regex as a DFA, which finds in linear time the matches that backtracking would.

A state is the list of the ways to go on, best first, and a match cuts off the worse ones. A move is chosen by the next
character, so a lookahead of one character costs nothing.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from precast.compiler.export.text.characters import POINTS, Json, Members, is_tried, matching, members, ranges
from precast.compiler.export.text.tables import Array, Field, Tables, refuse

NO_PATTERN: Field = (Array(), 0, Array(), Array())
_MOST_STATES, _MOST_NODES, _MOST_LOOPS = 2000, 5000, 32
_ESCAPE = re.compile(r"\\(?:[pPxu]\{[^}]*\}|[pP]\w|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|[sSdDwWrntfv]|[^A-Za-z0-9<>])")
_GROUP = re.compile(r"\((?:\?(:|i:|=|!))?(?![?*])")
_REPEAT = re.compile(r"(?:([?*+])|\{(\d+)(,?)(\d*)\})([?+]?)")
_LIMITS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


@dataclass(eq=False)
class _Node:
    """With a `test`, it reads or looks at one character. With none it is a choice, or the end if it has no `next`."""

    next: list["_Node"] = field(default_factory=list)
    test: int | None = None
    reads: bool = False


_Piece = Callable[[_Node], _Node]
"""Builds the nodes of a part of a regex, before those of what follows it."""


def pattern(tables: Tables, regex: str, syntax: str = "fancy_regex", **named: Members) -> Field:
    """Store a regex. In it, `\\p{name}` may be one of the `named` sets."""
    parser = _Parser(regex, syntax, named)
    start = parser.parse()
    classes = np.zeros(len(POINTS), np.intp)
    for characters, _ in parser.tests:
        classes = classes * 2 + characters
        classes = (np.cumsum(np.bincount(classes) > 0) - 1)[classes]
    examples = np.unique(classes, return_index=True)[1]
    passes = [[at_end, *characters[examples].tolist()] for characters, at_end in parser.tests]
    width = len(examples) + 1

    states: list[tuple[_Node, ...]] = [(), (start,)]
    numbers = {state: number for number, state in enumerate(states)}
    moves = []
    for state in states:
        for kind in range(width):
            following, matches = _follow(state, [each[kind] for each in passes])
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
            moves.append(2 * numbers[following] + matches)
        if len(states) > _MOST_STATES:
            parser.refuse("is too large")
    rows = [moves[at : at + width] for at in range(0, len(moves), width)]
    if any(move & 1 for move in rows[1]):
        parser.refuse("can match an empty text")
    looping = [state for state in range(1, len(states)) if _loops(rows, state)]
    if len(looping) > _MOST_LOOPS:
        parser.refuse("is too large")
    bits = [1 << looping.index(state) if state in looping else 0 for state in range(len(states))]
    return ranges(tables, classes + 1), width, tables.array(moves), tables.array(bits)


def saved_pattern(tables: Tables, saved: Json) -> Field:
    """Store the `pattern` of a step of tokenizer.json."""
    if "String" in saved:
        return pattern(tables, re.escape(saved["String"]))
    return pattern(tables, saved["Regex"]["pattern"], saved["Regex"]["syntax"])


def _follow(state: tuple[_Node, ...], passes: list[bool]) -> tuple[tuple[_Node, ...], bool]:
    """Return the state after a character that passes these tests, and whether a match ends before it."""
    following: dict[_Node, None] = {}
    seen, waiting = set(), list(reversed(state))
    while waiting:
        node = waiting.pop()
        if node in seen or (node.test is not None and not passes[node.test]):
            continue
        seen.add(node)
        if not node.next:
            return tuple(following), True
        if node.reads:
            following.setdefault(node.next[0])
        else:
            waiting += reversed(node.next)
    return tuple(following), False


def _loops(rows: list[list[int]], state: int) -> bool:
    """Whether a state can be reached from itself with no match on the way."""
    reached: set[int] = set()
    last = {state}
    while last := {move >> 1 for each in last for move in rows[each] if not move & 1} - reached:
        reached |= last
    return state in reached


class _Parser:
    """Reads the structure of a regex. What each class or escape matches is left to `tokenizers`."""

    def __init__(self, regex: str, syntax: str, named: Mapping[str, Members]) -> None:
        self._regex, self._syntax, self._at, self._nodes = regex, syntax, 0, 0
        self._named = {rf"\p{{{name}}}": characters for name, characters in named.items()}
        self.tests: list[tuple[Members, bool]] = []
        """The characters that pass each test, and whether the end of the text does."""

    def parse(self) -> _Node:
        escaped = (int(digits, 16) for digits in re.findall(r"\\[xu]\{([0-9A-Fa-f]+)\}", self._regex))
        if not all(map(is_tried, [*map(ord, self._regex), *escaped])):
            self.refuse("names a character of an empty or private plane")
        piece = self._choice(folds=False)
        if self._at < len(self._regex):
            self._refuse_here()
        return piece(_Node())

    def refuse(self, why: str) -> NoReturn:
        refuse(f"the tokenizer's regex {self._regex[:300]!r}, which {why}")

    def _refuse_here(self) -> NoReturn:
        self.refuse(f"has {self._regex[self._at : self._at + 8]!r} at character {self._at + 1}")

    def _take(self, token: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.compile(token).match(self._regex, self._at):
            self._at = found.end()
        return found

    def _choice(self, folds: bool) -> _Piece:
        branches: list[list[_Piece]] = [[]]
        while self._at < len(self._regex) and self._regex[self._at] != ")":
            if self._take(r"\|"):
                branches.append([])
            else:
                branches[-1].append(self._repeated(folds))
        return lambda rest: _Node([_chain(branch, rest) for branch in branches])

    def _repeated(self, folds: bool) -> _Piece:
        start, characters = self._at, self._characters(folds)
        piece = self._group(folds) if characters is None else self._test(characters, reads=True)
        if not (repeat := self._take(_REPEAT)):
            return piece
        sign, least, comma, most, manner = repeat.groups()
        low, high = _LIMITS[sign] if sign else (int(least), int(most) if most else None if comma else int(least))
        # Engines differ on these: a repeat of what may be empty, and a suffix after braces.
        odd = manner and not sign and (self._syntax == "oniguruma" and (manner == "+" or not comma))
        if odd or (characters is None and (manner == "+" or (high != 1 and self._may_be_empty(piece)))):
            self._at = start
            self._refuse_here()
        # A possessive repeat of one character stops only where no more of them follow.
        leave = self._test(~characters, at_end=True) if characters is not None and manner == "+" else lambda rest: rest

        def build(rest: _Node) -> _Node:
            tail = rest
            for _ in range(1 if high is None else high - low):
                choice = _Node()
                ways = [piece(choice if high is None else tail), leave(rest)]
                choice.next, tail = ways[::-1] if manner == "?" else ways, choice
            return _chain([piece] * min(low, _MOST_NODES + 1), tail)

        return build

    def _may_be_empty(self, piece: _Piece) -> bool:
        return _follow((piece(_Node()),), [True] * len(self.tests))[1]

    def _group(self, folds: bool) -> _Piece:
        if self._take(r"\$"):
            return self._test(members("\n" * (self._syntax == "oniguruma")), at_end=True)
        start = self._at
        if not (opening := self._take(_GROUP)):
            self._refuse_here()
        piece: _Piece | None
        if opening[1] in ("=", "!"):
            ahead, negated = self._characters(folds), opening[1] == "!"
            piece = None if ahead is None else self._test(ahead ^ negated, at_end=negated)
        else:
            piece = self._choice(folds or opening[1] == "i:")
        if piece is None or not self._take(r"\)"):
            self._at = start
            self._refuse_here()
        return piece

    def _characters(self, folds: bool) -> Members | None:
        """Read what matches one character, if that comes next."""
        start = self._at
        if self._take(r"\[\^?\]?"):
            depth = 1
            while depth and (token := self._take(r"(?s)\\.|\[\^?\]?|.")):
                depth += token[0].startswith("[") - (token[0] == "]")
        elif not self._take(_ESCAPE) and not self._take(r"[^\\()|?*+{^$]"):
            return None
        source = self._regex[start : self._at]
        if re.fullmatch(r"(?s)[^.]|\\\W", source) and not folds:
            return members(source[-1])
        if source in self._named:
            return self._named[source]
        return matching(f"(?i:{source})" if folds else source, self._syntax)

    def _test(self, characters: Members, *, at_end: bool = False, reads: bool = False) -> _Piece:
        same = (np.array_equal(characters, known) and at_end == ends for known, ends in self.tests)
        test = next((index for index, equal in enumerate(same) if equal), len(self.tests))
        self.tests[test : test + 1] = [(characters, at_end)]

        def build(rest: _Node) -> _Node:
            self._nodes += 1
            if self._nodes > _MOST_NODES:
                self.refuse("is too large")
            return _Node([rest], test, reads)

        return build


def _chain(pieces: list[_Piece], rest: _Node) -> _Node:
    return functools.reduce(lambda node, piece: piece(node), reversed(pieces), rest)
