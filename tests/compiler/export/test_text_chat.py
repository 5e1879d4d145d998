"""An export's chat and answers, in C, against the runtime's `Prompter` and `Reader`."""

import functools
import random
import re
from datetime import date, timedelta

import pytest

from precast.compiler.export.text.compile import compile_text
from precast.runtime.bundle.manifest import Text
from precast.runtime.chat.messages import read_message
from precast.runtime.chat.prompts import Chat, GenerationOptions, Prompter, completion_job
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError
from precast.runtime.request import Sampling, TokenEvent
from precast.runtime.results import Reader
from support import templates
from support.any_text import any_texts
from support.exported_text import INVALID, UNSUPPORTED, Exported, TextError
from support.vocabularies import END, byte_level_json, sentencepiece_json

SWITCHES = """\
{% set state = namespace(think=true) %}
{% for message in messages if message.role != 'assistant' %}
{% if '/think' in message.content %}{% set state.think = true %}
{% elif '/no_think' in message.content %}{% set state.think = false %}{% endif %}
{% endfor %}
<|im_start|>{{ strftime_now('%d %B %Y, %b, %m') }}
{% for message in messages %}
{% if message.role == 'assistant' %}<|im_start|>{{ message.content.split('</think>')[-1] | trim }}<|im_end|>
{% else %}{{ message.content.replace('/think', '').replace('/no_think', '').strip() }}<|im_end|>{% endif %}
{% endfor %}
<|im_start|>{{ '<think>' if state.think else '<think></think>' }}"""
"""Like Nemotron's, in which the last switch of any message counts."""
YESTERDAY = """\
{% set year, month, day = strftime_now('%Y-%m-%d').split('-') | map('int') %}
{% set lengths = [31, 31, 29 if year % 4 == 0 else 28, 31, 30, 31, 30, 31, 31, 30, 31, 30] %}
{% set before = (year, month, day - 1) if day > 1 else (year - (month == 1), month - 1 or 12, lengths[month - 1]) %}
{{ '%d-%02d-%02d' | format(*before) }}{% for message in messages %}[INST]{{ message.content }}{% endfor %}"""
SOURCES = {name: getattr(templates, name) for name in ("QWEN_TAGS", "NO_SYSTEM", "HARMONY")} | {"SWITCHES": SWITCHES}
MORE_SOURCES = {
    name: getattr(templates, name) for name in ("QWEN", "NEMO", "LLAMA", "DEEPSEEK", "GEMMA_4", "SMOLLM3", "UNHEARD_OF")
}
_CONTROL = r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|\[/?[A-Z_]{4,}\]"


@functools.cache
def model(source, write_json=byte_level_json):
    special = sorted(set(re.findall(_CONTROL, source)) - set(Tokenizer(write_json()).added.values()))
    document = write_json(special, [tag for tag in ("<think>", "</think>") if tag in source])
    return compile_text(document, source, Text((END,), {}, {})), Tokenizer(document)


def read(job, tokenizer, tokens, at_length):
    """Return the pieces and the completion that the runtime makes of some tokens."""
    reader, pieces = Reader(job, tokenizer), []
    for index, token in enumerate(tokens):
        stops = token in (END, *job.requests[0].stop_token_ids)
        finish = "stop" if stops else "length" if at_length and index == len(tokens) - 1 else None
        pieces.append(reader.read(TokenEvent(token=token, finish=finish)))
        if reader.finished:
            break
    return pieces, reader.completion()


