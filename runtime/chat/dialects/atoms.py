"""Comparison of markup by whole markers and words, so that what two strings share never ends inside one."""

import itertools
import re
from collections.abc import Iterable, Sequence

from precast.runtime.chat.dialects.dialect import TAG


class Atoms:
    """Cuts markup into markers, words and single characters. A marker is a tag, or one of `tokens` in `sample`."""

    def __init__(self, tokens: Iterable[str], sample: str) -> None:
        used = (token for token in tokens if token in sample and len(token.strip()) > 2 and not token.isalnum())
        self._marker = re.compile("|".join([TAG, *map(re.escape, sorted(used, key=len, reverse=True))]))
        self._atom = re.compile(rf"{self._marker.pattern}|\w+|.", re.DOTALL)

    def markers(self, text: str) -> list[str]:
        return self._marker.findall(text)

    def prefix(self, *texts: str) -> str:
        return "".join(_shared([self._atom.findall(text) for text in texts]))

    def suffix(self, *texts: str) -> str:
        return "".join(reversed(_shared([self._atom.findall(text)[::-1] for text in texts])))


def _shared(lists: Sequence[Sequence[str]]) -> list[str]:
    return [each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*lists, strict=False))]
