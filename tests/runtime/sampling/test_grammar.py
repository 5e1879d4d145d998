import json
import random

import numpy as np
import pytest

from precast.runtime.chat import schemas
from precast.runtime.chat.dialects.parsers import ReasoningSplitter
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint, Reasoning
from support.vocabularies import END, accepts, byte_level, guides_for, sentencepiece, speak

MARKERS = ["<think>", "</think>"]
TOKENIZERS = {
    "plain markers": byte_level(plain=MARKERS),
    "special markers": sentencepiece(special=MARKERS),
    "spelled markers": byte_level(plain=["k>x", ">\n"]),
}
SCORE = {
    "type": "object",
    "properties": {"name": {"enum": ["the world", "é"]}, "score": {"type": "number", "minimum": 0.5, "maximum": 1}},
    "required": ["name", "score"],
    "additionalProperties": False,
}


@pytest.fixture(params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]


def guide(tokenizer, grammar=None, generated=(), **reasoning):
    thinking = Reasoning(opening="<think>", closing="</think>", **reasoning) if reasoning else None
    return guides_for(tokenizer).start(Constraint(grammar=grammar, reasoning=thinking), generated)


def said(tokenizer, tokens):
    return b"".join(tokenizer.token_bytes(token) for token in tokens if token != END).decode(errors="replace")


def wander(tokenizer, guide, seed):
    """Pick any allowed token until the guide lets the answer end."""
    pick, tokens = random.Random(seed).choice, []
    while END not in tokens:
        allowed = guide.allowed()
        tokens.append(pick(range(3, tokenizer.size) if allowed is None else np.flatnonzero(allowed).tolist()))
        guide.advance(tokens[-1])
    return tokens


@pytest.mark.parametrize("seed", range(5))
def test_any_allowed_tokens_fit_the_schema(tokenizer, seed):
    value = json.loads(said(tokenizer, wander(tokenizer, guide(tokenizer, schemas.schema_grammar(SCORE)), seed)))
    assert value.keys() == {"name", "score"}
    assert value["name"] in ("the world", "é")
    assert 0.5 <= value["score"] <= 1


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (schemas.regex_grammar(r"^\d{2}/[a-c]+$"), "12/abc", "1٢/abc"),
        (schemas.written_grammar('root ::= "(" root ")" | "x"'), "((x))", "((x)"),
        (schemas.written_grammar('start: "a"+ "b"'), "aab", "b"),
        (schemas.schema_grammar({"type": "object"}), '{\n  "a": [1, 2]\n}', "[1]"),
        (schemas.schema_grammar({"type": "object"}), '{"a":1}', "{\n\n}"),
    ],
)
def test_each_syntax_binds_the_whole_answer(tokenizer, grammar, good, bad):
    assert accepts(tokenizer, guide(tokenizer, grammar), good)
    assert not accepts(tokenizer, guide(tokenizer, grammar), bad)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, "oneOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
)
def test_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    with pytest.raises(RequestError, match=cause):
        guide(byte_level(), schemas.schema_grammar(schema))


@pytest.mark.parametrize("seed", range(5))
def test_resumed_guide_allows_what_the_unbroken_one_does(tokenizer, seed):
    options = {"grammar": schemas.schema_grammar(SCORE), "opened": True, "budget": 4}
    tokens, unbroken = wander(tokenizer, guide(tokenizer, **options), seed), guide(tokenizer, **options)
    for count, token in enumerate(tokens):
        assert np.array_equal(guide(tokenizer, generated=tokens[:count], **options).allowed(), unbroken.allowed())
        unbroken.advance(token)


@pytest.mark.parametrize(
    ("script", "fits"),
    [
        ("<think>\nany {text} 🫠\n</think>\n42", True),
        ("<think></think>42", True),
        ("42", True),
        ("<think>42", False),
        ("<think>hm</think>x42", False),
        ("hm</think>42", False),
    ],
)
def test_reasoning_is_free_and_the_grammar_binds_the_answer(tokenizer, script, fits):
    assert accepts(tokenizer, guide(tokenizer, schemas.regex_grammar("[0-9]+"), opened=False), script) == fits


def test_answer_may_start_like_the_opening_marker(tokenizer):
    for script in ("<tool>", "<think>a</think><tool>"):
        assert accepts(tokenizer, guide(tokenizer, schemas.regex_grammar("<tool>"), opened=False), script)


@pytest.mark.parametrize(("budget", "expected"), [(0, "<think></think>12345"), (3, "<think>123</think>45")])
def test_budget_closes_the_reasoning(tokenizer, budget, expected):
    assert said(tokenizer, speak(tokenizer, guide(tokenizer, budget=budget), "<think>12345")) == expected


def test_budget_lets_a_character_finish(tokenizer):
    assert said(tokenizer, speak(tokenizer, guide(tokenizer, opened=True, budget=2), "1🫠2")) == "1🫠</think>2"


@pytest.mark.parametrize(
    ("opened", "text", "parts"),
    [
        (False, "\n<think>\na\n\nb\n</think>\n\n c\n", ("a\n\nb", " c\n")),
        (True, "a</think>b</think>", ("a", "b</think>")),
        (False, "\nan answer on <think>", ("", "\nan answer on <think>")),
        (False, "<thi", ("", "<thi")),
        (True, "cut off </thi", ("cut off </thi", "")),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 100])
def test_reasoning_is_split_from_the_answer_however_it_arrives(opened, text, parts, size):
    splitter = ReasoningSplitter(Reasoning(opening="<think>", closing="</think>", opened=opened))
    pieces = [*(splitter.push(text[at : at + size]) for at in range(0, len(text), size)), splitter.flush()]
    assert tuple(map("".join, zip(*pieces, strict=True))) == parts
