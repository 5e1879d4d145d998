import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from precast.runtime.chat.answers import Answer
from precast.runtime.chat.prompts import Job
from precast.runtime.chat.tokenizer import Scanner, Tokenizer
from precast.runtime.errors import BundleError, RequestError
from precast.runtime.request import Request, Sampling, TokenEvent
from support.vocabularies import byte_level, byte_level_json, sentencepiece, sentencepiece_json

DOCUMENTS = {
    "byte level": byte_level_json(plain=["<é think>"]),
    "sentencepiece": sentencepiece_json(),
    "metaspace": sentencepiece_json(metaspace=True),
}
TOKENIZERS = {name: Tokenizer(document) for name, document in DOCUMENTS.items()}
every_family = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
seeded = settings(derandomize=True, database=None, deadline=None)


def stream(tokenizer, ids, stop=(), **options):
    job = Job(requests=[Request(prompt=(0,), sampling=Sampling(), seed=0)], stop=stop, **options)
    answer, events = Answer(job, tokenizer), [TokenEvent(token=token) for token in ids]
    events.append(TokenEvent(token=0, finish="stop"))
    return ["".join(delta.text for delta in answer.read(event)) for event in events]


@every_family
def test_characters_that_span_tokens_come_out_whole(tokenizer):
    ids = tokenizer.encode("a𓀀🫠")
    assert len(ids) >= 9
    assert [piece for piece in stream(tokenizer, ids, continues=False) if piece] == ["a", "𓀀", "🫠"]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_decoding_agrees_with_the_library(name):
    library = tokenizers.Tokenizer.from_str(DOCUMENTS[name]).compile()
    for text in ["the world", "a  b\r\n\tc\xad\xa0\x00 ", "日本語 é <é think> 🫠", "".join(map(chr, range(1, 600)))]:
        ids = library.encode(text).ids
        assert TOKENIZERS[name].encode(text) == ids
        assert TOKENIZERS[name].decode(ids) == library.decode(ids) == text


@every_family
@seeded
@given(st.binary())
def test_any_bytes_stream_as_python_decodes_them(tokenizer, data):
    assert "".join(stream(tokenizer, [3 + byte for byte in data])) == data.decode(errors="replace")


@pytest.mark.parametrize("name", ["sentencepiece", "metaspace"])
def test_continuation_keeps_its_leading_space_and_repeats_no_prompt(name):
    tokenizer = TOKENIZERS[name]
    prompt, whole = tokenizer.encode("the"), tokenizer.encode("the world")
    assert "".join(stream(tokenizer, whole[len(prompt) :])) == " world"
    assert "".join(stream(tokenizer, whole[len(prompt) :], continues=False)) == "world"


@every_family
def test_lone_continuation_byte_is_a_replacement_character(tokenizer):
    assert stream(tokenizer, [3 + 0x80]) == ["\ufffd", ""]


def test_text_that_writes_its_own_bos_gets_no_second():
    tokenizer = sentencepiece()
    assert tokenizer.encode("the").count(1) == tokenizer.encode("<s>the").count(1) == 1
    assert byte_level().encode("<|im_start|><|im_start|>") == [1, 1]


def test_special_tokens_are_markup_unless_asked_for():
    tokenizer = byte_level()
    ids = tokenizer.encode("a<|im_start|>b")
    assert tokenizer.decode(ids) == "ab"
    assert tokenizer.decode(ids, skip_special_tokens=False) == "a<|im_start|>b"
    assert "".join(stream(tokenizer, ids, stop=["<|im_start|>"])) == "a"


def test_id_past_the_vocabulary_has_no_text():
    tokenizer = byte_level()
    assert (tokenizer.size, tokenizer.token_bytes(301)) == (301, b"")


def test_stored_truncation_and_padding_are_switched_off():
    document = json.loads(byte_level_json())
    document["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    assert len(Tokenizer(json.dumps(document)).encode("1234567")) == 7


def test_stop_string_that_starts_and_ends_inside_tokens():
    tokenizer = byte_level()
    assert "".join(stream(tokenizer, tokenizer.encode(" five, six, seven, eight"), ["x, se"])) == " five, si"
    assert "".join(stream(tokenizer, tokenizer.encode(" five, six, s"), ["x, se"])) == " five, six, s"


@seeded
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_scanner_stops_at_the_same_place_however_the_text_is_cut(pieces, strings):
    text = "".join(pieces)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(strings)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(string) for string in strings if text[:end].endswith(string))]
    scanner = Scanner(strings)
    assert "".join(map(scanner.push, pieces)) + scanner.flush() == text


def test_bad_input_names_its_cause():
    with pytest.raises(RequestError, match="not valid Unicode"):
        byte_level().encode("\udc80")
    with pytest.raises(BundleError, match=r"tokenizer\.json cannot be read"):
        Tokenizer("{")
    document = json.loads(byte_level_json()) | {"decoder": {"type": "BPEDecoder", "suffix": "</w>"}}
    with pytest.raises(BundleError, match="BPEDecoder"):
        Tokenizer(json.dumps(document))
