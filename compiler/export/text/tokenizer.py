"""A tokenizer as the `pc_tokenizer` of `c/tables.h`."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import tokenizers

from precast.compiler.export.text import normalizers
from precast.compiler.export.text.characters import Json, characters, ranges, spaces, word_characters, word_counts
from precast.compiler.export.text.patterns import pattern, saved_pattern
from precast.compiler.export.text.tables import NONE, Array, Field, Tables, refuse
from precast.runtime.chat.tokenizer import BYTE_LEVEL, Tokenizer

_BPE, _UNIGRAM, _WORDPIECE = range(3)
_BYTE_LEVEL, _WHOLE_WORDS, _FUSE_UNKNOWN = 1, 2, 4
_UNKNOWN_PENALTY = 10.0
_JOINED = {
    "Isolated": (),
    "Removed": (),
    "Contiguous": ((False, False), (True, True)),
    "MergedWithPrevious": ((False, True),),
    "MergedWithNext": ((True, False),),
}
"""The neighbours that each behaviour of a split makes one word of, by whether each is a delimiter."""
_SPLIT_DEFAULTS = {"behavior": "Isolated", "invert": False, "individual_digits": False}


def compile_tokenizer(tables: Tables, tokenizer: Tokenizer, lowercase: bool) -> Field:
    # Saved again, a file of any age has one form, in which byte-level and Metaspace steps are taken apart.
    document = json.loads(tokenizers.Tokenizer.from_str(tokenizer.json).to_str(), parse_float=_score)
    compiled = tokenizer.compiled
    added: dict[bool, dict[bytes, int]] = {False: {}, True: {}}
    for token, entry in sorted(compiled.added_tokens.items()):
        added[entry.normalized].setdefault((compiled.id_to_token(token) or "").encode(), token)
    single_words = any(entry.single_word for entry in compiled.added_tokens.values())
    before, after = _surroundings(document["post_processor"])
    opening = next(iter(before + after), NONE)
    return (
        tables.array(normalizers.python_lowercase(tables) if lowercase else []),
        [tables.array(list(normalizers.steps(tables, document[key]))) for key in ("normalizer", "piece_normalizer")],
        [tables.lexicon(each) for each in added.values()],
        ranges(tables, spaces()),
        ranges(tables, word_characters()) if single_words else Array(),
        tables.array(list(_splits(tables, document["pre_tokenizer"])) if document["pre_tokenizer"] else []),
        _model(tables, document["model"]),
        tables.array(before),
        tables.array(after),
        opening if opening in tokenizer.special else NONE,
        tokenizer.strips_space,
    )


def _score(literal: str) -> float:
    """Read a number as `tokenizers` does, rounding twice. Its last bit decides ties between Unigram's paths."""
    sign, digits, exponent = Decimal(literal).as_tuple()
    whole, scale = float(Decimal((sign, digits, 0))), float(f"1e{abs(int(exponent))}")
    return whole / scale if int(exponent) < 0 else whole * scale


def _surroundings(processor: Json | None) -> tuple[list[int], list[int]]:
    """Return the ids that go before a text, and after it."""
    parts: list[Json] = processor.get("single", ()) if processor else [{"seq": "A"}]
    ids = [token for part in parts for token in part.get("ids", [NONE])]
    if ids.count(NONE) != 1:
        refuse(f"the tokenizer's post-processor {json.dumps(processor)[:200]}")
    return ids[: ids.index(NONE)], ids[ids.index(NONE) + 1 :]


def _splits(tables: Tables, step: Json) -> Iterator[Field]:
    match {**_SPLIT_DEFAULTS, **step}:
        case {"type": "Sequence", "pretokenizers": parts}:
            for part in parts:
                yield from _splits(tables, part)
        case {"type": "Split", "pattern": saved, "behavior": behavior, "invert": invert}:
            yield _split(saved_pattern(tables, saved), behavior, invert)
        case {"type": "CharDelimiterSplit", "delimiter": delimiter}:
            yield _split(pattern(tables, re.escape(delimiter)), "Removed")
        case {"type": "WhitespaceSplit"}:
            yield _split(pattern(tables, r"\s+"), "Removed")
        case {"type": "BertPreTokenizer"}:
            yield from _splits(tables, {"type": "WhitespaceSplit"})
            yield from _splits(tables, {"type": "Punctuation", "behavior": "Isolated"})
        case {"type": "Whitespace"}:
            yield from _splits(tables, {"type": "WhitespaceSplit"})
            yield _split(_apart(tables, step, "!"), "Contiguous")
        case {"type": "Digits", "individual_digits": individual}:
            yield _split(_apart(tables, step, "a"), "Isolated" if individual else "Contiguous")
        case {"type": "Punctuation", "behavior": behavior}:
            yield _split(_apart(tables, step, "a"), behavior)
        case _:
            refuse(f"the tokenizer's pre-tokenizer {json.dumps(step)[:200]}")


