"""The costliest request within each of the server's limits, one past it, and ordinary ones at ten times their size."""

import functools
import itertools
import json
import string
from typing import NamedTuple

from precast.server import limits

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
FULL = limits.BODY_BYTES - 1024
FIELDS = limits.FIELDS - 16
PROSE = "The quick brown fox jumps over the lazy dog, and then it goes back home. "


class Case(NamedTuple):
    path: str
    fields: object
    """A function, since the bodies are large."""
    statuses: tuple[int, ...] = (200,)
    copies: int = 1
    """How many are sent at once."""

    def body(self):
        usual = {CHAT: {"messages": HELLO, "max_tokens": 2}, COMPLETIONS: {"prompt": "a", "max_tokens": 2}}
        fields = usual.get(self.path, {}) | self.fields()
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()


def repeated(text, size=FULL):
    return text * (size // len(text.encode()))


def names(count):
    return ["".join(each) for each in itertools.islice(itertools.product(string.ascii_letters, repeat=4), count)]


def schema(count, required=True, **each):
    properties = dict.fromkeys(names(count), each)
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def tools(count, parameters):
    return [{"type": "function", "function": {"name": f"f{at}", "parameters": parameters}} for at in range(count)]


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def turns(count, text="a"):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at in range(count | 1)]}


def cases(vocabulary):
    """Return the cases by name, for a model with a context of 8,192 tokens."""
    chat, completion = functools.partial(Case, CHAT), functools.partial(Case, COMPLETIONS)
    refused, either, long = (400,), (200, 400), {"ignore_eos": True}
    scored = {"logprobs": True, "top_logprobs": limits.TOP_LOGPROBS, **long}
    bias = {"logit_bias": dict.fromkeys(range(vocabulary), 1)}
    echo = {"prompt": [5] * 780, "echo": True, "logprobs": limits.TOP_LOGPROBS, "max_tokens": 0}
    stops = ["a" * (limits.STOP_CHARACTERS - 4) + name for name in names(limits.STOP_STRINGS)]
    rules = "root ::= r0\n" + "".join(f'r{at} ::= "a" | "b" r{at + 1}\n' for at in range(4900)) + 'r4900 ::= "c"'
    return {
        "body-numbers": completion(lambda: {"extra": [0.5] * (FULL // 4)}),
        "body-objects": completion(lambda: {"extra": [{"a": ["bc"]}] * FIELDS}),
        "body-keys": completion(lambda: dict.fromkeys(["_" + name for name in names(FIELDS)], 0)),
        "body-past": completion(lambda: {"extra": "a" * limits.BODY_BYTES}, (413,)),
        "body-crowd": completion(lambda: {"extra": [{"a": ["bc"]}] * FIELDS}, (200, 429), 16),
        "prompt-digits": completion(lambda: {"prompt": repeated("1")}, refused),
        "prompt-one-word": completion(lambda: {"prompt": repeated("ab")}, refused),
        "prompt-dashes": completion(lambda: {"prompt": repeated("-")}, refused),
        "prompt-short-words": completion(lambda: {"prompt": repeated("1 ")}, refused),
        "prompt-long-word": completion(
            lambda: {"prompt": repeated("hello", limits.WORD_BYTES) + repeated(PROSE, 2**21)}, refused
        ),
        "prompt-rare": chat(lambda: said(repeated("ǅ")), refused),
        "prompt-brackets": chat(lambda: said(repeated("<")), refused),
        "prompt-control-tokens": chat(lambda: said(repeated("<|im_end|>")), refused),
        "prompt-ids": completion(lambda: {"prompt": [299] * (FULL // 4)}, refused),
        "prompt-float-ids": completion(lambda: {"prompt": [299.0] * (FULL // 6)}, refused),
        "prompts": completion(lambda: {"prompt": names(limits.ANSWERS), "max_tokens": 30, **long}),
        "messages": chat(lambda: turns(limits.MESSAGES - 1, PROSE * 3), refused),
        "messages-past": chat(lambda: turns(FIELDS // 2), refused),
        "message-parts": chat(lambda: said([{"text": "a"}] * FIELDS), refused),
        "tokenize-prose": Case("/tokenize", lambda: {"content": repeated(PROSE), "with_pieces": True}),
        "tokenize-spaces": Case("/tokenize", lambda: {"content": repeated(" ")}, refused),
        "tokenize-digits": Case("/tokenize", lambda: {"content": repeated("1"), "with_pieces": True}, refused),
        "detokenize": Case("/detokenize", lambda: {"tokens": [299] * (FULL // 4)}),
        "stop-strings": completion(lambda: {"stop": stops, "n": 128, "max_tokens": 30, "logit_bias": {81: 100}}),
        "logit-bias": completion(lambda: {"n": limits.CHOICES, **bias}),
        "logit-bias-prompts": completion(lambda: {"prompt": names(limits.ANSWERS), **bias}),
        "logprobs": chat(lambda: {"n": limits.CHOICES, "max_tokens": 100, **scored}),
        "logprobs-past": chat(lambda: {"n": limits.CHOICES, "max_tokens": 800, **scored}, refused),
        "echo": completion(lambda: {"n": 16, **echo}),
        "echo-past": completion(lambda: {"n": limits.CHOICES, **echo, "prompt": [5] * 800}, refused),
        "echoed-metadata": Case(
            RESPONSES,
            lambda: {
                "input": "a",
                "max_output_tokens": 2,
                "stream": True,
                "metadata": dict.fromkeys(names(FIELDS)),
            },
        ),
        "tools": chat(lambda: {"tools": tools(limits.TOOLS, {}), "tool_choice": "required"}, either),
        "tool-huge": chat(lambda: {"tools": tools(1, schema(60_000)), "tool_choice": "required"}, refused, 4),
        "schema-optional": completion(lambda: {"json_schema": schema(1000, False, type="integer"), "max_tokens": 20}),
        "schema-full": completion(lambda: {"json_schema": schema(16_000, type="null"), "n": 4}, either),
        "regex-long": completion(
            lambda: {"regex": "[0-9]{2}A{50000}", "n": 128, "prompt": [5] * 6001, "max_tokens": 8}, either
        ),
        "regex-nested": completion(lambda: {"regex": "((a{1000}){1000}){1000}", "n": 8}, either),
        "grammar-full": completion(lambda: {"grammar": rules}, either),
        "markdown-emphasis": Case("/markdown", lambda: {"text": repeated("*a* ", limits.MARKDOWN_CHARACTERS)}, either),
        "markdown-links": Case(
            "/markdown", lambda: {"text": f"[a]: http://a.example/{'a' * 100_000}\n\n" + "[a] " * 30_000}, refused
        ),
        "tenfold-chat": chat(lambda: turns(100, PROSE * 3)),
        "tenfold-tools": Case("/apply-template", lambda: {**turns(1000, PROSE * 10), "tools": tools(200, schema(8))}),
        "tenfold-clients": chat(lambda: {"max_tokens": 30, "stream": True, **long}, copies=80),
    }


LONG_CASES = {
    "logprobs-full": Case(
        CHAT, lambda: {"n": 128, "max_tokens": 780, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    ),
    "echo-full": Case(
        COMPLETIONS, lambda: {"n": 128, "prompt": [5] * 780, "echo": True, "logprobs": 20, "max_tokens": 0}
    ),
}
"""Each has the model score 100,000 tokens."""
