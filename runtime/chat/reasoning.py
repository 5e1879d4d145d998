"""Reasoning that a model writes before its answer."""

from typing import Literal

from precast.runtime.chat.tokenizer import Scanner
from precast.runtime.request import Reasoning

_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))


def find_reasoning(template_source: str, prompt: str, budget: int | None = None) -> Reasoning | None:
    """Return how the answer to a prompt may reason, or None if the template has no markers or has closed them."""
    for opening, closing in _MARKERS:
        if opening in template_source or closing in template_source:
            if prompt.rstrip().endswith(closing):
                return None
            return Reasoning(opening=opening, closing=closing, opened=prompt.rstrip().endswith(opening), budget=budget)
    return None


class ReasoningSplitter:
    """Divides a stream of text into reasoning and answer, dropping the markers and the newlines around them."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._opening = reasoning.opening
        self._closing = Scanner([reasoning.closing])
        self._undecided = ""
        self._newlines = ""
        self._part_has_text = False
        self.phase: Literal["undecided", "reasoning", "answer"] = "reasoning" if reasoning.opened else "undecided"

    def push(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer that a piece of text adds."""
        if self.phase == "undecided":
            text = self._decide(text)
        thought = ""
        if self.phase == "reasoning":
            thought, text = self._trim(self._closing.push(text)), ""
            if self._closing.found:
                self.phase, self._part_has_text, text = "answer", False, self._closing.held
        if self.phase == "answer" and not self._part_has_text:
            text = text.lstrip("\n")
            self._part_has_text = bool(text)
        return thought, text

    def flush(self) -> tuple[str, str]:
        return self._trim(self._closing.flush()), self._undecided

    @property
    def marker_so_far(self) -> str:
        """The part of the next marker that the text ends with."""
        return self._undecided.lstrip() if self.phase == "undecided" else self._closing.held

    def _decide(self, text: str) -> str:
        text, self._undecided = self._undecided + text, ""
        if text.lstrip().startswith(self._opening):
            self.phase = "reasoning"
            return text.lstrip().removeprefix(self._opening)
        if self._opening.startswith(text.lstrip()):
            self._undecided = text
            return ""
        self.phase, self._part_has_text = "answer", True
        return text

    def _trim(self, thought: str) -> str:
        thought = self._newlines + thought if self._part_has_text else thought.lstrip("\n")
        trimmed = thought.rstrip("\n")
        self._newlines = thought[len(trimmed) :]
        self._part_has_text |= bool(trimmed)
        return trimmed
