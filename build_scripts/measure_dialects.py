"""Counts the chat templates in a folder whose own tool calls and reasoning are allowed and read back.

    python build_scripts/measure_dialects.py FOLDER [--transformers PYTHON]

Each template writes an assistant's turn. A scripted model says that turn under precast's grammar, with `auto` and
with `required`, and the answer must hold the same calls and reasoning. That is done with two tokenizers: one whose
markers are special tokens, and one that spells them. With a Python that has transformers, prompts are compared too.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import webencodings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from precast.runtime.chat.messages import Tool, ToolChoice, read_message
from precast.runtime.chat.prompts import Chat, Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import PrecastError
from support.round_trips import GREEDY, read, say
from support.vocabularies import Forbidden, byte_level, guides_for

TOKENS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "fields": {"type": "array", "items": {"type": "string"}},
    "near": {"type": "object", "properties": {"km": {"type": "number", "description": "Radius."}}},
}
SCHEMA = {
    "type": "object",
    "properties": {name: {**each, "description": "A value."} for name, each in PROPERTIES.items()},
    "required": ["city"],
}
TOOLS = [Tool("get_weather", "Gets the weather.", SCHEMA), Tool("get_time", "Gets the time.")]
ARGUMENTS = {
    "city": "São <b>\n  Paulo}",
    "code": "123",
    "days": 3,
    "exact": True,
    "fields": ["a", "b"],
    "near": {"km": 1.5},
}
CALLS = [("get_weather", ARGUMENTS), ("get_time", {})]
THOUGHT, TEXT = "I should look it up.", "It is sunny."
QUESTION = {"role": "user", "content": "Weather?"}
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]|\[e~\["

_TRANSFORMERS = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template as render
def prompt(source, messages, tools, tokens):
    try:
        return render([messages], tools, chat_template=source, add_generation_prompt=True, **tokens)[0][0]
    except Exception:
        return None
json.dump([prompt(*each) for each in json.load(sys.stdin)], sys.stdout)
"""


