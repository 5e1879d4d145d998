"""Turns a `Constraint` into the tokens that may come next, with llguidance."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import llguidance
import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.dialects.parsers import ReasoningSplitter
from precast.runtime.chat.tokenizer import Detokenizer, Tokenizer
from precast.runtime.errors import GenerationError, RequestError
from precast.runtime.request import Constraint, Reasoning
from precast.runtime.sampling.sampler import Guide

Mask = NDArray[np.bool_]

_LONGEST_CHARACTER = 4
_LONGEST_MESSAGE = 600
_TRIAL_TOKENS = 4
_STACK_PER_CHARACTER = 2048
"""Bytes. The densest chains tried took 1,700 of stack and heap together. Only what is used costs memory."""

_stack_size_lock = threading.Lock()


class Guides:
    """Builds guides for one model, from any thread."""

    def __init__(self, bundle: Bundle, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = bundle.manifest.text.stop_tokens
        self._lock = threading.Lock()
        self._vocabulary: _Vocabulary | None = None

    def start(self, constraint: Constraint, generated: Sequence[int] = ()) -> Guide | None:
        """Return a guide for an answer that begins with `generated`. A grammar that cannot be enforced is refused."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = _Vocabulary(self._tokenizer, self._stop_tokens)
        grammar = None if constraint.grammar is None else _compile(self._vocabulary, constraint.grammar)
        guide: Guide | None = grammar
        if constraint.reasoning is not None:
            guide = _ReasoningGuide(self._vocabulary, constraint.reasoning, grammar)
        if guide is None:
            return None
        try:
            for token in generated:
                guide.advance(token)
        except GenerationError as error:
            raise RequestError(f"The answer so far does not fit its constraint. {error}") from None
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
        special = self.tokenizer.special_token(marker)
        return self(marker.encode())[0] if special is None else special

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


def _compile(vocabulary: _Vocabulary, grammar: str) -> "_GrammarGuide":
    """Compile on a thread with a stack to match the grammar.

    llguidance recurses once for each rule or `$ref` of a chain, and running out of stack would end the process.
    """
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(2**20 * (8 + len(grammar) * _STACK_PER_CHARACTER // 2**20))
            try:
                compiled = thread.submit(
                    llguidance.LLMatcher,
                    vocabulary.trie,
                    llguidance.LLMatcher.grammar_from_lark(grammar),
                    log_level=0,
                    limits=llguidance.LLParserLimits(verbose_errors=False),
                )
            finally:
                threading.stack_size(usual)
        guide = _GrammarGuide(compiled.result(), len(vocabulary.tokens))
    # Some grammars prove too costly, or match nothing, only in use. Where no choice is left, that can be found now.
    trial = guide.copy()
    try:
        for _ in range(_TRIAL_TOKENS):
            if len(allowed := np.flatnonzero(trial.allowed())) != 1:
                break
            trial.advance(int(allowed[0]))
    except GenerationError as error:
        raise RequestError(str(error)) from None
    return guide


class _GrammarGuide:
    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def copy(self) -> "_GrammarGuide":
        return _GrammarGuide(self._matcher.deep_copy(), self._size)

    def allowed(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise self._failure()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()

    def try_advance(self, token: int) -> bool:
        return self._matcher.try_consume_tokens([token]) == 1

    def _failure(self) -> GenerationError:
        # llguidance quotes the offending line of the grammar, which may be a whole schema.
        cause = self._matcher.get_error().strip().partition("\n")[0][:_LONGEST_MESSAGE]
        cause = "nothing can come next" if cause.startswith("NoExtension") else cause
        return GenerationError(f"The schema, regex or grammar cannot be enforced: {cause}")


class _ReasoningGuide:
    """Leaves reasoning free until its budget is spent, and holds the grammar back until the answer begins."""

    def __init__(self, vocabulary: _Vocabulary, reasoning: Reasoning, grammar: _GrammarGuide | None) -> None:
        self._vocabulary = vocabulary
        self._reasoning = reasoning
        self._grammar = grammar
        self._unused_grammar = grammar.copy() if grammar else None
        self._splitter = ReasoningSplitter(reasoning)
        markers = vocabulary.tokenizer.special_tokens((reasoning.opening, reasoning.closing))
        self._detokenizer = Detokenizer(vocabulary.tokenizer, shown=markers)
        self._spent = 0
        self._fits_grammar = True
        """Whether the tokens that may yet turn out to be the opening could also be the start of the answer."""
        self._just_closed = False
        if grammar is not None:
            # Made now, away from the engine's thread.
            vocabulary.newlines  # noqa: B018
            for length in range(len(reasoning.closing)):
                vocabulary.inside_reasoning(reasoning.closing, reasoning.closing[:length])

    def allowed(self) -> Mask | None:
        vocabulary, phase, so_far = self._vocabulary, self._splitter.phase, self._splitter.marker_so_far
        if phase == "reasoning" and self._out_of_budget():
            return vocabulary.only([vocabulary.first_token(self._reasoning.closing.removeprefix(so_far))])
        if self._grammar is None:
            return None
        if phase == "reasoning":
            return vocabulary.inside_reasoning(self._reasoning.closing, so_far)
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
            self._grammar = self._unused_grammar
        elif not (just_closed and self._vocabulary.newlines[token]):
            self._grammar.advance(token)

    def _out_of_budget(self) -> bool:
        if (budget := self._reasoning.budget) is None:
            return False
        # A character that spans tokens may finish.
        return self._spent >= budget + (_LONGEST_CHARACTER - 1) * self._detokenizer.inside_character