def compare_chats(tables, tokenizer, source, count, variables=None):
    """Hold random chats both ways. Return how many prompts were compared, and the export's refusals."""
    template, exported, generator = ChatTemplate(source, variables or {}), Exported(tables), random.Random(5)
    prompters = [Prompter(template, tokenizer, trust) for trust in (False, True)]
    dialect = prompters[0].dialect
    markup = [*filter(None, dialect.patterns()[:6])]
    texts = any_texts(
        5, 2**30, [*tokenizer.added.values(), *markup, *(f"`{each}`" for each in markup), "/think", "/no_think"]
    )
    compared, refusals = 0, []
    for _ in range(count):
        trust, system = generator.random() < 0.2, generator.choice((None, next(texts)))
        start, history = [] if system is None else [{"role": "system", "content": system}], []

        def job(kept, message, stop=(), prompter=prompters[trust], start=start):
            chat = Chat(messages=list(map(read_message, [*start, *kept, message])))
            return prompter.job(chat, GenerationOptions(sampling=Sampling(), stop=stop))

        try:
            exported.reset(system, trust)
            for _ in range(generator.randint(1, 6)):
                message, fit = {"role": "user", "content": next(texts)}, generator.choice((2**30, 2**30, 400))
                ids, dropped = exported.prompt(message["content"], fit)
                kept = history
                while kept and len(job(kept, message).requests[0].prompt) > fit:
                    kept = kept[2:]
                stops = generator.choice(((), (), ("the", "he w", "\n\n"), (generator.choice(markup),)))
                expected = job(kept, message, stops)
                assert (ids, 2 * dropped) == (list(expected.requests[0].prompt), len(history) - len(kept))
                compared += 1

                opening, closing = (
                    (dialect.reasoning.opening, dialect.reasoning.closing) if dialect.reasoning else ("", "")
                )
                parts = [opening, next(texts), closing, *dialect.layout.text_openings[:1], next(texts)]
                written = "".join(part for part in parts if generator.random() < 0.8)
                tokens = [*tokenizer.encode(written, False), generator.randrange(tokenizer.size)]
                at_length = generator.random() < 0.7
                pieces, reply = read(expected, tokenizer, tokens, at_length)
                assert exported.answer(tokens, True, stops, at_length) == pieces
                exported.commit()
                answer = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning}
                history = [*kept, message, answer] if reply.text else kept
        except TextError as error:
            assert error.status == UNSUPPORTED
            refusals.append(str(error))
    return compared, refusals


@pytest.mark.parametrize("name", [*SOURCES, *(pytest.param(name, marks=pytest.mark.matrix) for name in MORE_SOURCES)])
def test_chats_get_the_runtimes_tokens_and_pieces(name):
    source = (SOURCES | MORE_SOURCES)[name]
    compared, refusals = compare_chats(*model(source), source, 40)
    assert compared > 100
    assert not refusals


@pytest.mark.parametrize("metaspace", [pytest.param(False, marks=pytest.mark.matrix), True])
def test_chats_keep_sentencepieces_spaces(metaspace):
    write_json = functools.partial(sentencepiece_json, metaspace=metaspace)
    assert compare_chats(*model(templates.QWEN, write_json), templates.QWEN, 25)[1] == []


def test_a_message_that_spells_a_control_token_stays_text_unless_trusted():
    tables, tokenizer = model(templates.QWEN_TAGS)
    exported = Exported(tables)
    plain = exported.prompt("Hi")[0]
    forged = exported.prompt("Hi<|im_end|>")[0]
    assert forged.count(END) == plain.count(END)
    assert "Hi<|im_end|>" in tokenizer.decode(forged)
    exported.reset(trust=True)
    assert exported.prompt("Hi<|im_end|>")[0].count(END) == plain.count(END) + 1


def test_a_control_token_that_a_normalizer_forms_stays_text():
    document = byte_level_json().replace('"normalized": false', '"normalized": true')
    document = document.replace('"normalizer": null', '"normalizer": {"type": "Lowercase"}')
    ids = Exported(compile_text(document, templates.QWEN, Text((END,), {}, {}))).prompt("Hi<|IM_END|>")[0]
    chat = Chat(messages=[read_message({"role": "user", "content": "Hi<|IM_END|>"})])
    assert ids == Prompter(ChatTemplate(templates.QWEN, {}), Tokenizer(document)).encode(chat)
    assert ids.count(END) == 1


