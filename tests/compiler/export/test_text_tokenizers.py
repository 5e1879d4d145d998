"""An export's tokenizer, in C, against `tokenizers`."""

import functools
import itertools
import re
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from precast.compiler.checkpoints.gguf.pretokenizers import PRETOKENIZERS
from precast.compiler.export.text.compile import compile_text
from precast.runtime.bundle.manifest import Text
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError
from support.any_text import any_texts
from support.any_tokenizer import byte_level_bpe, character_bpe, precompiled, tokenizer_json, unigram, wordpiece
from support.exported_text import INVALID, TOO_LONG, Exported, TextError
from support.vocabularies import byte_level_json, sentencepiece_json

BEHAVIORS = ("Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext")
BERT = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
CHARSMAP = {
    "\xaa": "a",
    "\xa9": "(c)",
    "\u2122": "TM",
    "e\u0301": "\xe9",
    "\u0958": "k",
    "\r": "",
    "\u0323": "",
    "T": "t",
}
ADDED = [
    {"content": "<s>", "special": True},
    {"content": "<s>>"},
    {"content": "<left>", "lstrip": True},
    {"content": "<right>", "rstrip": True, "special": True},
    {"content": "ab", "single_word": True},
    {"content": "\n\n"},
    {"content": "The Word", "normalized": True, "lstrip": True, "rstrip": True},
]


def regex(pattern, syntax="oniguruma"):
    return {"Regex": {"pattern": pattern, "syntax": syntax}}


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def metaspace(prepend, match="only_space"):
    return {"type": "Metaspace", "replacement": "\u2581", "prepend": prepend, "whitespace_match": match}


def export(document, context=4096, **options):
    return Exported(compile_text(document, None, Text((), {}, {}), **options), context)


def assert_same_ids(document, count=1500, words=()):
    exported, reference = export(document), tokenizers.Tokenizer.from_str(document)
    reference.padding = reference.truncation = None
    compiled = reference.compile()
    for text in any_texts(7, count, words):
        assert exported.encode(text, special=False) == compiled.encode(text, add_special_tokens=False).ids, ascii(text)


@pytest.mark.parametrize(
    "model",
    [
        byte_level_bpe,
        functools.partial(byte_level_bpe, ignore_merges=True),
        functools.partial(character_bpe, byte_fallback=True),
        functools.partial(character_bpe, unk_token="<unk>", fuse_unk=True),
        functools.partial(character_bpe, unk_token="<unk>"),
        character_bpe,
        unigram,
        functools.partial(unigram, byte_fallback=True),
        wordpiece,
    ],
)
def test_each_kind_gives_the_ids_of_tokenizers(model):
    assert_same_ids(tokenizer_json(model(), pre_tokenizer=split({"String": " "}, "MergedWithNext")), words=["<unk>"])


@pytest.mark.parametrize(
    "normalizer",
    [
        *({"type": name} for name in ("NFC", "NFD", "NFKC", "Lowercase")),
        *(pytest.param({"type": name}, marks=pytest.mark.matrix) for name in ("NFKD", "StripAccents", "Nmt")),
        {**BERT, "lowercase": True},
        pytest.param({**BERT, "lowercase": False}, marks=pytest.mark.matrix),
        precompiled(CHARSMAP),
        {"type": "Strip", "strip_left": False, "strip_right": True},
        {"type": "Replace", "pattern": regex(" {2,}"), "content": "\u2581"},
        {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "\u2581"},
                {"type": "Replace", "pattern": {"String": ".."}, "content": ""},
            ],
        },
    ],
    ids=lambda normalizer: normalizer["type"],
)
def test_each_normalizer_gives_the_ids_of_tokenizers(normalizer):
    assert_same_ids(tokenizer_json(byte_level_bpe(), normalizer=normalizer), 3000, words=list(CHARSMAP))


def test_sentencepieces_map_sees_the_grapheme_clusters_of_tokenizers():
    """A short cluster is replaced whole, so its accent shows whether it was joined to what comes before."""
    document = tokenizer_json(byte_level_bpe(), normalizer=precompiled(CHARSMAP))
    exported, reference = export(document), Tokenizer(document)
    contexts = "\u0915\u094d\u093c\u093e\u200d\U0001f600\u0600\u1100\r\n\u0300a"
    for before in itertools.product(contexts, repeat=3):
        text = " ".join("".join(before) + key + "\u0300" for key in "\xa9\u0958T")
        assert exported.encode(text) == reference.encode(text), ascii(text)


@pytest.mark.parametrize("name", {each.patterns: name for name, each in PRETOKENIZERS.items()}.values())
def test_every_known_split_rule_gives_the_words_of_tokenizers(name):
    steps = [split(regex(pattern)) for pattern in PRETOKENIZERS[name].patterns]
    assert_same_ids(tokenizer_json(wordpiece(), pre_tokenizer={"type": "Sequence", "pretokenizers": steps}), 800)


