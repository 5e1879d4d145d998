"""Learns how calls and their arguments are written, from the markup that a template puts between known words."""

import json
import re
from dataclasses import replace

from precast.runtime.chat.dialects.atoms import Atoms
from precast.runtime.chat.dialects.dialect import KEY, NAME, TAG, WORD, CallFormat, Layout, Pairs, Wrapping
from precast.runtime.chat.dialects.parsers import AnswerParser
from precast.runtime.chat.dialects.probes import ANSWER, TOOLS
from precast.runtime.chat.messages import ToolCall

FIRST, SECOND = (tool.name for tool in TOOLS)
CALLS = (
    ToolCall("qzcall001", FIRST, {"qza": "Qzstring", "qzb": 7351, "qzc": ["Qzitem"], "qzd": 7352}),
    # Out of order, to show a template that sorts.
    ToolCall("qzcall002", SECOND, {"qzf": 7353, "qze": 7353}),
)
_PAIRS = re.compile(
    r"(?P<head>.*?)qza(?P<to_string>.*?)Qzstring(?P<from_string>.*?)qzb(?P<to_number>.*?)7351(?P<from_number>.*?)"
    r"qzc(?P<to_list>.*?)\[\s*(?P<quote>\S+?)Qzitem.*?qzd.*?7352(?P<tail>.*)",
    re.DOTALL,
)


def learn_calls(atoms: Atoms, layout: Layout, text_tail: str, one: str, two: str, after_text: str) -> Layout | None:
    """Complete a layout from turns with one call, two, and text and a call. Return None if it cannot read them back.

    `text_tail` is what follows the text of a turn that has no call.
    """
    # A turn may end with another marker after calls than after text.
    endings = [each for each in atoms.markers(text_tail) if each not in layout.text_closing]

    def closing(tail: str) -> str:
        ends = [tail.index(each) for each in endings if each in tail]
        return _with_holes(tail[: min(ends, default=len(tail))]).rstrip()

    pairs = None
    if span := _json_span(one, CALLS[0]):
        opening, tail = one[: span[0]], one[span[1] :]
        first, second = _json_span(two, CALLS[0]), _json_span(two, CALLS[1])
        between, last = (two[first[1] : second[0]], two[second[1] :]) if first and second else ("", tail)
    elif found := _PAIRS.fullmatch(one):
        pairs = _learn_pairs(atoms, found, two)
        lead, after = pairs.other.before.partition(KEY)[0], pairs.other.after
        opening, tail = found["head"].removesuffix(lead), found["tail"].removeprefix(after)
        both = re.search(r"7352(.*?)qz[ef].*7353(.*)", two, re.DOTALL)
        between = both[1].removeprefix(after).removesuffix(lead) if both else ""
        last = both[2].removeprefix(after) if both else tail
    else:
        return None

    text_opening, said, rest = after_text.partition(ANSWER)
    head = rest[: rest.rfind(FIRST)] + opening[opening.rfind(FIRST) :] if FIRST in rest else ""
    if head and layout.text_openings and text_opening.strip():
        layout = replace(layout, text_openings=tuple(dict.fromkeys([*layout.text_openings, text_opening.lstrip()])))
    opening = _with_holes(opening)
    later = _with_holes(head) if said and head else "" if layout.text_openings else opening
    marked = bool(later) and NAME not in layout.trigger(later)
    # A template that takes one call a message shows no separator, but its model may still be asked for several.
    separator = _with_holes(between) or closing(tail) + ("" if marked else "; ") + opening
    calls = CallFormat(
        openings=_spellings(opening),
        after_text=_spellings(later) if marked else (),
        separators=_spellings(separator, re.sub(r"(</\w+>)(?=<\w)", "\\1\n", separator)),
        closings=_spellings(closing(last), closing(tail)),
        pairs=pairs,
        indented=bool(span) and "\n" in one[slice(*span or (0, 0))],
    )
    ending = [each for each in atoms.markers(tail) if each in endings][:1]
    layout = replace(layout, calls=calls, endings=tuple(dict.fromkeys([*layout.endings, *ending])))
    return layout if NAME in opening and _reads_back(layout, one.removesuffix(tail) + closing(tail)) else None


def _json_span(turn: str, call: ToolCall) -> tuple[int, int] | None:
    for start in re.finditer(r'\{\s*"qz[a-f]"', turn):
        try:
            value, end = json.JSONDecoder().raw_decode(turn, start.start())
        except ValueError:
            continue
        if value == call.arguments:
            return start.start(), end
    return None


def _learn_pairs(atoms: Atoms, found: re.Match[str], two: str) -> Pairs:
    lead = atoms.suffix(found["head"].rpartition(FIRST)[2], found["from_number"])
    gap = found["from_number"].removesuffix(lead)
    after = atoms.prefix(gap, found["tail"])
    separator = gap.removeprefix(after)
    middle = found["to_number"]
    if middle != found["to_list"]:
        # The markup names the value's type.
        middle = atoms.prefix(middle, found["to_list"]) + WORD + atoms.suffix(middle, found["to_list"])
    quote = found["quote"]
    return Pairs(
        string=Wrapping(lead + KEY + found["to_string"], found["from_string"].removesuffix(separator + lead)),
        other=Wrapping(lead + KEY + middle, after),
        separator=separator,
        notation="json" if quote == '"' and after.strip() else "python" if quote in ("'", '"') else "quoted",
        quote="" if quote in ("'", '"') else quote,
        sorted=0 <= two.find("qze") < two.find("qzf"),
    )


def _with_holes(markup: str) -> str:
    """Replace the probes' names and ids, and a call's index, with holes."""
    return re.sub(r"qzcall00\d|(?<=[\":])\d\b", WORD, re.sub(f"{FIRST}|{SECOND}", NAME, markup))


def _spellings(*patterns: str) -> tuple[str, ...]:
    """Add the ways in which models stray from their templates: they leave out the id, or say that it is a function."""
    without_ids = [re.sub(f', "\\w+": "{WORD}"|(?<={NAME})(?:{TAG}){WORD}', "", each) for each in patterns]
    typed = ['{"type": "function", ' + each[1:] for each in map(str.lstrip, patterns) if each.startswith('{"name"')]
    return tuple(dict.fromkeys([*without_ids, *patterns, *typed]))


def _reads_back(layout: Layout, turn: str) -> bool:
    parser = AnswerParser(layout, TOOLS)
    pieces = [*parser.push(turn), *parser.flush(complete=True)]
    try:
        arguments = json.loads("".join(piece.text for piece in pieces if piece.kind == "arguments"))
    except ValueError:
        return False
    return ("call", FIRST) in pieces and bool(arguments == CALLS[0].arguments)