def _apart(tables: Tables, step: Json, neighbour: str) -> Field:
    """Store a pattern for one character at which a step cuts a run of `neighbour`."""
    counts = word_counts(step, (neighbour + each + neighbour for each in characters()))
    return pattern(tables, r"\p{apart}", apart=counts > 1)


def _split(regex: Field, behavior: str, invert: bool = False) -> Field:
    joins = sum(1 << (2 * (first ^ invert) + (second ^ invert)) for first, second in _JOINED[behavior])
    return regex, joins, (behavior == "Removed") << (not invert)


def _model(tables: Tables, model: Json) -> Field:
    kind, no_merges, nothing = model["type"], [Array()] * 3, Array()
    if kind not in ("BPE", "Unigram", "WordPiece"):
        refuse(f"a tokenizer of the kind {kind}")
    if kind == "BPE":
        return _bpe(tables, model), nothing, nothing, 0
    if model.get("unk_id") is None and model.get("unk_token") not in model["vocab"]:
        refuse(f"the tokenizer's {kind}, which has no unknown token")
    if kind == "Unigram":
        ids = {piece.encode(): token for token, (piece, _) in enumerate(model["vocab"])}
        scores = [score for _, score in model["vocab"]]
        fallback = [ids.get(b"<0x%02X>" % byte, NONE) for byte in range(256)] if model.get("byte_fallback") else []
        head = _UNIGRAM, 0, model["unk_id"], tables.lexicon(ids), tables.array(fallback)
        return head, no_merges, tables.doubles([*scores, min(scores) - _UNKNOWN_PENALTY]), nothing, 0
    ids = {piece.encode(): token for piece, token in model["vocab"].items()}
    prefix, longest = model["continuing_subword_prefix"].encode(), model.get("max_input_chars_per_word")
    inner = {piece.removeprefix(prefix): token for piece, token in ids.items() if piece.startswith(prefix)}
    head = _WORDPIECE, 0, model["vocab"][model["unk_token"]], tables.lexicon(ids), nothing
    return head, no_merges, nothing, tables.lexicon(inner), NONE if longest is None else min(longest, NONE)


def _bpe(tables: Tables, model: Json) -> Field:
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            refuse(f"the tokenizer's BPE, which has the option {option}")
    vocabulary: dict[str, int] = model["vocab"]
    byte_level, whole_words = bool(model.get("byte_level")), bool(model.get("ignore_merges"))
    wanted = vocabulary if whole_words else [piece for piece in vocabulary if len(piece) == 1 and not byte_level]
    pieces = {_bytes(piece) if byte_level else piece.encode(): vocabulary[piece] for piece in wanted}
    byte_ids = []
    if byte_level:
        byte_ids = [vocabulary.get(piece, NONE) for piece in sorted(BYTE_LEVEL, key=BYTE_LEVEL.__getitem__)]
    elif model.get("byte_fallback") and any(f"<0x{byte:02X}>" in vocabulary for byte in range(256)):
        byte_ids = [vocabulary.get(f"<0x{byte:02X}>", vocabulary.get(chr(byte), NONE)) for byte in range(256)]
    ranks = {(vocabulary[left], vocabulary[right]): rank for rank, (left, right) in enumerate(model["merges"])}
    return (
        _BPE,
        _BYTE_LEVEL * byte_level | _WHOLE_WORDS * whole_words | _FUSE_UNKNOWN * bool(model.get("fuse_unk")),
        vocabulary.get(model["unk_token"], NONE) if model.get("unk_token") else NONE,
        tables.lexicon(pieces),
        tables.array(byte_ids),
        tables.pairs(ranks, max(vocabulary.values(), default=0) + 1),
        tables.array(np.array([vocabulary[left + right] for left, right in model["merges"]], np.uint32)),
    )


def _bytes(piece: str) -> bytes:
    return b"".join(bytes([BYTE_LEVEL[each]]) if each in BYTE_LEVEL else each.encode() for each in piece)