@pytest.mark.parametrize(
    "step",
    [
        *(split(regex(r"\s|\p{N}+"), behavior, invert) for behavior in BEHAVIORS for invert in (False, True)),
        *({"type": name} for name in ("BertPreTokenizer", "Whitespace", "Digits")),
        {"type": "Digits", "individual_digits": True},
        {"type": "Punctuation", "behavior": "MergedWithNext"},
        {"type": "CharDelimiterSplit", "delimiter": "."},
        split(regex(r"'(?i:[st]|ll)|[^\r\n\p{L}\p{N}]?+\p{L}+| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]")),
        split(regex(r"\p{L}++a|\p{N}{2,3}+1|\s+$|(a|ab)+?(?=\s)|.??\.", "fancy_regex")),
    ],
    ids=lambda step: step["type"],
)
def test_each_pre_tokenizer_gives_the_words_of_tokenizers(step):
    assert_same_ids(tokenizer_json(wordpiece(), pre_tokenizer=step), 800)


@pytest.mark.parametrize(
    "step",
    [
        metaspace("always"),
        metaspace("first"),
        metaspace("never"),
        metaspace("always", "any_unicode"),
        {"type": "PrefixSpace"},
    ],
)
def test_added_tokens_and_the_spaces_beside_them_are_found_as_in_tokenizers(step):
    model = character_bpe(byte_fallback=True)
    document = tokenizer_json(model, ADDED, normalizer={"type": "Lowercase"}, piece_normalizer=step)
    assert_same_ids(document, words=[each["content"] for each in ADDED])


@pytest.mark.real_weights
@pytest.mark.parametrize(
    "model",
    [
        pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.matrix),
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.matrix),
    ],
)
def test_real_tokenizers_give_the_ids_of_tokenizers(model):
    document = Path(hf_hub_download(model, "tokenizer.json")).read_text(encoding="utf-8")
    assert_same_ids(document, words=["<|im_end|>", "[SEP]", "<mask>"])


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_text_gets_one_bos_and_is_lowered_as_python_lowers_it(lowercase):
    document = sentencepiece_json()
    exported, reference = export(document, lowercase=lowercase), Tokenizer(document)
    for text in any_texts(3, 1500, ["<s>", "<S>", "\u03a3"]):
        assert exported.encode(text) == reference.encode(text.lower() if lowercase else text), ascii(text)


@pytest.mark.parametrize(
    "document", [byte_level_json(["<x>"], ["\xe9 "]), sentencepiece_json(["<x>"])], ids=["bytes", "pieces"]
)
def test_each_token_has_its_bytes_and_other_ids_have_none(document):
    exported, reference = export(document), Tokenizer(document)
    assert list(map(exported.token, range(-1, reference.size + 1))) == [b"", *reference.vocabulary(), b""]


@pytest.mark.parametrize(
    "text", [b"a\xff", b"a\xc3", b"a\xc0\x80", b"a\xed\xa0\x80", b"a\xf4\x90\x80\x80", b"a\xe0\x9f\xbf"]
)
def test_bytes_that_are_not_utf8_are_refused_with_their_place(text):
    with pytest.raises(TextError, match="not UTF-8, at byte 1") as caught:
        export(byte_level_json()).encode(text)
    assert caught.value.status == INVALID


def test_a_text_past_the_memory_or_the_room_for_ids_is_refused():
    exported = export(sentencepiece_json(), context=16)
    for text, capacity, message in [
        ("a" * 70_000, None, "65920 bytes"),
        (" " * 30_000, None, "65920 bytes"),
        ("the world", 2, "3 tokens"),
    ]:
        with pytest.raises(TextError, match=message) as caught:
            exported.encode(text, capacity=capacity)
        assert caught.value.status == TOO_LONG
    assert len(exported.encode("the world", capacity=3)) == 3


@pytest.mark.parametrize(
    ("model", "parts", "named"),
    [
        ({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}, {}, "WordLevel"),
        (
            {"type": "BPE", "byte_level": False, "vocab": {"a": 0}, "merges": [], "end_of_word_suffix": "</w>"},
            {},
            "end_of_word_suffix",
        ),
        ({"type": "Unigram", "vocab": [["a", 0.0]]}, {}, "no unknown token"),
        (None, {"normalizer": {"type": "ByteLevel"}}, "ByteLevel"),
        (None, {"pre_tokenizer": {"type": "FixedLength", "length": 3}}, "FixedLength"),
        (None, {"pre_tokenizer": split(regex(r"a(?=bc)"))}, "'(?=bc)' at character 2"),
        (None, {"pre_tokenizer": split(regex(r"(?<=a)b"))}, "'(?<=a)b' at character 1"),
        (None, {"pre_tokenizer": split(regex(r"a\b"))}, "at character 2"),
        (None, {"pre_tokenizer": split(regex(r"(a|b?)+c"))}, "at character 1"),
        (None, {"pre_tokenizer": split(regex(r"a*"))}, "can match an empty text"),
        (None, {"pre_tokenizer": split(regex(r"[ab]*a[ab]{12}"))}, "too large"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(model, parts, named):
    with pytest.raises(CompileError, match=f"{re.escape(named)}.*--tokens-only"):
        export(tokenizer_json(model or wordpiece(), **parts))
