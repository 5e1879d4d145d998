"""Learns a model's dialect from its chat template, by comparing what that writes for probe conversations."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from precast.runtime.chat.dialects import built_in, probes
from precast.runtime.chat.dialects.atoms import Atoms
from precast.runtime.chat.dialects.call_formats import CALLS, FIRST, learn_calls
from precast.runtime.chat.dialects.dialect import TAG, Dialect, Layout, Switch
from precast.runtime.chat.dialects.probes import ANSWER, DESCRIPTION, QUESTION, THOUGHT, TOOLS, USER
from precast.runtime.chat.messages import Message, Text, ToolCall
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.request import Reasoning

_SWITCH_NAME = r"\b(?:[a-z]+_)?(?:think|thinking|reasoning)(?:_(?:mode|effort|budget))?\b"
_SWITCH_VALUES = {
    "mode": (("enabled", "disabled"), ("thinking", "chat")),
    "effort": (("high", "no_think"),),
    "budget": ((-1, 0),),
}
_MOST_SWITCHES = 16
_CLOSING_TAG = r"(<|\[)/([\w:|]*(?:think|thought)[\w:|]*)(>|\])"


def learn_dialect(template: ChatTemplate, tokenizer: Tokenizer) -> Dialect:
    return _Learner(template, tokenizer).learn()


class _Learner:
    """Fills in a dialect one part at a time. Each probe is written with what is known so far."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokens = set(tokenizer.added.values())
        declared = probes.render(template, [USER], tools=TOOLS)
        self._declared = declared if DESCRIPTION in declared else ""
        self._dialect = Dialect(layout=Layout(calls=built_in.GENERIC), declares_tools=bool(self._declared))

    def learn(self) -> Dialect:
        self._dialect = replace(self._dialect, switch=self._find_switch())
        self._find_call_style()
        self._find_reasoning_field()
        prompt, bare, thought = self._prompt(), self._turn(ANSWER), self._turn(ANSWER, THOUGHT)
        call, thought_call = self._turn(calls=CALLS[:1]), self._turn("", THOUGHT, CALLS[:1])
        history = self._render(Message("assistant", (Text(ANSWER),), ""), Message("user", (Text("Qzlater"),)))
        atoms = Atoms(self._tokens, prompt + bare + thought + thought_call + history)

        header = atoms.prefix(*filter(None, (prompt, bare, thought, history)))
        # Some templates put a last instruction before the header, in a prompt alone.
        whole = bare.partition(ANSWER)[0]
        if not prompt.startswith(whole.rstrip()) and (rest := whole[len(header) :].strip()) and prompt.endswith(rest):
            header = whole
        self._dialect = replace(self._dialect, header=header)
        if built_in.HARMONY_REASONING.opening in thought and self._dialect.call_style:
            return replace(
                self._dialect, layout=built_in.HARMONY, reasoning=built_in.HARMONY_REASONING, source="built in"
            )

        reasoning = self._written_reasoning(atoms, prompt, (thought, bare), (thought_call, call))
        self._dialect = replace(self._dialect, reasoning=reasoning or self._mentioned_reasoning(prompt))
        opening, _, tail = self._after_reasoning(bare).partition(ANSWER)
        # Some templates leave the last turn open.
        tail = tail if tail.strip() else history.partition(ANSWER)[2].partition("Qzlater")[0]
        # With a result after it, since some templates treat the text of a last turn as one to be continued.
        result = Message("tool", (Text("Qzresult"),), tool_call_id=CALLS[0].id, extra={"name": FIRST})
        text_call = self._render(Message("assistant", (Text(ANSWER),), "", CALLS[:1]), result).partition("qza")[0]
        layout = self._text_layout(atoms, opening if ANSWER in bare else "", tail, (thought, thought_call, text_call))
        if self._dialect.call_style:
            turns = [call, self._turn(calls=CALLS), text_call]
            if learned := learn_calls(atoms, layout, tail, *map(self._after_reasoning, turns)):
                pairs = learned.calls.pairs
                pairs = pairs and replace(pairs, cdata="<![CDATA[" in self._template.source)
                return replace(self._dialect, layout=replace(learned, calls=replace(learned.calls, pairs=pairs)))
        for marker, calls in built_in.UNWRITTEN.items():
            if self._declared and not self._dialect.call_style and (marker in self._declared or marker in self._tokens):
                return replace(self._dialect, layout=replace(layout, calls=calls), source="built in")
        return replace(self._dialect, layout=layout, source="generic", declares_tools=False, call_style=None)

    def _render(self, *messages: Message, generate: bool = False, thinking: bool = True) -> str:
        """Return what is written after the user's question."""
        dialect = self._dialect
        prompt = probes.render(
            self._template,
            [USER, *(probes.styled(message, dialect) for message in messages)],
            tools=TOOLS if dialect.declares_tools else (),
            generate=generate,
            variables={dialect.switch.name: dialect.switch.on if thinking else dialect.switch.off},
        )
        prompt = prompt.rpartition(QUESTION)[2]
        if dialect.call_style == "named id":
            for index, call in enumerate(CALLS):
                prompt = prompt.replace(call.id, probes.named_id(call, index))
        return prompt

    def _prompt(self, thinking: bool = True) -> str:
        return self._render(generate=True, thinking=thinking)

    def _turn(self, text: str = "", thought: str = "", calls: Sequence[ToolCall] = ()) -> str:
        return self._render(Message("assistant", (Text(text),) if text else (), thought, tuple(calls)))

    def _find_switch(self) -> Switch:
        """Try the names in the template that speak of thinking, for one that changes a prompt."""
        names = dict.fromkeys(re.findall(_SWITCH_NAME, self._template.source))
        ranked = sorted(names, key=lambda name: (name != "enable_thinking", name.endswith(tuple(_SWITCH_VALUES))))
        for name in ranked[:_MOST_SWITCHES]:
            negated = name.startswith(("no_", "disable_", "skip_"))
            words = _SWITCH_VALUES.get(name.rpartition("_")[2])
            for values in words or ((not negated, negated),):
                on, off = (probes.render(self._template, [USER], variables={name: value}) for value in values)
                # A word may be merely quoted in the system turn, so it must change the header.
                if on and off and (on.rpartition(QUESTION)[2] != off.rpartition(QUESTION)[2] if words else on != off):
                    return Switch(name, *values)
        return Switch()

    def _find_call_style(self) -> None:
        for style in ("mapping", "text", "text, no content"):
            self._dialect = replace(self._dialect, call_style=style)
            turn = self._turn(calls=CALLS[:1])
            if "qza" in turn and FIRST in turn:
                return
            if "qza" in turn and CALLS[0].id in turn:
                self._dialect = replace(self._dialect, call_style="named id")
                return
        self._dialect = replace(self._dialect, call_style=None)

    def _find_reasoning_field(self) -> None:
        calls = CALLS[:1] if self._dialect.call_style else ()
        for field in (None, *(each for each in ("reasoning", "tool_plan") if each in self._template.source)):
            self._dialect = replace(self._dialect, reasoning_field=field)
            if THOUGHT in self._turn("" if calls else ANSWER, THOUGHT, calls) or THOUGHT in self._turn(ANSWER, THOUGHT):
                return
        self._dialect = replace(self._dialect, reasoning_field=None)

    def _written_reasoning(self, atoms: Atoms, prompt: str, *pairs: tuple[str, str]) -> Reasoning | None:
        """Find the markers from pairs of turns, each written with reasoning and without."""
        start = len(self._dialect.header)
        shown = [(thought, bare) for thought, bare in pairs if THOUGHT in thought]
        if not shown:
            return None
        before = shown[0][0].partition(THOUGHT)[0]
        switched = prompt[len(atoms.prefix(prompt, self._prompt(thinking=False))) :]
        last_tag = before[before.rfind(tags[-1]) :] if (tags := atoms.markers(before)) else ""
        # The header holds the opening where every turn has it.
        found = (before[start:], prompt[start:], switched, last_tag if "think" in last_tag.lower() else "")
        opening = next(filter(None, map(str.strip, found)), "")

        def lead(text: str) -> str:
            return re.split(f"{ANSWER}|{FIRST}", text)[0]

        gaps = [lead(thought.partition(THOUGHT)[2]) for thought, _ in shown]
        # What also leads up to an answer with no reasoning belongs to that answer, unless empty reasoning is written.
        own = atoms.suffix(gaps[0], lead(shown[0][1][start:]))
        closing = gaps[0].removesuffix(own).strip()
        if not closing:
            closing = atoms.prefix(*gaps).strip() if len(gaps) > 1 else "".join(atoms.markers(gaps[0])[:1])
        return Reasoning(opening=opening, closing=closing) if opening and closing else None

    def _mentioned_reasoning(self, prompt: str) -> Reasoning | None:
        """Find the markers of a template that never writes reasoning, but opens it, strips it or asks for it."""
        source = self._template.source
        if found := re.search(_CLOSING_TAG, source, re.IGNORECASE):
            return Reasoning(opening="".join(found.groups()), closing=found[0])
        if found := re.search(r"<([\w:]*think)>\s*$", prompt) or re.search("<(think)>", source):
            return Reasoning(opening=f"<{found[1]}>", closing=f"</{found[1]}>")
        return None

    def _after_reasoning(self, turn: str) -> str:
        """Return a turn that has no reasoning, less its header and the markers that some templates write even so."""
        header, reasoning = self._dialect.header, self._dialect.reasoning
        body = turn.removeprefix(header) if turn.startswith(header) else turn.removeprefix(header.rstrip())
        if reasoning:
            body = re.sub(rf"^\s*{re.escape(reasoning.opening)}", "", body)
            body = re.sub(rf"^\s*{re.escape(reasoning.closing)}", "", body)
        return body

    def _text_layout(self, atoms: Atoms, opening: str, tail: str, turns: Sequence[str]) -> Layout:
        """The turn ends at the first marker after its text that stands inside no turn."""
        spans = f"{THOUGHT}.*?(?:{ANSWER}|{FIRST})|{ANSWER}.*?{FIRST}"
        inside = "".join(span for turn in turns for span in re.findall(spans, turn, re.DOTALL))
        endings = tuple(itertools.filterfalse(inside.__contains__, atoms.markers(tail)))[:1]
        closing = (tail.partition(endings[0])[0] if endings else tail).strip()
        return Layout(
            calls=built_in.GENERIC,
            text_openings=(opening.lstrip(),) if opening.strip() else (),
            text_closing=closing if re.search(TAG, closing) else "",
            endings=endings,
        )
