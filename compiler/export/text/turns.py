"""Learns how a template writes a chat of plain turns, by rendering probes. `c/chat.c` writes prompts from the result.

A prompt is cut before each user's text, into turns. A turn's *form* is its literal text, with slots for the messages'
texts and the date. It depends on the turn's place, and on which texts are empty or blank. A *rule* says what the
template does to a text that holds one of its own strings, such as `/no_think`: it may edit the text, and switch
to another *mode*, with forms of its own. At last, random chats check all of it.
"""

import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import NamedTuple

import jinja2

from precast.compiler.export.text.tables import refuse
from precast.runtime.chat.messages import read_message
from precast.runtime.chat.prompts import Chat, Prompter
from precast.runtime.errors import RequestError

SYSTEM, USER, ANSWER, REASONING, LITERAL, TODAY, YESTERDAY = range(7)
KEEP, REMOVE, AFTER_FIRST, AFTER_LAST, SECOND_PART, REFUSE = range(6)
IF_TRUSTED, IF_UNREASONED, IF_REASONED = 1, 2, 4
_EMPTY, _BLANK, _PLAIN, _ABSENT = range(4)

_STRIPPED = ("", "\n", None)
_LEFT_PADS, _RIGHT_PADS = ("\n\u2009", "\u2009", ""), ("\u200a\n", "\u200a", "")
"""What is left of a probe's padding after each way of stripping it."""
_DAY = date(2187, 11, 23)
_DATE_FORMAT = re.compile(r"(?:[ -$&-~]|%[YmdbB])+")
_LONGEST_LITERAL, _MOST_MODES, _CHECKS = 64, 4, 150
_FITTED_LITERALS = ("x-anthropic-billing-header:",)
"""What `fit` looks for, before the template is rendered."""
_WORDS = (
    "",
    " ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "Hi",
    "a.",
    "12",
    "\"'",
    "\\",
    "<b>&",
    "{0}%s",
    "\xc9\xdf",
    "\u4e16\U0001f600",
)


class Part(NamedTuple):
    kind: int
    left: int = 0
    right: int = 0
    text: str = ""


class Rule(NamedTuple):
    role: int
    conditions: int
    action: int
    left: int
    right: int
    switch: int
    """One more than the mode whose forms it chooses, or 0."""
    literal: str


class Turn(NamedTuple):
    """The last of a chat has only the user's text."""

    user: str
    answer: str = ""
    reasoning: str = ""


Form = tuple[Part, ...]
Place = tuple[bool, int]
"""Whether a turn has others before it, and how many follow it, up to 2."""
_Chat = tuple[str | None, list[Turn]]
_DatedChat = tuple[str | None, tuple[Turn, ...], date]
_PLACES: list[Place] = list(itertools.product((False, True), range(3)))
_HOLDERS = ((SYSTEM, 0), (USER, 0), (ANSWER, IF_UNREASONED), (ANSWER, IF_REASONED), (REASONING, 0))
_KINDS = list(itertools.product((_EMPTY, _BLANK, _PLAIN), repeat=3))


