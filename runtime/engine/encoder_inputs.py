"""From texts, or a query and its documents, to an encoder's checked inputs, as sentence-transformers makes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.control_tokens import PromptEncoder
from precast.runtime.chat.messages import Message, Text
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import InputLengthError, RequestError
from precast.runtime.request import check_range

_FIRST_CHARACTERS = 2**14
"""Of a text that will be cut, no more is tokenized than this, or four times as much while that is too little."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a request wants its texts read."""

    prompt: str | None = None
    prompt_name: str | None = None
    truncate: bool | int = False
    """True cuts an input at the model's own length, and a number at that many tokens."""
    document_tokens: int | None = None
    """Cuts each document of a reranker by itself."""


class Input(NamedTuple):
    ids: list[int]
    types: Sequence[int] = ()
    """Empty where all are 0."""
    unpooled: int = 0
    """How many of the first tokens pooling leaves out."""


def is_one_input(given: str | Sequence[Any]) -> bool:
    return isinstance(given, str) or bool(len(given) and isinstance(given[0], int | np.integer))


class InputReader:
    def __init__(self, bundle: Bundle, tokenizer: Tokenizer, context: int) -> None:
        self._bundle, self._tokenizer, self._context = bundle, tokenizer, context
        self._encoder = bundle.manifest.text_encoder
        self._text = self._encoder.text

    def tokenize(self, text: str, marks: bool = True) -> list[int]:
        return self._tokenizer.encode(self._cased(text), marks)

    def texts(self, given: str | Sequence[Any], reading: Reading) -> Iterator[Input]:
        """Yield one input, or each in a list, or raise `RequestError`."""
        prompt, limit, unpooled = self._prompt(reading), self._limit(reading), 0
        if prompt and not self._text.pools_prompt and not self._text.chat:
            marked = self.tokenize(prompt)
            unpooled = len(marked) - bool(self._tokenizer.special.intersection(marked[-1:]))
        labelled = [("The input", given)] if is_one_input(given) else ((f"Input {n}", x) for n, x in enumerate(given))
        for label, each in labelled:
            if not isinstance(each, str):
                ids = self._cut(self._own_ids(each, label, prompt), limit, *self._marks)
            elif self._text.chat:
                ids = self._chat(prompt, {"user": each}, limit)
            else:
                ids = self._cut(self.tokenize(self._enough(prompt + each, limit)), limit, *self._marks)
            yield Input(self._checked(ids, label, "input"), unpooled=min(unpooled, len(ids) - 1))

    def pairs(self, query: str, documents: Sequence[str], reading: Reading) -> Iterator[Input]:
        """Yield the query with each document, or raise `RequestError`."""
        if not isinstance(query, str):
            raise RequestError(f"The query is {query!r:.40}, which is not a text.", "query")
        if isinstance(documents, str):
            raise RequestError("documents is one text. Give a list of them.", "documents")
        prompt, limit, most = self._prompt(reading), self._limit(reading), reading.document_tokens
        if most is not None:
            check_range("max_tokens_per_doc", most, 1, 2**31 - 1)
        asked = [] if self._text.chat else self.tokenize(self._enough(prompt + query, limit), marks=False)
        for number, document in enumerate(documents):
            if not isinstance(document, str):
                raise RequestError(f"Document {number} is {document!r:.40}, which is not a text.", "documents")
            if self._text.chat:
                found = Input(self._chat(prompt, {"query": query, "document": self._shortened(document, most)}, limit))
            else:
                ids = self.tokenize(self._enough(document, most or limit), marks=False)
                found = self._pair(asked, self._kept(ids, most or len(ids)), limit)
            self._checked(found.ids, f"Document {number}, with the query,", "documents")
            yield found

    def _prompt(self, reading: Reading) -> str:
        name, prompts = reading.prompt_name, self._text.prompts
        if name is not None and reading.prompt is not None:
            raise RequestError("Give either prompt or prompt_name.", "prompt_name")
        if name is not None and not (isinstance(name, str) and name in prompts):
            known = f"Choose one of {', '.join(prompts)}, or give" if prompts else "Give"
            raise RequestError(
                f"The model has no prompt named {name!r:.40}. {known} its text as prompt.", "prompt_name"
            )
        if not isinstance(reading.prompt, str | None):
            raise RequestError(f"prompt is {reading.prompt!r:.40}, which is not a text.", "prompt")
        return (reading.prompt or "") if name is None else prompts[name]

    def _limit(self, reading: Reading) -> int | None:
        if isinstance(reading.truncate, bool | np.bool_):
            return min(self._text.max_tokens or self._context, self._context) if reading.truncate else None
        check_range("truncate", reading.truncate, 1, self._context)
        return reading.truncate

    def _cased(self, text: str) -> str:
        return text.lower() if self._encoder.lowercase else text

    def _kept(self, ids: Any, count: int) -> Any:
        return ids[max(len(ids) - count, 0) :] if self._text.cuts_start else ids[:count]

    def _enough(self, text: str, limit: int | None) -> str:
        """Drop text that lies so far past a limit that it changes no token within."""
        size = _FIRST_CHARACTERS
        while limit and size < len(text):
            if len(self.tokenize(part := self._kept(text, size), marks=False)) > 2 * limit + 128:
                return str(part)
            size *= 4
        return text

    def _shortened(self, text: str, limit: int | None) -> str:
        if limit is None or len(ids := self.tokenize(self._enough(text, limit), marks=False)) <= limit:
            return text
        return self._tokenizer.decode(self._kept(ids, limit), skip_special_tokens=False)

    def _cut(self, ids: list[int], limit: int | None, opening: int, closing: int) -> list[int]:
        """Keep some tokens at each end, whatever is cut between them."""
        if limit is None or len(ids) <= limit:
            return ids
        end = len(ids) - closing
        return [*ids[:opening], *self._kept(ids[opening:end], _room(limit, opening + closing)), *ids[end:]]

    @cached_property
    def _marks(self) -> tuple[int, int]:
        """How many tokens open every text, and how many close it."""
        marked, plain = self.tokenize("a"), self.tokenize("a", marks=False)
        opening = _find(plain, marked, 0)
        return opening, len(marked) - opening - len(plain)

    @cached_property
    def _frame(self) -> tuple[list[tuple[list[int], list[int]]], list[int]]:
        """The ids and types before, between and after a pair of texts, and the type of each text."""
        (ids, types), plain = self._tokenizer.encode_pair("a", "a"), self.tokenize("a", marks=False)
        types = [min(each, max(self._encoder.token_types - 1, 0)) for each in types]
        first = _find(plain, ids, 0)
        second = _find(plain, ids, first + len(plain))
        runs = slice(first), slice(first + len(plain), second), slice(second + len(plain), None)
        return [(ids[run], types[run]) for run in runs], [types[first], types[second]]

    def _pair(self, first: list[int], second: list[int], limit: int | None) -> Input:
        """The longer text is cut first."""
        (opening, between, closing), kinds = self._frame
        texts, marks = [first, second], len(opening[0] + between[0] + closing[0])
        if limit and len(first) + len(second) + marks > limit:
            room = _room(limit, marks)
            shorter = min(len(first), len(second), room // 2)
            counts = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
            texts = list(map(self._kept, texts, counts))
        query, document = ((ids, [kind] * len(ids)) for ids, kind in zip(texts, kinds, strict=True))
        runs = opening, query, between, document, closing
        return Input([each for ids, _ in runs for each in ids], [each for _, types in runs for each in types])

    @cached_property
    def _template(self) -> tuple[ChatTemplate, PromptEncoder]:
        template = ChatTemplate(self._bundle.chat_template or "", self._bundle.manifest.text.special_tokens)
        roles = ("query", "document") if self._encoder.scores else ("user",)
        sample = self._render(template, [Message(role, (Text("a"),)) for role in roles])
        return template, PromptEncoder(template, self._tokenizer, written=[sample])

    def _render(self, template: ChatTemplate, messages: Sequence[Message]) -> str:
        variables = self._text.chat_variables
        opens_answer = bool(variables.get("add_generation_prompt"))
        return template.render(messages, add_generation_prompt=opens_answer, variables=variables)

    def _chat(self, prompt: str, texts: dict[str, str], limit: int | None) -> list[int]:
        """A cut keeps what the template writes after the last text, since that is where the model answers."""
        template, encoder = self._template

        def encode(texts: dict[str, str]) -> tuple[str, list[int]]:
            texts = ({"system": prompt} if prompt else {}) | texts
            messages = [Message(role, (Text(self._cased(self._enough(text, limit))),)) for role, text in texts.items()]
            return encoder.encode(lambda messages, *_: self._render(template, messages), messages, (), {})

        written, ids = encode(texts)
        if self._cased(prompt).strip() not in written:
            raise RequestError("This model's template has no place for a prompt. Leave it out.", "prompt")
        if limit is None or len(ids) <= limit:
            return ids
        one, other = (encode(dict.fromkeys(texts, text))[1][::-1] for text in "ab")
        closing = next((at for at, (x, y) in enumerate(zip(one, other, strict=False)) if x != y), 0)
        return self._cut(ids, limit, 0, closing)

    def _own_ids(self, given: object, label: str, prompt: str) -> list[int]:
        """The ids of another tokenizer would be embedded as some other text. They lack this one's marks."""
        if not isinstance(given, list | tuple | np.ndarray):
            raise RequestError(f"{label} is {given!r:.40}, which is neither a text nor a list of token ids.", "input")
        if prompt:
            raise RequestError(f"{label} is a list of token ids, and a prompt is added only to a text.", "input")
        ids, marks = list(given), [] if self._text.chat else self._tokenizer.encode("")
        if ids and not all(mark in (ids[0], ids[-1]) for mark in marks[:1] + marks[-1:]):
            raise RequestError(
                f"{label} is a list of token ids that lacks this model's opening and closing ids, {marks}, so it "
                "seems to come from another tokenizer. Send text. In LangChain, set check_embedding_ctx_length=False.",
                "input",
            )
        return ids

    def _checked(self, ids: list[int], label: str, field: str) -> list[int]:
        if not ids:
            raise RequestError(f"{label} is empty. It needs at least one token.", field)
        if len(ids) > self._context:
            raise InputLengthError(len(ids), self._context, label, field)
        vocabulary = self._encoder.vocab_size
        for token in ids:
            if not (isinstance(token, int | np.integer) and 0 <= token < vocabulary):
                raise RequestError(
                    f"{label} holds {token!r:.40}, but this model's token ids run from 0 to {vocabulary - 1}.", field
                )
        return ids


def _room(limit: int, marks: int) -> int:
    if limit <= marks:
        raise RequestError(f"A cut to {limit} tokens leaves no text beside the model's own {marks}.", "truncate")
    return limit - marks


def _find(part: list[int], whole: list[int], start: int) -> int:
    return next((at for at in range(start, len(whole)) if whole[at : at + len(part)] == part), start)
