"""Tokenizers rebuilt from GGUF metadata, against the originals and against SentencePiece's own rule."""

import json
from itertools import pairwise
from pathlib import Path

import huggingface_hub
import llguidance
import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from precast.compiler.checkpoints.gguf.file import GGUFFile
from precast.compiler.checkpoints.gguf.pretokenizers import PRETOKENIZERS
from precast.compiler.checkpoints.gguf.vocabulary import Vocabulary
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError
from support.checkpoints import SMOL
from support.gguf_files import BYTE_LEVEL, TOKENS, write_gguf
from support.reference import PROSE

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
AWKWARD = [
    "In 2024, 1234567 people paid $3.14159, or ٣٤ and ½.",
    "I'M sure they'll say it's Jo's, but we'VE not.",
    "a  b   c\t\td \n\n  e     ",
    "one\r\ntwo\r\n\r\n three\r",
    "日本語のテキスト、中文 한국어 🫠 𓀀",
    "<|im_start|>user\n<think>hm</think> <|im_end|>\n",
    "",
]

PIECES = {
    **dict.fromkeys("▁abc", -50.0),
    **{"ab": -3.0, "bc": -1.0, "▁a": -2.0, "abc": -6.0, "▁ab": -4.0, "ca": -5.0, "▁abc": -7.0, "bca": -0.5},
    **dict.fromkeys(["▁▁", "▁▁▁", "▁▁▁▁"], -1e9),
}
CONTROLS = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
BYTES = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}


def sentencepiece(added=None):
    types = CONTROLS | BYTES | dict.fromkeys(PIECES, TokenType.NORMAL) | (added or {})
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(types),
        "tokenizer.ggml.token_type": list(map(int, types.values())),
        "tokenizer.ggml.scores": [PIECES.get(token, 0.0) for token in types],
    }


def byte_level(added=None, merges=(), **changes):
    added = {merge.replace(" ", ""): TokenType.NORMAL for merge in merges} | (added or {})
    keys = BYTE_LEVEL | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    keys["tokenizer.ggml.merges"] = [*merges, *keys["tokenizer.ggml.merges"]]
    keys["tokenizer.ggml.token_type"] = [*keys["tokenizer.ggml.token_type"], *map(int, added.values())]
    return keys | {"tokenizer.ggml.tokens": [*TOKENS, *added]}


@pytest.fixture(scope="module")
def rebuild(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "vocabulary.gguf"
    return lambda keys: Vocabulary(GGUFFile(write_gguf(path, keys)).metadata)


@pytest.fixture(scope="module")
def pieces(rebuild):
    """A function that returns the tokens of a text, as the file spells them."""

    def split(keys, text):
        return [keys["tokenizer.ggml.tokens"][id] for id in Tokenizer(rebuild(keys).tokenizer_json).encode(text)]

    return split


@pytest.mark.real_weights
def test_smollm2_gives_the_ids_of_its_original_tokenizer(rebuild):
    document = json.loads(Path(huggingface_hub.hf_hub_download(SMOL, "tokenizer.json")).read_text())
    tokens = sorted(document["model"]["vocab"], key=document["model"]["vocab"].get)
    controls = {added["content"] for added in document["added_tokens"]}
    thinking = ["<think>", "</think>"]
    for id, content in enumerate(thinking, len(tokens)):
        document["added_tokens"].append(document["added_tokens"][0] | {"id": id, "content": content, "special": False})
    keys = BYTE_LEVEL | {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens + thinking,
        "tokenizer.ggml.token_type": [3 if token in controls else 1 for token in tokens] + [4, 4],
        "tokenizer.ggml.merges": document["model"]["merges"],
    }
    original, rebuilt = Tokenizer(json.dumps(document)), Tokenizer(rebuild(keys).tokenizer_json)
    for text in [*AWKWARD, PROSE.read_text()]:
        assert rebuilt.encode(text) == original.encode(text)
    assert rebuilt.vocabulary() == original.vocabulary()
    assert rebuilt.special == original.special


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gpt-2", "1234'S", ["1234", "'", "S"]),
        ("smollm", "1234'S", ["1", "2", "3", "4", "'", "S"]),
        ("llama-bpe", "1234'S", ["<|im_start|>", "123", "4", "'S"]),
        ("qwen2", "1234'S", ["1", "2", "3", "4", "'S"]),
        ("tekken", "12aB", ["<|im_start|>", "1", "2", "a", "B"]),
        ("dbrx", "12aB", ["12", "aB"]),
        ("bailingmoe2", "12aB", ["1", "2", "aB"]),
        ("kimi-k2", "1234aB", ["123", "4", "a", "B"]),
        ("qwen2", "e\u0301", ["Ã©"]),
        ("gpt-2", "e\u0301", ["e", "Ì", "ģ"]),
        ("llama-bpe", "xyz", ["<|im_start|>", "xyz"]),
        ("dbrx", "xyz", ["x", "y", "z"]),
    ],
)
def test_pretokenizer_decides_digits_case_accents_and_bos(pieces, name, text, expected):
    keys = byte_level({"xyz": TokenType.NORMAL}, ["1 2", "12 3", "123 4", "' S", "a B"], pre=name)
    assert pieces(keys, text) == expected