class Turns:
    """`prompter` keeps control tokens out of users' text, as it does by default."""

    def __init__(self, prompter: Prompter, source: str) -> None:
        self._prompter = prompter
        self._dates: dict[str, Part] = {}
        self._forms: dict[tuple[int, int, Place, tuple[int, ...]], Form] = {}
        self._modes, self._error = 0, ""
        self.rules: list[Rule] = []
        for system in (None, "a"):
            self._render(system, [Turn("a")], on_date=self._note_date)
        joined = self._render(None, [Turn("a\nb")])
        self.joins_unanswered = joined is not None and joined == self._render(None, [Turn("a"), Turn("b")])
        self._add_mode(lambda text: (text, text))
        self._require_plain_forms()
        for literal in _literals(source):
            for role, conditions in _HOLDERS if self._is_sought(literal) else ():
                self._learn_rule(role, conditions, literal)
        self._check()

    def forms(self) -> list[Form | None]:
        """Return them in the order of `pc_template`."""
        return list(map(self._forms.get, itertools.product(range(self._modes), range(4), _PLACES, _KINDS)))

    def _render(
        self,
        system: str | None,
        turns: Sequence[Turn],
        on_date: Callable[[str], str] = _DAY.strftime,
        trust: bool = True,
    ) -> str | None:
        messages = [] if system is None else [{"role": "system", "content": system}]
        for user, answer, reasoning in turns:
            messages.append({"role": "user", "content": user})
            messages.append({"role": "assistant", "content": answer, "reasoning_content": reasoning})
        chat = Chat(messages=list(map(read_message, messages[:-1])), chat_template_kwargs={"strftime_now": on_date})
        try:
            return self._prompter.render(chat) if trust else self._prompter.prompt(chat)[0]
        except RequestError as error:
            self._error = str(error)
            return None

    def _write(self, system: str | None, turns: Sequence[Turn], day: date = _DAY, trust: bool = True) -> str | None:
        """Return the prompt that `c/chat.c` writes, or None if it refuses."""
        switches, refused = [1], False

        def apply(role: int, text: str, reasoned: bool = False) -> str:
            nonlocal refused
            switch, unmet = 0, IF_TRUSTED * (not trust) | (IF_UNREASONED if reasoned else IF_REASONED)
            for rule in self.rules:
                if rule.role == role and not rule.conditions & unmet and rule.literal in text:
                    refused |= rule.action == REFUSE
                    text, switch = _edit(rule, text), switch or rule.switch
            switches.extend(filter(None, [switch]))
            return text

        shown = apply(SYSTEM, system or "")
        kept: list[Turn] = []
        lines: list[str] = []
        for index, turn in enumerate(turns):
            user, answer, reasoning = (apply(role, text, bool(turn.reasoning)) for role, text in enumerate(turn, USER))
            lines += filter(None, [user])
            if turn.answer or index == len(turns) - 1 or not self.joins_unanswered:
                kept.append(Turn("\n".join(lines), answer, reasoning))
                lines = []
        prompt = ""
        for index, turn in enumerate(kept):
            place = index > 0, min(len(kept) - 1 - index, 2)
            key = switches[-1] - 1, _ABSENT if system is None else _kind(shown), place, tuple(map(_kind, turn))
            if refused or key not in self._forms:
                return None
            prompt += _fill(self._forms[key], (shown, *turn), day)
        return prompt

    def _note_date(self, pattern: str) -> str:
        # A template may also cut today's date into fields, and count back a day.
        if _DATE_FORMAT.fullmatch(pattern):
            self._dates[_DAY.strftime(pattern)] = Part(TODAY, text=pattern)
            self._dates.setdefault((_DAY - timedelta(1)).strftime(pattern), Part(YESTERDAY, text=pattern))
        return _DAY.strftime(pattern)

    def _add_mode(self, carrier: Callable[[str], tuple[str, str]]) -> None:
        """Learn one more set of forms. `carrier` makes a system message that asks for it, and says what is shown."""
        for system_kind, place in itertools.product(range(4), _PLACES):
            segment = functools.partial(self._segment, carrier, place, {})
            for kinds in _KINDS if place[1] else _KINDS[::9]:
                texts = [_probe(role, kind) for role, kind in enumerate((system_kind, *kinds))]
                if (form := self._learn_form(segment, texts, carrier)) is not None:
                    self._forms[self._modes, system_kind, place, kinds] = form
        self._modes += 1

    def _segment(
        self,
        carrier: Callable[[str], tuple[str, str]],
        place: Place,
        known: dict[str | None, tuple[str, str] | None],
        texts: Sequence[str | None],
    ) -> str | None:
        """Return what one turn adds to a prompt, if it leaves the plain turns around it as they were."""
        system = None if texts[SYSTEM] is None else carrier(texts[SYSTEM] or "")[0]
        at, count = int(place[0]), place[0] + 1 + place[1]
        turns = [Turn(*(f"Near{index}{role}x" for role in "uar")) for index in range(count)]
        # With no system message, it is the last user who asks for the mode, with a switch that leaves no text.
        switch = carrier("")[0] if system is None and not carrier("")[1] else ""

        def render() -> str | None:
            return self._render(system, [*turns[:-1], Turn(switch + turns[-1].user)])

        if system not in known:
            plain = render() or ""
            cuts = [plain.find(turn.user) for turn in turns]
            found = min(cuts) >= 0
            cuts = [0, *cuts[1:], len(plain)]
            known[system] = (plain[: cuts[at]], plain[cuts[at + 1] :]) if found else None
        turns[at] = Turn(*(text or "" for text in texts[USER:]))
        if not (around := known[system]) or (prompt := render()) is None:
            return None
        before, after = around
        fits = prompt.startswith(before) and prompt[len(before) :].endswith(after)
        return prompt[len(before) : len(prompt) - len(after)] if fits else None

    def _learn_form(
        self,
        segment: Callable[[Sequence[str | None]], str | None],
        texts: Sequence[str | None],
        carrier: Callable[[str], tuple[str, str]],
    ) -> Form | None:
        shown = [None if texts[SYSTEM] is None else carrier(texts[SYSTEM] or "")[1], *texts[USER:]]
        slots = {text: Part(role) for role, text in enumerate(shown) if text} | self._dates
        cutter = re.compile(f"({'|'.join(map(re.escape, sorted(slots, key=len, reverse=True))) or '(?!)'})")
        plain, padded = segment(texts), segment([text and _LEFT_PADS[0] + text + _RIGHT_PADS[0] for text in texts])
        if plain is None or padded is None:
            return None
        pieces, padded_pieces = cutter.split(plain), cutter.split(padded)
        if pieces[1::2] != padded_pieces[1::2]:
            return None
        form: list[Part] = []
        # For each literal, how the texts before and after it are stripped.
        strips: list[tuple[int, ...]] = []
        for literal, with_pads in zip(pieces[::2], padded_pieces[::2], strict=True):
            ends = itertools.product(range(3), repeat=2)
            strips += [each for each in ends if with_pads == _RIGHT_PADS[each[0]] + literal + _LEFT_PADS[each[1]]]
        if len(strips) != len(pieces[::2]):
            return None
        for index, piece in enumerate(pieces):
            if index % 2:
                form.append(slots[piece]._replace(left=strips[index // 2][1], right=strips[index // 2 + 1][0]))
            elif piece:
                form.append(Part(LITERAL, text=piece))
        newlines = ["\n" if text and text.isspace() else text for text in texts]
        filled = [carrier(newlines[SYSTEM] or "")[1], *(text or "" for text in newlines[USER:])]
        return tuple(form) if newlines == texts or segment(newlines) == _fill(form, filled, _DAY) else None

    def _require_plain_forms(self) -> None:
        for system, count in itertools.product((None, "S"), (1, 4)):
            turns = [*[Turn("U", "A")] * (count - 1), Turn("U")]
            if self._render(system, turns) is not None and self._write(system, turns) is None:
                shape = f"{'with' if system else 'without'} a system message, and of {count} of the user's"
                refuse(f"the chat template: it changes or moves the texts of a chat {shape}")
        if not self._forms:
            refuse(f"the chat template, which takes no plain message ({self._error})")

    def _is_sought(self, literal: str) -> bool:
        chats = (
            (text, [Turn(text, text, text), Turn(text, text), Turn(text)]) for text in _texts_with(USER, literal)[:3]
        )
        return any(self._write(*chat) != self._render(*chat) for chat in chats)

    def _learn_rule(self, role: int, conditions: int, literal: str) -> None:
        chats = list(_chats(role, literal, "Why" * (conditions == IF_REASONED)))
        if self._holds(chats):
            return
        conditions |= IF_TRUSTED * self._holds(chats, trust=False)
        actions = range(0 if role == REASONING else REFUSE)
        switches = range(self._modes + 1 if role in (SYSTEM, USER) else 1)
        edits = itertools.product(switches, actions, range(3), range(3))
        rules = [Rule(role, conditions, action, left, right, switch, literal) for switch, action, left, right in edits]
        if self._try_rules(rules, chats):
            return
        for action in (REMOVE, KEEP) if role == SYSTEM and self._modes < _MOST_MODES else ():
            rule = Rule(role, conditions, action, 0, 0, self._modes + 1, literal)
            self._add_mode(functools.partial(_carry, rule))
            if self._try_rules([rule], chats):
                return
            self._modes -= 1
            self._forms = {key: form for key, form in self._forms.items() if key[0] < self._modes}
        self.rules.append(Rule(role, conditions, REFUSE, 0, 0, 0, literal))

    def _try_rules(self, rules: Sequence[Rule], chats: Sequence[_Chat]) -> bool:
        prompts = [self._render(*chat) for chat in chats]
        for rule in rules:
            self.rules.append(rule)
            if all(self._write(*chat) == prompt for chat, prompt in zip(chats, prompts, strict=True)):
                return True
            self.rules.pop()
        return False

    def _holds(self, chats: Sequence[_Chat], trust: bool = True) -> bool:
        written = ((chat, self._write(*chat, trust=trust)) for chat in chats)
        return all(prompt is None or prompt == self._render(*chat, trust=trust) for chat, prompt in written)

    def _check(self) -> None:
        """Compare random chats. Where rules go wrong together, mend or give up one of them, as long as that helps."""
        chats = {chat: self._render(chat[0], chat[1], chat[2].strftime) for chat in _random_chats(self.rules)}

        def count_wrong() -> int:
            return sum(self._write(*chat) not in (None, prompt) for chat, prompt in chats.items())

        while wrong := count_wrong():
            rules = self.rules
            for variation in _variations(rules, self._modes):
                self.rules = variation
                if count_wrong() < wrong:
                    break
            else:
                self.rules = [rule._replace(action=REFUSE) for rule in rules]
                self._refuse_any_wrong(chats)

    def _refuse_any_wrong(self, chats: Mapping[_DatedChat, str | None]) -> None:
        for chat, rendered in chats.items():
            if (written := self._write(*chat)) is not None and written != rendered:
                same = itertools.takewhile(bool, map(str.__eq__, written, rendered or ""))
                at = max(0, sum(same) - 30)
                does = "refuses a chat" if rendered is None else f"writes {rendered[at : at + 70]!r}"
                refuse(f"the chat template: it {does} where its turns would give {written[at : at + 70]!r}")


def _random_chats(rules: Sequence[Rule]) -> Iterator[_DatedChat]:
    generator = random.Random(0)

    def text(role: int) -> str:
        literals = [rule.literal for rule in rules if rule.role == role and rule.action != REFUSE]
        words = generator.choices([*_WORDS, *literals * 3], k=generator.choice((0, 1, 2, 4, 4, 8)))
        return "".join(words) + "long " * 500 * (generator.random() < 0.02)

    for _ in range(_CHECKS):
        count, day = generator.choice((0, 0, 1, 2, 3, 5, 12)), date(2028, generator.randint(1, 12), 1)
        turns = (*(Turn(text(USER), text(ANSWER), text(REASONING)) for _ in range(count)), Turn(text(USER)))
        yield generator.choice((None, text(SYSTEM))), turns, day


def _variations(rules: list[Rule], modes: int) -> Iterator[list[Rule]]:
    """Yield the rules with one of them first, or switching back to the first mode, and at last refusing."""
    live = [index for index, rule in enumerate(rules) if rule.action != REFUSE]
    for index in live:
        yield [rules[index], *rules[:index], *rules[index + 1 :]]
        if modes > 1 and rules[index].role <= USER and not rules[index].switch:
            yield [*rules[:index], rules[index]._replace(switch=1), *rules[index + 1 :]]
    for index in sorted(live, key=lambda index: -len(rules[index].literal)):
        yield [*rules[:index], rules[index]._replace(action=REFUSE), *rules[index + 1 :]]


def _texts_with(role: int, literal: str) -> list[str]:
    """Return texts with a literal in every position. A user's may be sought as a pair of tags."""
    closing = literal.replace("<", "</", 1) if role == USER else literal
    around = f"{literal}\n Ab \n{literal}\n Cd \n{literal}"
    return [around, literal, f"{literal}Ab{closing}", f" Ab {literal}\n Cd \n", f"Ab{literal}Cd{literal}\n Ef "]


def _probe(role: int, kind: int) -> str | None:
    return ("", chr(0x2004 + role) * 2, f"Slot{role}of Probe", None)[kind]


def _carry(rule: Rule, text: str) -> tuple[str, str]:
    """Put a rule's literal into a text, and return that, and what the rule leaves of it."""
    carrier = text.replace("of ", f"of{rule.literal} ") if "of " in text else rule.literal + text
    return carrier, _edit(rule, carrier)


def _kind(text: str) -> int:
    return _PLAIN if text.strip() else _BLANK if text else _EMPTY


def _strip(text: str, left: int, right: int) -> str:
    return text.lstrip(_STRIPPED[left]).rstrip(_STRIPPED[right])


def _edit(rule: Rule, text: str) -> str:
    parts = text.split(rule.literal)
    edited = (text, "".join(parts), text.partition(rule.literal)[2], parts[-1], parts[1], text)[rule.action]
    return _strip(edited, rule.left, rule.right)


def _fill(form: Sequence[Part], texts: Sequence[str], day: date) -> str:
    def write(kind: int, left: int, right: int, text: str) -> str:
        if kind < LITERAL:
            return _strip(texts[kind], left, right)
        return text if kind == LITERAL else (day - timedelta(kind == YESTERDAY)).strftime(text)

    return "".join(itertools.starmap(write, form))


def _chats(role: int, literal: str, reasoning: str) -> Iterator[_Chat]:
    """Yield chats in which each text of one role holds a literal."""
    for text in _texts_with(role, literal):
        system, *turn = (text if each == role else plain for each, plain in enumerate(("Be", "Ask", "Say", reasoning)))
        yield system if role == SYSTEM else None, [Turn(*turn), Turn(*turn), Turn(turn[0])]


def _literals(source: str) -> list[str]:
    """Return the strings that a template may look for in a text. One that holds another comes after it."""
    strings = [each.value for each in jinja2.Environment().lexer.tokenize(source) if each.type == "string"]
    distinct = dict.fromkeys([*_FITTED_LITERALS, *strings])
    return sorted((text for text in distinct if text.strip() and len(text) <= _LONGEST_LITERAL), key=len)
