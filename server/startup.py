"""What a process does before it serves."""

import gc
import json
import math
import re
import sys
from contextlib import suppress
from pathlib import Path

import tokenizers
import webencodings

from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import PrecastError, SettingsError

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600}


def read_template(path: Path) -> str:
    try:
        source = webencodings.decode(path.read_bytes(), "utf-8", "strict")[0]
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not text in UTF-8.") from None
    if path.suffix.lower() == ".json":
        source = _template_in(source, path)
    try:
        ChatTemplate(source, {})
    except PrecastError as error:
        raise SettingsError(f"{path} cannot be used. {error}") from None
    if "messages" not in source:
        raise SettingsError(f"{path} is not a chat template: it never reads `messages`.")
    return source


def _template_in(document: str, path: Path) -> str:
    """Read chat_template.json, or tokenizer_config.json, which may hold several templates by name."""
    with suppress(KeyError, RecursionError, TypeError, ValueError):
        template = json.loads(document)["chat_template"]
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}["default"]
        if isinstance(template, str):
            return template
    raise SettingsError(f"{path} has no chat_template. Give a Jinja file, or JSON with the template under that key.")


def read_duration(text: str) -> float:
    """Return the seconds of `90`, `30s`, `5m` or `1h30m`. A negative one, or `never`, is endless."""
    number = r"\d{1,12}(?:\.\d+)?"
    if text == "never":
        return math.inf
    if not re.fullmatch(rf"-?(?:{number}|(?:{number}(?:ms|s|m|h))+)", text):
        raise SettingsError(f"{text!r:.40} is not a duration, such as 90, 30s, 5m, 1h30m or never.")
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(rf"({number})(ms|s|m|h|)", text))
    return math.inf if seconds and text.startswith("-") else seconds


def prepare_process() -> None:
    """Set up the interpreter for serving, before any model is loaded that may be unloaded again."""
    # The cores belong to the kernels.
    tokenizers.set_max_threads(1)
    # The engine takes the GIL back after every kernel, and would wait 5 ms for a thread that renders a long prompt.
    sys.setswitchinterval(0.001)
    # Full collections then skip everything that start-up made.
    gc.freeze()
    # Or decoding one body of many arrays would run several full collections, all with the GIL held.
    gc.set_threshold(20_000)
