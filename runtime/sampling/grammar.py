"""Turns a `Constraint` into the tokens that may come next, with llguidance."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

import llguidance
import numpy as np
from numpy.typing import NDArray

from precast.runtime.chat import schemas
from precast.runtime.chat.dialects.parsers import ReasoningSplitter
from precast.runtime.chat.tokenizer import Detokenizer, Tokenizer
from precast.runtime.errors import RequestError
from precast.runtime.request import Constraint, Reasoning
from precast.runtime.sampling.sampler import Guide

Mask = NDArray[np.bool_]

_LONGEST_CHARACTER = 4
_LONGEST_MESSAGE = 300
_TRIAL_TOKENS = 4
_LIMITS = llguidance.LLParserLimits(
    # Each optional property of an object is a few items in a row, and the defaults stop short of 500.
    max_items_in_row=100_000,
    step_max_items=5_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
_TOO_COMPLEX = "it is too large or too complex. Simplify it"
_CAUSES = {
    r"\ANoExtension": "nothing can come next",
    r"oneOf constraints": "the alternatives of a `oneOf` may overlap. Use `anyOf`",
    r"fuel|too big|[Tt]oo many|TooComplex|Current row|schema too large|stack level|panic|Unable to det": _TOO_COMPLEX,
}
"""Our words for those of llguidance's errors that speak of its own workings."""


