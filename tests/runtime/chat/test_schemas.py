import datetime
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import gbnf_to_lark

from precast.runtime.chat import schemas
from precast.runtime.chat.subset import Subset
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint
from support.vocabularies import accepts, byte_level, guides_for

TOKENIZER = byte_level()
GUIDES = guides_for(TOKENIZER)
UUID4, UUID1 = "0f8fad5b-d9cb-469f-a165-70867728950e", "0f8fad5b-d9cb-169f-a165-70867728950e"
EMAIL = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}


class Colour(enum.Enum):
    red = "red"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Tree | None" = None


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf", "bud"] = "leaf"


Tree = Annotated[Branch | Leaf, pydantic.Field(discriminator="kind")]


def fits(grammar, text):
    return accepts(TOKENIZER, GUIDES.start(Constraint(grammar=grammar)), text)


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pathlib.Path, "a/b", 1),
        (pydantic.UUID4, UUID4, UUID1),
        (bytes, "a", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.Json[int], "1", 1),
        (datetime.date, "2020-01-31", "2020-13-01"),
        (dict[Colour, int], {"red": 1}, {"blue": 1}),
        (dict[Literal["a"], int], {"a": 1}, {"a": "b"}),
        (dict[uuid.UUID, int], {UUID4: 1}, {"a": 1}),
        (dict[pydantic.constr(max_length=2), int], {"ab": 1}, {"abc": 1}),
        (Tree, {"kind": "branch", "child": {"kind": "bud"}}, {"kind": "branch", "child": {}}),
    ],
)
def test_a_grammar_agrees_with_pydantic_on_its_own_schema(kind, good, bad):
    model = pydantic.create_model("Model", value=(kind, ...))
    model.model_validate_json(json.dumps({"value": good}))
    with pytest.raises(pydantic.ValidationError):
        model.model_validate_json(json.dumps({"value": bad}))
    whole = schemas.schema_grammar(model.model_json_schema())
    subset = Subset(model.model_json_schema(), strict=True, subject="the tool")
    part = schemas.schema_grammar(subset.standalone(subset.root["properties"]["value"]))
    assert [fits(whole, json.dumps({"value": value})) for value in (good, bad)] == [True, False]
    assert [fits(part, json.dumps(value)) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": EMAIL}, {}, {"a": 1}),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        (EMAIL, "a@b.org", "ab"),
        ({"type": "string", "pattern": r"^[(?=]\(?=$"}, "?(=", "a"),
        (
            {**holding(format={"const": {"format": "x"}}), "$defs": {"unused": {"if": {}}}},
            {"format": {"format": "x"}},
            {},
        ),
    ],
)
def test_what_zod_writes_is_enforced_but_for_a_look_ahead(schema, good, bad):
    grammar = schemas.schema_grammar(schema, strict=False)
    assert [fits(grammar, json.dumps(value)) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (holding(to=holding(address=EMAIL)), "property 'to.address' of the tool 'send' has a `pattern` with a look"),
        (holding(to={"uniqueItems": True}), "property 'to' of the tool 'send' uses `uniqueItems`"),
        (holding(to={"type": "string", "pattern": "(a"}), r"tool 'send' .* regex is not valid \(unclosed group\)"),
        ({"oneOf": [holding(a={}), holding(b={})]}, "tool 'send' .* may overlap. Use `anyOf`"),
        ({"anyOf": [{"const": index} for index in range(60_000)]}, "too large or too complex"),
    ],
)
def test_a_refusal_says_where_the_fault_is_in_the_users_terms(schema, message):
    with pytest.raises(RequestError, match=message):
        fits("start: arguments\narguments: " + schemas.json_rule(schema, subject="the tool 'send'"), "")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["a b", "é"]}, "é", "a"),
        ({"type": "string", "pattern": r"\d/", "maxLength": 4}, "a\n1/", "abc1/"),
        ({"type": "string", "pattern": "^a+$"}, "aa", "ab"),
    ],
)
def test_a_string_may_be_bare_text(schema, good, bad):
    assert [fits(f"start: TEXT\nTEXT: {schemas.text_terminal(schema)}", each) for each in (good, bad)] == [True, False]


def test_references_cannot_make_a_small_schema_much_work():
    big = holding(**{f"p{index}": {"type": "null"} for index in range(3000)})
    subset = Subset({"$defs": {"big": big}}, strict=True, subject="the tool")
    with pytest.raises(RequestError, match="too large"):
        list(map(subset.standalone, [{"$ref": "#/$defs/big"}] * 3000))


def test_a_chain_of_gbnf_rules_is_converted_in_linear_work(monkeypatch):
    calls, original = [], gbnf_to_lark.RuleRefNode.is_terminal
    monkeypatch.setattr(gbnf_to_lark.RuleRefNode, "is_terminal", lambda node: calls.append(node) or original(node))
    chain = "".join(f'r{index} ::= "a" | "b" r{index + 1}\n' for index in range(200))
    assert fits(schemas.written_grammar(f'root ::= r0\n{chain}r200 ::= "c"'), "bba")
    assert len(calls) < 1000