@pytest.mark.parametrize("name", [*PRETOKENIZERS, "sentencepiece"])
def test_every_tokenizer_loses_no_text_and_suits_llguidance(rebuild, name):
    vocabulary = rebuild(byte_level(pre=name) if name in PRETOKENIZERS else sentencepiece())
    tokenizer = Tokenizer(vocabulary.tokenizer_json)
    for text in AWKWARD:
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False), skip_special_tokens=False) == text
    guided = llguidance.LLTokenizer(vocabulary.tokenizer_json, eos_token=2)
    assert guided.decode_bytes(tokenizer.encode("é ab", add_special_tokens=False)).lstrip() == "é ab".encode()


def merge_by_score(text):
    """SentencePiece's BPE: join the neighbours that make the best piece, the leftmost of equals, until none do."""
    symbols = list("▁" + text.replace(" ", "▁"))
    while joins := [(-PIECES[a + b], at) for at, (a, b) in enumerate(pairwise(symbols)) if a + b in PIECES]:
        at = min(joins)[1]
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    return [piece for s in symbols for piece in ([s] if s in PIECES else [f"<0x{byte:02X}>" for byte in s.encode()])]


def test_merges_derived_from_scores_follow_sentencepiece(rebuild):
    keys = sentencepiece()
    tokenizer, tokens = Tokenizer(rebuild(keys).tokenizer_json), keys["tokenizer.ggml.tokens"]

    @SEEDED
    @given(st.text("abc é\n", min_size=1, max_size=16))
    def check(text):
        assert [tokens[id] for id in tokenizer.encode(text)] == ["<s>", *merge_by_score(text)]

    check()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["<s>", "▁a", "</s>", "▁a"]),
        ({"add_space_prefix": False, "add_bos_token": False}, ["a", "</s>", "a"]),
        ({"metaspace.prepend_scheme": "first", "add_eos_token": True}, ["<s>", "▁a", "</s>", "a", "</s>"]),
    ],
)
def test_file_says_where_a_space_bos_and_eos_are_added(pieces, changes, expected):
    assert pieces(sentencepiece() | {f"tokenizer.ggml.{k}": v for k, v in changes.items()}, "a</s>a") == expected


def test_file_without_scores_merges_by_id_and_keeps_its_markers(pieces):
    keys = sentencepiece({"[INST]": TokenType.NORMAL}) | {"tokenizer.ggml.add_space_prefix": False}
    keys["tokenizer.ggml.scores"] = [-1000.0] * len(keys["tokenizer.ggml.tokens"])
    assert pieces(keys, "[INST]bca  a") == ["<s>", "[INST]", "bca", "▁", "▁a"]


def test_phi3_markers_swallow_the_newline_after_them(pieces):
    keys = sentencepiece({"<|user|>": TokenType.CONTROL})
    assert pieces(keys | {"general.architecture": "phi3"}, "<|user|>\na") == ["<s>", "<|user|>", "▁a"]
    assert pieces(keys, "<|user|>\na") == ["<s>", "<|user|>", "▁", "<0x0A>", "a"]


def test_harmony_stops_at_a_return_or_a_call_and_not_at_the_end_of_a_message(rebuild):
    def stops(*markers):
        vocabulary = rebuild(byte_level(dict.fromkeys(markers, TokenType.CONTROL)))
        return {Tokenizer(vocabulary.tokenizer_json).token_bytes(token).decode() for token in vocabulary.stop_tokens}

    assert stops("<|end|>") - stops() == {"<|end|>"}
    assert stops("<|end|>", "<|return|>", "<|call|>") - stops() == {"<|return|>", "<|call|>"}


def test_every_end_of_turn_stops_but_an_html_tag_does_not(rebuild):
    added = {"<end_of_turn>": TokenType.USER_DEFINED, "</s>": TokenType.USER_DEFINED, "<|done|>": TokenType.CONTROL}
    vocabulary = rebuild(byte_level(added, eot_token_id=len(TOKENS) + 2, padding_token_id=-1))
    tokenizer = Tokenizer(vocabulary.tokenizer_json)
    stops = [tokenizer.token_bytes(token).decode() for token in vocabulary.stop_tokens]
    assert stops == ["<|im_end|>", "<|done|>", "<|endoftext|>", "<end_of_turn>"]
    assert tokenizer.decode(tokenizer.encode("a</s><end_of_turn>")) == "a</s>"
    assert vocabulary.special_tokens == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def test_fillers_for_spare_rows_are_no_tokens_and_shift_no_id(rebuild):
    added = {"[PAD301]": TokenType.UNUSED, "<think>": TokenType.USER_DEFINED, "[PAD303]": TokenType.USER_DEFINED}
    tokenizer = Tokenizer(rebuild(byte_level(added)).tokenizer_json)
    assert tokenizer.size == 303
    assert tokenizer.encode("<think>") == [302]
    assert 301 not in tokenizer.encode("[PAD301]")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "klingon", "has the pre-tokenizer 'klingon', which precast does not know"),
        ("pre", None, "is too old to name its pre-tokenizer"),
        ("model", "rwkv", "has a tokenizer of the kind 'rwkv'"),
        ("merges", ["q zz"], "has the merge 'q zz'"),
        ("merges", None, "has no tokenizer.ggml.merges"),
        ("token_type", [1, 1], "has a list of 2 as its tokenizer.ggml.token_type"),
    ],
)
def test_tokenizer_that_would_give_wrong_ids_is_refused_by_name(rebuild, key, value, cause):
    with pytest.raises(CompileError, match=cause):
        rebuild(BYTE_LEVEL | {f"tokenizer.ggml.{key}": value})
