"""SentencePiece's precompiled normalizer, which `tokenizers` applies to grapheme clusters.

It is saved as the size of a double-array trie, the trie, and the replacements, each ended by NUL.
"""

import base64
import functools
import itertools

import numpy as np

from precast.compiler.export.text.characters import Members, characters, matching, normalized
from precast.compiler.export.text.patterns import pattern
from precast.compiler.export.text.tables import Field, Tables

_LONGEST_CLUSTER = 5
"""In bytes. A longer one is not looked up."""
_HAS_LEAF, _IS_VALUE = 1 << 8, 1 << 31
_LEAD, _VOWEL, _TAIL, _OPEN, _CLOSED = (rf"\p{{gcb={kind}}}" for kind in ("L", "V", "T", "LV", "LVT"))
_CORES = (
    f"{_LEAD}*(?:{_VOWEL}+|{_OPEN}{_VOWEL}*|{_CLOSED}){_TAIL}*|{_LEAD}+|{_TAIL}+",
    r"\p{pictograph}(?:\p{modifier}*\u200d\p{pictograph})*",
    r"\p{consonant}(?:\p{inner}*\p{linker}\p{inner}*\p{consonant})*",
    r"\p{other}",
)
_CLUSTER = rf"\r\n|\p{{control}}|\p{{prepend}}*(?:{'|'.join(_CORES)})\p{{extend}}*"
"""As in Unicode's annex 29, but for flags, which are too long to look up however they pair."""


def short_entries(saved: str) -> dict[str, str]:
    """Return the replacement of each key that a cluster can begin with."""
    data = base64.b64decode(saved)
    size = int.from_bytes(data[:4], "little")
    units, texts = np.frombuffer(data[4 : 4 + size], "<u4").astype(np.int64), data[4 + size :]
    children = np.arange(len(units)) ^ (units >> 10) << ((units & 1 << 9) >> 6)
    labels = np.arange(1, 256)
    keys, nodes, entries = [b""], np.array([0]), {}
    for _ in range(_LONGEST_CLUSTER):
        places = children[nodes, None] ^ labels
        parents, taken = np.nonzero(units.take(places, mode="clip") & (_IS_VALUE | 255) == labels)
        keys = [keys[parent] + bytes([byte]) for parent, byte in zip(parents, labels[taken], strict=True)]
        nodes = places[parents, taken]
        for leaf in np.flatnonzero(units[nodes] & _HAS_LEAF):
            start = units[children[nodes[leaf]]] & ~_IS_VALUE
            entries[keys[leaf].decode()] = texts[start : texts.index(0, start)].decode()
    return entries


def cluster_pattern(tables: Tables) -> Field:
    return pattern(tables, _CLUSTER, "fancy_regex", **_cluster_classes())


@functools.cache
def _cluster_classes() -> dict[str, Members]:
    """Find the properties that change between versions of Unicode, with a map that makes one `x` of any key."""
    trie = np.zeros(768, "<u4")
    trie[0], trie[257:512], trie[512:] = 256 << 10, np.arange(1, 256) | _HAS_LEAF | 768 << 10, _IS_VALUE
    saved = base64.b64encode(trie.nbytes.to_bytes(4, "little") + trie.tobytes() + b"x\0").decode()

    everything = np.ones(len(characters()), np.bool_)

    def give(count: int, before: str, after: str, among: Members = everything) -> Members:
        """A short cluster gives one character, and a long one as many as it has."""
        probes = (before + each + after for each in itertools.compress(characters(), among.tolist()))
        results = normalized({"type": "Precompiled", "precompiled_charsmap": saved}, probes)
        found = among.copy()
        found[among] = np.array(list(map(len, results))) == count
        return found

    # Each probe ends with a short cluster, unless that is joined to what comes before.
    ka, virama, accent, joiner = "\u0915", "\u094d", "\u0300", "\u200d"
    extend, control = give(1, "a", ""), matching(r"[\p{gcb=Control}\r\n]")
    return {
        "control": control,
        "other": ~control,
        "extend": extend,
        "prepend": give(1, "", "a"),
        "pictograph": give(4, "", f"{joiner}\xa9{accent}"),
        "consonant": give(4, "", virama + ka + accent),
        "modifier": give(5, "\U0001f600", f"{joiner}\xa9{accent}", extend),
        "linker": give(4, ka, ka + accent, extend),
        "inner": give(5, ka + virama, ka + accent, extend),
    }