class Guides:
    """Builds guides for one model. Their work has no bound, so the engine runs them through `remote.py`."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens

    @cached_property
    def _vocabulary(self) -> "_Vocabulary":
        return _Vocabulary(self._tokenizer, self._stop_tokens)

    def prepare(self, closing: str) -> None:
        """Make now what depends only on the vocabulary, and on the marker that closes reasoning."""
        self._vocabulary.newlines  # noqa: B018
        for length in range(len(closing)):
            self._vocabulary.inside_reasoning(closing, closing[:length])

    def compile(self, constraint: Constraint, stop_token_ids: Sequence[int] = ()) -> Callable[[], Guide]:
        """Return a function that starts a guide. A grammar that cannot be enforced is refused."""
        vocabulary, reasoning, stops = self._vocabulary, constraint.reasoning, list(stop_token_ids)
        grammar = None if constraint.grammar is None else _compile(vocabulary, constraint.grammar, stops)
        if reasoning is not None:
            return lambda: _ReasoningGuide(vocabulary, reasoning, grammar, stops)
        return grammar.copy if grammar else _FreeGuide

    def start(self, constraint: Constraint, generated: Sequence[int] = ()) -> Guide:
        """Return a guide for one answer, which begins with `generated`."""
        guide = self.compile(constraint)()
        for token in generated:
            guide.advance(token)
        return guide


class _Vocabulary:
    """Every token's bytes, with the attributes and the call that llguidance's `TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.tokens = tokenizer.vocabulary()
        self.stop_tokens = [token for token in stop_tokens if token < tokenizer.size]
        if not self.stop_tokens:
            raise RequestError("This model names no end-of-text token, so its output cannot be constrained.")
        self.eos_token_id = self.stop_tokens[0]
        self.special_token_ids = sorted(tokenizer.special.union(self.stop_tokens))
        self.trie = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.stop_tokens)
        self._reasoning_masks: dict[tuple[str, str], Mask] = {}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that a grammar forces. The tokens must spell it exactly, which `encode` does not promise."""
        # SentencePiece puts a space before a text. A newline takes it, and is then dropped.
        lead = "\n" if self.tokenizer.strips_space else ""
        ids = self.tokenizer.encode(lead + data.decode(), add_special_tokens=False)
        pieces = list(map(self.tokens.__getitem__, ids))
        spelled, start = b"".join(pieces), 0
        while len(spelled) > len(data):
            spelled, start = spelled[len(pieces[start]) :], start + 1
        if spelled == data and self.tokenizer.special.isdisjoint(ids):
            return ids[start:]
        # The wrapper makes a trial call before the trie exists.
        return self.trie.greedy_tokenize(data.decode()) if hasattr(self, "trie") else []

    def first_token(self, marker: str) -> int:
        """Return the token with which a marker, or the rest of one, starts."""
        specials = {self.tokenizer.added[token]: token for token in self.tokenizer.special_tokens([marker])}
        at, name = min(((marker.index(name), name) for name in specials), default=(len(marker), ""))
        return specials[name] if at == 0 else self(marker[:at].encode())[0]

    def only(self, tokens: Sequence[int]) -> Mask:
        mask = np.zeros(len(self.tokens), np.bool_)
        mask[list(tokens)] = True
        return mask

    @cached_property
    def newlines(self) -> Mask:
        return np.array([bool(data) and not data.strip(b"\n") for data in self.tokens])

    def inside_reasoning(self, closing: str, so_far: str) -> Mask:
        """Every token but those that would skip the answer, or begin it out of the grammar's sight."""
        if (mask := self._reasoning_masks.get((closing, so_far))) is None:
            marker, start = closing.encode(), so_far.encode()
            mask = np.array([not (start + data).partition(marker)[2].strip(b"\n") for data in self.tokens])
            mask[self.stop_tokens] = False
            self._reasoning_masks[closing, so_far] = mask
        return mask


def _compile(vocabulary: _Vocabulary, grammar: str, stops: list[int]) -> "_GrammarGuide":
    lark = llguidance.LLMatcher.grammar_from_lark(grammar)
    matcher = llguidance.LLMatcher(vocabulary.trie, lark, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        raise _refusal(matcher.get_error(), grammar)
    guide = _GrammarGuide(matcher, vocabulary, stops)
    # Some grammars prove too costly, or match nothing, only in use. Where no choice is left, that can be found now.
    trial = guide.copy()
    for _ in range(_TRIAL_TOKENS):
        if len(allowed := np.flatnonzero(trial.allowed())) != 1:
            break
        trial.advance(int(allowed[0]))
    return guide


def _refusal(error: str, grammar: str = "") -> RequestError:
    """Word an error of llguidance's, which may quote a whole schema or the parser's state."""
    cause, subject = error.strip().partition("\n")[0], "The schema, regex or grammar"
    if place := re.match(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?", cause):
        line = grammar.split("\n")[int(place[1]) - 1 :][:1]
        if named := line and schemas.subject_of(line[0]):
            cause, subject = cause[place.end() :], f"The schema of {named}"
    if "regex parse error" in error and (detail := re.search(r"^error: (.*)", error, re.MULTILINE)):
        cause = f"a regex is not valid ({detail[1]})"
    cause = next((ours for theirs, ours in _CAUSES.items() if re.search(theirs, cause)), cause)
    return RequestError(f"{subject} cannot be enforced: {cause[:_LONGEST_MESSAGE]}.")


class _FreeGuide:
    def allowed(self) -> None:
        return None

    def advance(self, token: int) -> None:
        pass


class _GrammarGuide:
    """Copies share a parser until they advance, so that a choice costs nothing while it waits or reasons."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: _Vocabulary, stops: list[int]) -> None:
        self._matcher = self._unused = matcher
        self._vocabulary = vocabulary
        self._stops = stops

    def copy(self) -> "_GrammarGuide":
        """Return a guide at the start of the grammar."""
        return _GrammarGuide(self._unused, self._vocabulary, self._stops)

    def allowed(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())
        mask = np.unpackbits(bits, count=len(self._vocabulary.tokens), bitorder="little").view(np.bool_)
        mask[self._stops] |= mask[self._vocabulary.eos_token_id]
        return mask

    def advance(self, token: int) -> None:
        if not self._own().consume_token(token):
            error = self._matcher.get_error()
            raise _refusal("the answer so far does not fit it" if "satisfy the grammar" in error else error)

    def try_advance(self, token: int) -> bool:
        return self._own().try_consume_tokens([token]) == 1

    def _own(self) -> llguidance.LLMatcher:
        if self._matcher is self._unused:
            self._matcher = self._unused.deep_copy()
        return self._matcher


class _ReasoningGuide:
    """Leaves reasoning free until its budget is spent, and holds the grammar back until the answer begins."""

    def __init__(
        self, vocabulary: _Vocabulary, reasoning: Reasoning, grammar: _GrammarGuide | None, stops: list[int]
    ) -> None:
        self._vocabulary = vocabulary
        self._reasoning = reasoning
        self._grammar = grammar.copy() if grammar else None
        self._special_stops = list(vocabulary.tokenizer.special.intersection(stops))
        self._splitter = ReasoningSplitter(reasoning)
        markers = vocabulary.tokenizer.special_tokens((reasoning.opening, reasoning.closing))
        self._detokenizer = Detokenizer(vocabulary.tokenizer, shown=markers)
        self._spent = 0
        self._fits_grammar = True
        """Whether the tokens that may yet turn out to be the opening could also be the start of the answer."""
        self._just_closed = False

    def allowed(self) -> Mask | None:
        vocabulary, phase, so_far = self._vocabulary, self._splitter.phase, self._splitter.marker_so_far
        if phase == "reasoning" and self._out_of_budget():
            return vocabulary.only([vocabulary.first_token(self._reasoning.closing.removeprefix(so_far))])
        if self._grammar is None:
            return None
        if phase == "reasoning":
            return vocabulary.inside_reasoning(self._reasoning.closing, so_far) & ~vocabulary.only(self._special_stops)
        if phase == "answer":
            return self._grammar.allowed() | vocabulary.newlines if self._just_closed else self._grammar.allowed()
        opening = vocabulary.only([vocabulary.first_token(self._reasoning.opening.removeprefix(so_far))])
        return self._grammar.allowed() | opening if self._fits_grammar else opening

    def advance(self, token: int) -> None:
        phase, just_closed = self._splitter.phase, self._just_closed
        if phase != "answer":
            self._splitter.push(self._detokenizer.push(token))
        self._spent += phase == "reasoning"
        self._just_closed = phase == "reasoning" and self._splitter.phase == "answer"
        if self._grammar is None or phase == "reasoning":
            return
        if self._splitter.phase == "undecided":
            self._fits_grammar = self._fits_grammar and self._grammar.try_advance(token)
        elif self._splitter.phase == "reasoning":
            self._grammar = self._grammar.copy()
        elif not (just_closed and self._vocabulary.newlines[token]):
            self._grammar.advance(token)

    def _out_of_budget(self) -> bool:
        if (budget := self._reasoning.budget) is None:
            return False
        # A character that spans tokens may finish.
        return self._spent >= budget + (_LONGEST_CHARACTER - 1) * self._detokenizer.inside_character
