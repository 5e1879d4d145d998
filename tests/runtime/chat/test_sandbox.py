import tracemalloc

import pytest

from precast.runtime.chat import sandbox
from precast.runtime.chat.messages import Message, Text
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import PrecastError, RequestError


def repeating(body, times=100_000, before=""):
    return before + "{% for i in range(" + str(times) + ") %}" + body + "{% endfor %}"


def growing(start, step):
    return repeating("{% set ns.x = " + step + " %}", 200, "{% set ns = namespace(x=" + start + ") %}")


ENDLESS = {
    "loops": repeating(repeating(repeating(""))),
    "filtered loop": repeating("{% for j in range(100000) if false %}{% endfor %}"),
    "recursion": "{% macro f(n) %}{% if n and (f(n - 1) or f(n - 1)) %}{% endif %}{% endmacro %}{{ f(40) }}",
}
HUGE = {
    "text": repeating("x" * 900),
    "block": "{% set unused %}" + repeating("x" * 900) + "{% endset %}",
    "product": "{{ 'x' * 90000000 }}",
    "sum": growing("'x'", "ns.x + ns.x"),
    "concatenation": growing("'x'", "ns.x ~ ns.x"),
    "join": growing("'x'", "[ns.x, ns.x] | join"),
    "shared lists": growing("[]", "[ns.x, ns.x]"),
    "collected": growing("[]", "ns.x + ['x' * 900000]"),
    "filter": "{{ 'x' | center(90000000) }}",
    "method": "{{ 'x'.ljust(90000000) }}",
    "replace": "{{ ('x' * 10000) | replace('x', 'y' * 10000) }}",
    "power": "{{ 9 ** (9 ** 9) }}",
    "square": growing("9", "ns.x * ns.x"),
}


def say(text, count=1):
    return [Message("user", (Text(text),))] * count


@pytest.mark.parametrize("source", ENDLESS.values(), ids=ENDLESS)
def test_template_that_never_ends_is_refused_when_it_is_loaded(source, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.05)
    with pytest.raises(PrecastError, match=r"chat template runs past its limit.*--chat-template"):
        ChatTemplate(source, {})


@pytest.mark.parametrize("source", HUGE.values(), ids=HUGE)
def test_template_that_writes_too_much_fails_its_request_before_it_takes_the_memory(source, monkeypatch):
    monkeypatch.setattr(sandbox, "CHARACTERS", 2**17)
    template = ChatTemplate("{% if messages[0].content == 'go' %}" + source + "{% endif %}fine", {})
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=r"chat template (writes|makes a number) past its limit"):
            template.render(say("go"))
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    assert template.render(say("stay")) == "fine"


def test_long_conversation_has_a_budget_to_match():
    source = "{% macro turn(m) %}[{{ m.content | replace('a', 'bb') | indent(2) }}]{% endmacro %}"
    template = ChatTemplate(source + "{% for m in messages %}{{ turn(m) }}{% endfor %}", {})
    assert template.render(say("a" * 8000, 1000)) == ("[" + "b" * 16000 + "]") * 1000


def test_metering_changes_no_result():
    source = (
        "{% for a, b in [(1, 2), (messages | length, 4)] %}{{ loop.length }}{{ loop.last }}{{ a * b }}{% endfor %}"
        "{% filter upper | center(5) %}x{% endfilter %}{% set s | trim %} y {% endset %}{{ '%s-%s' % (s, 2 ** 3) }}"
        "{% for n in [[[]], []] recursive %}({{ loop(n) }}){% endfor %}"
        "{{ ['a', 'b'] | map('replace', 'a', 'c') | join }}"
    )
    assert ChatTemplate(source, {}).render(say("a")) == "2False22True4  X  y-8(())()cb"
