"""From the engine's tokens to reasoning, text and tool calls: the one path that every caller reads."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from precast.runtime.chat.dialects.parsers import AnswerParser, ReasoningSplitter
from precast.runtime.chat.dialects.stream import Piece
from precast.runtime.chat.prompts import Job
from precast.runtime.chat.tokenizer import Detokenizer, Scanner, Tokenizer
from precast.runtime.request import Logprob, TokenEvent

Kind = Literal["reasoning", "text", "call"]
Finish = Literal["stop", "tool_calls", "length"]


@dataclass(slots=True)
class Block:
    """A run of one kind of output. A call's text is its arguments."""

    kind: Kind
    index: int
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Delta(NamedTuple):
    """The text that one token adds to a block, and whether that opens the block."""

    block: Block
    text: str
    opens: bool


class Answer:
    """The answer to one request of a job, as it grows."""

    def __init__(self, job: Job, tokenizer: Tokenizer, index: int = 0) -> None:
        self.index = index
        self.request = job.requests[index]
        self.blocks: list[Block] = []
        self.finish: Finish | None = None
        self.tokens: list[int] = []
        """Every token that was picked, a final stop token included."""
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.logprobs: list[tuple[int, Logprob]] = []
        self.prompt_logprobs: tuple[Logprob, ...] | None = None

        markers = list(job.stop)
        self._stop = Scanner(job.stop)
        self._reasoning = self._parser = None
        if job.reasoning:
            self._reasoning = ReasoningSplitter(job.reasoning)
            markers += [job.reasoning.opening, job.reasoning.closing]
        if layout := job.layout:
            self._parser = AnswerParser(layout, job.tools, only_at_start=job.has_schema)
            markers += layout.patterns() if job.tools else [*layout.text_openings, layout.text_closing]
        self._detokenizer = Detokenizer(tokenizer, continues=job.continues, shown=tokenizer.special_tokens(markers))
        self._ends_on_stop_token = False

    def read(self, event: TokenEvent) -> list[Delta]:
        """Take the next token, and return what it adds."""
        if not self.tokens:
            self.cached_tokens, self.prompt_logprobs = event.cached_tokens, event.prompt_logprobs
        text, last = "", event.finish is not None
        if event.token is not None:
            self.tokens.append(event.token)
            if event.logprob is not None:
                self.logprobs.append((event.token, event.logprob))
            if event.finish != "stop":
                text = self._detokenizer.push(event.token)
        deltas: list[Delta] = []
        for piece in self._divide(text + self._detokenizer.flush() if last else text, event.finish):
            self._add(piece, deltas)
        if last:
            self._append("text", self._stop.flush(), deltas)
        if self._stop.found is not None:
            self.finish = "stop"
        elif last:
            called = bool(self.blocks) and self.blocks[-1].kind == "call"
            self.finish = "tool_calls" if called and event.finish == "stop" else event.finish
        self._ends_on_stop_token = event.finish == "stop"
        return deltas

    def text(self, kind: Kind = "text") -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    @property
    def stop_string(self) -> str | None:
        return self._stop.found

    def visible_logprobs(self, start: int = 0) -> list[tuple[int, Logprob]]:
        """Return the logprobs from some token on, less a final stop token's."""
        return self.logprobs[start : len(self.logprobs) - self._ends_on_stop_token]

    def _divide(self, text: str, finish: str | None) -> Iterable[Piece]:
        last = finish is not None
        if self._reasoning:
            was_reasoning = self._reasoning.phase == "reasoning"
            thought, text = self._reasoning.push(text)
            self.reasoning_tokens += was_reasoning or self._reasoning.phase == "reasoning"
            if last:
                last_thought, last_text = self._reasoning.flush()
                thought, text = thought + last_thought, text + last_text
            yield Piece("reasoning", thought)
        if self._parser is None:
            yield Piece("text", text)
            return
        yield from self._parser.push(text)
        if last:
            yield from self._parser.flush(complete=finish == "stop")

    def _add(self, piece: Piece, deltas: list[Delta]) -> None:
        """Stop strings end only the text: they would cut reasoning short of an answer, and arguments short of JSON."""
        if self._stop.found is not None:
            return
        if piece.kind == "text" and len(self.tokens) <= self.request.min_tokens:
            self._append("text", piece.text, deltas)
        elif piece.kind == "text":
            self._append("text", self._stop.push(piece.text), deltas)
        elif piece.kind == "call":
            self._append("text", self._stop.flush(), deltas)
            self.blocks.append(Block("call", len(self.blocks), piece.text))
            deltas.append(Delta(self.blocks[-1], "", True))
        else:
            self._append("call" if piece.kind == "arguments" else "reasoning", piece.text, deltas)

    def _append(self, kind: Kind, text: str, deltas: list[Delta]) -> None:
        if not text:
            return
        if opens := not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, len(self.blocks)))
        self.blocks[-1].parts.append(text)
        deltas.append(Delta(self.blocks[-1], text, opens))
