"""Writes a dialect's patterns as rules of an llguidance grammar.

Its lexer takes the longest lexeme and never backs up. So space is always a lexeme of its own, so is the markup between
two spaces or special tokens, and free text is one with the marker that ends it.
"""

import json
import re
from collections.abc import Mapping

from precast.runtime.chat.dialects.dialect import HOLES, KEY, NAME, WORD, WORD_TEXT
from precast.runtime.errors import RequestError

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"
_MOST_RULES = 20_000
"""Enough for a few thousand properties, and about a second of work."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def without(text: str, *markers: str) -> str:
    """Return a terminal's expression for the part of another that holds none of some markers."""
    found = [literal(marker) for marker in markers if marker]
    return f"({text} & ~({ANY_TEXT} {either(found)} {ANY_TEXT}))" if found else text


class Lark:
    """The rules of one grammar. `specials` gives the ids of the special tokens that its markup spells."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        self._specials = specials
        names = sorted(specials, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._rules: dict[str, str] = {}

    def text(self, start: str) -> str:
        return "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **self._rules}.items())

    def rule(self, expression: str, prefix: str = "r") -> str:
        """Return the name of a rule for an expression."""
        if (name := self._names.get(prefix + expression)) is None:
            name = self._names[prefix + expression] = self.reserve(prefix)
            self.define(name, expression)
        return name

    def terminal(self, expression: str) -> str:
        return self.rule(expression, "T")

    def reserve(self, prefix: str = "r") -> str:
        """Return the name of a rule that is defined later, so that it can refer to itself."""
        if len(self._rules) >= _MOST_RULES:
            raise RequestError("The tools have too many properties in all to be enforced. Offer fewer.", "tools")
        self._rules[name := f"{prefix}{len(self._rules)}"] = ""
        return name

    def define(self, name: str, expression: str) -> None:
        self._rules[name] = expression or '""'

    def is_special(self, marker: str) -> bool:
        return marker in self._specials

    def spell(self, pattern: str, name: str = "") -> str:
        """Return an expression for a pattern. `name` is a terminal's expression for the name in it."""
        symbols = []
        for index, piece in enumerate(self._special.split(pattern)):
            if index % 2:
                symbols.append(f"<[{self._specials[piece]}]>")
                continue
            words = re.findall(r"\s+|\S+", piece)
            symbols += [self._space(word) if word.isspace() else self.lexeme(word, name) for word in words]
        return " ".join(symbols)

    def lexeme(self, pattern: str, name: str = "") -> str:
        """Return one terminal for a pattern that holds no special token."""
        holes = {NAME: name, KEY: name, WORD: f"/{WORD_TEXT}/"}
        parts = filter(None, re.split(f"([{HOLES}])", pattern))
        return self.terminal(" ".join(holes.get(part) or literal(part) for part in parts))

    def until(self, text: str, marker: str) -> str:
        """Return an expression for some text, given as a terminal's expression, and then a marker."""
        lead = self._special.split(marker)[0]
        return f"{self.terminal(f'{text} {literal(lead)}' if lead else text)} {self.spell(marker[len(lead) :])}"

    def _space(self, space: str) -> str:
        """Templates are not of one mind on newlines, even within themselves."""
        if "\n" not in space:
            return literal(space)
        return self.terminal(f"/[ \\n]{{1,{max(2, len(space))}}}/") + "?"