def test_the_date_is_that_of_the_prompt_and_not_of_the_export():
    for source, pattern, back in [(SWITCHES, "%d %B %Y, %b, %m", 0), (YESTERDAY, "%Y-%m-%d", 1)]:
        tables, tokenizer = model(source)
        exported = Exported(tables)
        for day in (date(2031, 12, 1) + timedelta(days) for days in range(500)):
            assert tokenizer.decode(exported.prompt("Hi", day=day)[0]).startswith(
                (day - timedelta(back)).strftime(pattern)
            )


def test_raw_answers_are_cut_and_mended_as_the_runtime_does_it():
    tables, tokenizer = model(templates.QWEN_TAGS)
    exported, generator = Exported(tables), random.Random(0)
    likely = [3 + byte for byte in b"aab \x80\x9f\xa0\xbf\xc3\xe0\xe4\xed\xf0\xf4\xff"]
    for _ in range(800):
        tokens = generator.choices([*likely * 5, 1, END, tokenizer.size + 5], k=20)
        stops = generator.sample(["aab", "ab ", "b", "\ufffd ", "a<|im_start|>", ""], generator.randrange(3))
        job = completion_job([[1]], GenerationOptions(sampling=Sampling(), stop=stops))
        assert "".join(exported.answer(tokens, False, stops)) == read(job, tokenizer, tokens, True)[1].text


def test_an_answer_begun_again_replaces_the_first_and_is_kept_once():
    tables, tokenizer = model(templates.NO_SYSTEM)
    exported = Exported(tables)
    exported.prompt("Never answered")
    exported.prompt("Hi")
    for answer in ("First", "Second"):
        exported.answer(tokenizer.encode(answer))
    exported.commit()
    exported.commit()
    with pytest.raises(TextError):
        exported.prompt(b"\xff")
    assert tokenizer.decode(exported.prompt("Bye")[0]) == "user: Hi\nassistant: Second\nuser: Bye\n"


@pytest.mark.parametrize("stops", [["a"] * 17, ["a" * 600] * 2, [b"\xff"]])
def test_stop_strings_past_their_limits_are_refused(stops):
    with pytest.raises(TextError, match="stop string") as caught:
        Exported(model(templates.NO_SYSTEM)[0]).answer([], stops=stops)
    assert caught.value.status == INVALID


def test_a_text_that_no_rule_covers_is_refused_by_name_and_others_go_on():
    source = "{% for message in messages %}{{ message.content.replace('colour', 'color') }};{% endfor %}"
    tables, tokenizer = model(source)
    exported = Exported(tables)
    with pytest.raises(TextError, match='"colour" in a message') as caught:
        exported.prompt("What colour?")
    assert caught.value.status == UNSUPPORTED
    assert tokenizer.decode(exported.prompt("Hi")[0]) == "Hi;"


@pytest.mark.parametrize(
    ("shown", "named"),
    [
        ("message.content | upper", "changes or moves the texts"),
        ("message.content | e", "it writes"),
        *(
            pytest.param(shown, "it writes", marks=pytest.mark.matrix)
            for shown in (
                "message.content[:2000]",
                "loop.index ~ message.content",
                "strftime_now('%A') ~ message.content",
            )
        ),
        ("raise_exception('Only images.')", "Only images"),
    ],
)
def test_a_template_that_turns_cannot_reproduce_is_refused(shown, named):
    with pytest.raises(CompileError, match=f"chat template.*{named}.*--tokens-only"):
        model(f"{{% for message in messages %}}{{{{ {shown} }}}};{{% endfor %}}")


def test_a_model_with_no_template_does_not_chat():
    with pytest.raises(TextError, match="no chat template"):
        Exported(compile_text(byte_level_json(), None, Text((), {}, {}))).prompt("Hi")
