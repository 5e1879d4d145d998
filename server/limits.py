"""Bounds on one request. They are set well above real use, and docs/server.md lists them."""

import re

from precast.runtime.chat.images import MOST_IMAGES
from precast.runtime.chat.prompts import Job
from precast.runtime.errors import ContextLengthError, RequestError

BODY_BYTES = 8 * 2**20
IMAGE_BYTES = 48 * 2**20
"""What images in base64 may add to a body, where a model sees. A phone's photo takes 5 to 35 MB."""
SMALL_BODY_BYTES = 2**16
"""A body up to this size never waits for a larger one, and is never refused because of them."""
QUEUED_BYTES = 2**26
"""Of the bodies of all requests in the queue, whose memory is a small multiple of it."""
NESTING = 64
BRACKETS = 2**19
"""Of a body's `[` and `{`. Decoding holds the GIL, and each array or object costs it time."""
FIELDS = 2**18
"""Of all the objects in a body together, for the same reason."""
CHOICES = 128
"""The largest `n`."""
ANSWERS = 256
"""`n` times the number of prompts."""
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
TOP_LOGPROBS = 20
SCORED_LOGPROBS = 2**21
"""Logprobs of prompts in one reply, the likeliest tokens' included."""
GENERATED_LOGPROBS = 2**21
"""The same, of generated tokens."""
TEXT_TOKENS = 2**21
"""Of a text that is tokenized or detokenized for a client. A full body of English has about as many."""
WORD_BYTES = 2**22
"""Of text with no white space, or with nothing else. The tokenizer needs 45 times a word's size in memory."""
TEXT_CHARACTERS = 2**24
"""Of text that is detokenized, or echoed in all the choices together."""
MESSAGES = 2**15
"""Of a chat, or items of its input. Each costs several objects, and a pass of the template."""
TOOLS = 256
GRAMMAR_BYTES = 2**19
"""Covers a schema, a regex, a grammar, or all the tools' schemas together."""
WRITTEN_GRAMMAR_CHARACTERS = 2**17
"""Lark and GBNF can nest far more densely than a schema, and so cost more to compile."""
EMBEDDING_INPUTS = 2048
EMBEDDING_TOKENS = 2**20
"""Of all the inputs of one request."""
MARKDOWN_CHARACTERS = 2**18
"""Of a text that is rendered for the chat page."""
PREPARING_SECONDS = 30.0
"""How long parsing, the template and tokenizing may take together."""
HEADER_SECONDS = 20.0
"""How long a client may take to send a request's headers."""
STALL_SECONDS = 60.0
"""How long a client may take to send its body, or leave a reply unread."""
CONNECTIONS = 8192
"""Fewer, where the process may open fewer files."""

_SLICE_CHARACTERS = 2**16
_IMAGE = re.compile(rb'"(?:data:[^",]{0,200},)?(?:\\?/9j|iVBOR|R0lGOD|UklGR)')
"""The start of a string that holds a JPEG, PNG, GIF or WebP file."""


def check_size(what: str, size: int, limit: int, field: str | None = None) -> None:
    if size > limit:
        raise RequestError(f"{what} is {size:,}, past the limit of {limit:,}.", field)


def bytes_beside_images(body: bytes) -> int:
    size, end = len(body), 0
    for _ in range(MOST_IMAGES):
        if (found := _IMAGE.search(body, end)) is None or (end := body.find(b'"', found.end())) < 0:
            break
        size -= 0 if body.find(b" ", found.end(), end) >= 0 else end - found.end()
    return size


def check_fields(body: bytes) -> None:
    """Count a body's fields without decoding it: each has a quote that is not escaped, and then a colon."""
    if body.count(b":") > FIELDS:
        bare = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, b" \t\r\n")
        check_size("The number of fields in the body", bare.count(b'":'), FIELDS)


def check_text(context: int, text: str, tokens: int) -> None:
    """Refuse a large text whose tokenizing would take too much memory. Words are measured to the nearest slice."""
    word_bytes = longest = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        part = text[start : start + _SLICE_CHARACTERS]
        word_bytes = word_bytes + len(part.encode()) if len(part.split(maxsplit=1)) < 2 else 0
        longest = max(longest, word_bytes)
    if tokens > max(TEXT_TOKENS, context) or (longest > WORD_BYTES and tokens > context):
        raise ContextLengthError(tokens, context)
    check_size("The size of a word, or of a run of white space,", longest, WORD_BYTES)


def check_logprobs(count: int) -> None:
    if count > GENERATED_LOGPROBS:
        raise RequestError(
            f"The answers' logprobs, with the likeliest tokens', are past the limit of {GENERATED_LOGPROBS:,}. "
            "Ask for fewer answers, tokens or top logprobs.",
            "logprobs",
        )


def check_job(job: Job, context: int) -> None:
    # Only with ignore_eos is an answer's length known now. Any other is counted as it grows.
    check_logprobs(
        sum(
            min(context - len(each.prompt), context if each.max_tokens is None else each.max_tokens)
            * (1 + each.logprobs)
            for each in job.requests
            if each.logprobs is not None and each.ignore_eos and not job.stop and not each.constraint
        )
    )
    check_size("The number of stop strings", len(job.stop), STOP_STRINGS, "stop")
    check_size("A stop string's length", max(map(len, job.stop), default=0), STOP_CHARACTERS, "stop")
    constraint = job.requests[0].constraint
    size = len(constraint.grammar.encode()) if constraint and constraint.grammar else 0
    check_size("The size of the schemas or grammar", size, GRAMMAR_BYTES, "response_format")
