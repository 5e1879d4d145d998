"""The process that renders Markdown: a text on each line of its input, and a reply on each line of its output."""

import contextlib
import gc
import json
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from precast.runtime.host.resources import limit_memory, return_freed_memory
from precast.server.markdown import tree

PARSING_SECONDS = 5.0
HIGHLIGHTING_SECONDS = 1.0
"""Both count the CPU's time, for one text. Code that is left when the second runs out stays plain."""
MEMORY = 192 * 2**20
REPLY_BYTES = 2**23
"""A reply can be far longer than its text: a link is defined once and used anywhere, and a table fills its rows."""

_LONGEST_LANGUAGE = 40
_REPEAT_SECONDS = 0.05
_LARGE_SECONDS = 0.1
"""A text that took this long leaves memory worth returning."""
_TOO_COMPLEX = {"error": "This Markdown is nested too deeply, or expands to too much."}


class _OutOfTime(BaseException):
    pass


def render(text: str) -> dict[str, Any]:
    """Return a text's top-level `blocks`, and the line on which each starts."""
    try:
        with _within(PARSING_SECONDS):
            nodes = tree.parse(text)
    except _OutOfTime:
        return {"error": f"Parsing this Markdown took past the limit of {PARSING_SECONDS:g} seconds."}
    deadline = time.process_time() + HIGHLIGHTING_SECONDS

    def highlight(code: str, language: str) -> list[tree.Node]:
        if 0 < len(language) <= _LONGEST_LANGUAGE and (left := deadline - time.process_time()) > 0:
            # Code is as readable plain, whether a lexer fails or, as in the runtime-only wheel, there is no Pygments.
            with contextlib.suppress(_OutOfTime, Exception):
                from precast.server.markdown.highlighting import highlighted

                with _within(left):
                    return highlighted(code, language)
        return [code]

    return {"blocks": list(tree.elements(nodes, highlight)), "lines": [node.map[0] for node in nodes if node.map]}


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    # It repeats, since Python swallows an exception that is raised in a finalizer or a callback of the collector.
    signal.setitimer(signal.ITIMER_PROF, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _reply(line: bytes) -> bytes:
    # Not msgspec, which crashes when its memory runs out.
    with contextlib.suppress(RecursionError, MemoryError):
        if len(reply := json.dumps(render(json.loads(line)), separators=(",", ":"))) <= REPLY_BYTES:
            return reply.encode()
    return json.dumps(_TOO_COMPLEX).encode()


def main() -> None:
    signal.signal(signal.SIGPROF, _interrupt)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    limit_memory(MEMORY)
    for line in sys.stdin.buffer:
        started = time.process_time()
        sys.stdout.buffer.write(_reply(line) + b"\n")
        sys.stdout.buffer.flush()
        if time.process_time() - started > _LARGE_SECONDS:
            gc.collect()
            return_freed_memory()


if __name__ == "__main__":
    main()
