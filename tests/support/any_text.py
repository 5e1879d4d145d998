"""Seeded random texts, which reach all of Unicode and dwell on what tokenizers treat specially."""

import random
import unicodedata

_TRICKY = [
    *" \t\n\r\x0b\x0c\x00\x1c\x85\xa0\u2003\u2028\u3000\ufeff\ufffd\u200b\u200d\u2581",
    *("  ", "   ", "\r\n", "\n\n", " \n", "'s", "'S", "'\u017f", "'ll", "'T", "'", "/", "##", "...", "!?", "_", "$"),
    *(
        "the",
        " the",
        "The",
        "THE",
        "world",
        "aaaa",
        "ab",
        "ing",
        "0",
        "12",
        "12345",
        "\u0663",
        "\xb2",
        "\xbd",
        "\u2167",
    ),
    *"\xe9\xc5\xdf\u0130\u0131\u03a3\u03a3\u01c5\u02b0\xaa\xa9\u2122\ufb01\uff21\u212b\u1e69\u0958\u0344\u0f73",
    *"\u0300\u0301\u0323\u0327\u0334\u0345\u05b0\u093c\u093e\u094d\u0915\u0600\u0e33\u3099\ufe0f\U0001d165\U0001d16d",
    *"\u4e16\u754c\u3042\u304b\u30ab\uff76\uff9e\uac00\uac01\u1100\u1161\u11a8\U00020000\U0001f600\U0001f1e9\U0001f3fd",
]
_MARKS = [chr(point) for point in range(0x300, 0x1F000) if unicodedata.combining(chr(point))]


def any_character(generator):
    point = generator.randrange(generator.choice((0x80, 0x800, 0x3400, 0x10000, 0x20000, 0x110000)))
    return chr(point) if not 0xD800 <= point < 0xE000 else "?"


def any_texts(seed, count, words=()):
    """Yield texts, which also hold some `words`, whole and cut short."""
    generator = random.Random(seed)

    def part():
        kind = generator.random()
        if words and kind < 0.25:
            word = generator.choice(words)
            return word if kind < 0.2 else word[: generator.randrange(len(word) + 1)]
        if kind < 0.75:
            return generator.choice(_TRICKY) * generator.choice((1, 1, 1, 1, 2, 7))
        return generator.choice(_MARKS) if kind < 0.8 else any_character(generator)

    for _ in range(count):
        yield "".join(part() for _ in range(generator.choice((0, 1, 2, 3, 5, 8, 13, 40))))