def turn(calls: list[tuple[str, Any]], text: str = "", thought: str = THOUGHT, as_text: bool = False) -> dict[str, Any]:
    """Return an assistant's message, with its reasoning under each name that templates read."""
    functions = [
        {"name": name, "arguments": json.dumps(each, ensure_ascii=False) if as_text else each} for name, each in calls
    ]
    listed = [{"id": f"call0000{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    thoughts = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought)
    return {"role": "assistant", "content": text, **thoughts, **({"tool_calls": listed} if calls else {})}


class Template:
    """One template, rendered with no help from what precast has learned of it."""

    def __init__(self, path: Path) -> None:
        self.source = webencodings.decode(path.read_bytes(), "utf-8", "strict")[0]
        self.template = ChatTemplate(self.source, TOKENS)
        self.form: dict[str, Any] | None = None
        for tools in (TOOLS, []):
            for form in ({}, {"as_text": True}, {"as_text": True, "text": None}):
                self.tools = tools
                if self.form is None and "get_weather" in self.written(turn(CALLS[:1], **form)):
                    self.form = form
                    return

    def written(self, *messages: dict[str, Any], generate: bool = False) -> str:
        """Return what the template writes after the question."""
        tools = [{"type": "function", "function": tool.declaration()} for tool in self.tools] or None
        context = {"messages": [QUESTION, *messages], "tools": tools, "add_generation_prompt": generate}
        try:
            text = self.template._render({**TOKENS, **context, "enable_thinking": True, "thinking": True})
        except Exception:
            return ""
        return text.rpartition(QUESTION["content"])[2]

    def round_trip(self) -> str:
        """Raise `ValueError` unless every turn is read back, and name the dialect."""
        assert self.form is not None
        cases = [(CALLS[:1], self.form), (CALLS, self.form), ([], {"text": TEXT})]
        turns = [(calls, self.written(turn(calls, **form))) for calls, form in cases]
        tags = sorted(set(re.findall(_TAG, "".join(text for _, text in turns))) - {"<b>", "<|im_start|>", "<|im_end|>"})
        for special in (True, False):
            # Tags that hold a name of ours cannot be tokens.
            tokens = [tag for tag in tags if not re.search(f"get_|[=/<]({'|'.join(PROPERTIES)})>", tag)]
            ends = re.findall(_TAG, turns[-1][1].partition(TEXT)[2] + turns[0][1].rstrip()[-24:])
            tokenizer = byte_level(special=[tag for tag in tokens if special or tag in ends or "|" in tag])
            prompter, guides = Prompter(self.template, tokenizer), guides_for(tokenizer)
            if prompter.dialect.source == "generic":
                raise ValueError("the generic dialect is used")
            for calls, text in turns:
                if not text or (len(calls) > 1 and "get_time" not in text):
                    continue
                for mode in ("auto", "required") if calls else ("auto",):
                    choice = ToolChoice(mode=mode)
                    chat = Chat(messages=[read_message(QUESTION)], tools=TOOLS, tool_choice=choice, thinking=True)
                    script, thought = self._script(prompter, chat, text)
                    try:
                        got = read(say(prompter.job(chat, GREEDY), tokenizer, guides, script))
                    except Forbidden as error:
                        raise ValueError(f"{mode} forbids {str(error)[:60]!r} in {script[-300:]!r}") from None
                    if (got[0].strip(), got[1].strip(), got[2]) != (thought, "" if calls else TEXT, calls):
                        raise ValueError(f"{script!r} is read as {got!r}")
        return prompter.dialect.describe()

    def _script(self, prompter: Prompter, chat: Chat, text: str) -> tuple[str, str]:
        """Return what a model says after the prompt to make a turn, and the reasoning in it."""
        prompt, reasoning = prompter.render(chat).rpartition(QUESTION["content"])[2], prompter.dialect.reasoning
        shared = prompt if text.startswith(prompt) else os.path.commonprefix([prompter.dialect.header, text])  # noqa: RUF071
        script = text.removeprefix(shared)
        if THOUGHT in text or not reasoning:
            return script, THOUGHT * (THOUGHT in text)
        # The template drops reasoning from a turn, so it is put back between the markers.
        script = re.sub(rf"^\s*({re.escape(reasoning.opening)})?\s*({re.escape(reasoning.closing)})?", "", script)
        opening = "" if prompt.rstrip().endswith(reasoning.opening) else reasoning.opening
        return opening + THOUGHT + reasoning.closing + script, THOUGHT


def compare(templates: dict[str, Template], python: str) -> None:
    result = {"role": "tool", "content": "Sunny.", "tool_call_id": "call00000", "name": "get_weather"}
    system, later = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Thanks."}
    chats = {
        "question": [system, QUESTION],
        "result": [QUESTION, turn(CALLS[:1]), result],
        "next question": [system, QUESTION, turn(CALLS[:1]), result, turn([], TEXT), later],
    }
    tools = [{"type": "function", "function": tool.declaration()} for tool in TOOLS]
    cases = [(name, label) for name in templates for label in chats]
    given = json.dumps([(templates[name].source, chats[label], tools, TOKENS) for name, label in cases])
    run = subprocess.run([python, "-c", _TRANSFORMERS], input=given, stdout=subprocess.PIPE, text=True, check=True)
    prompters = {name: Prompter(each.template, byte_level()) for name, each in templates.items()}
    equal = rendered = 0
    for (name, label), expected in zip(cases, json.loads(run.stdout), strict=True):
        # Where the template leaves the tools out, precast declares them itself.
        if expected is not None and TOOLS[0].description in expected:
            ours = prompters[name].render(Chat(messages=list(map(read_message, chats[label])), tools=TOOLS))
            rendered, equal = rendered + 1, equal + (ours == expected)
            if ours != expected:
                print(f"DIFFERS  {name}: {label}")
    print(f"{equal} of {rendered} prompts equal transformers'.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the names of the templates to measure")
    arguments = parser.parse_args()
    paths = [path for path in sorted(arguments.folder.glob("*.jinja")) if re.search(arguments.only, path.name)]
    calling = {name: each for name, each in ((path.stem, Template(path)) for path in paths) if each.form is not None}
    passed = 0
    for name, template in calling.items():
        try:
            print(f"ok       {name}: {template.round_trip()}")
            passed += 1
        except (ValueError, PrecastError) as error:
            print(f"MISS     {name}: {error}")
    print(f"{passed} of the {len(calling)} templates that write calls round-trip.")
    if arguments.transformers:
        compare(calling, arguments.transformers)


if __name__ == "__main__":
    main()
