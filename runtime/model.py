"""The Python interface: text or messages in, text out."""

import contextlib
import dataclasses
import functools
import os
import queue
import secrets
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import TextStream
from precast.runtime.engine.embedder import Embedder, is_one_input
from precast.runtime.engine.engine import Engine
from precast.runtime.engine.step import Result
from precast.runtime.errors import GenerationError, RequestError
from precast.runtime.request import Logprob, Request, TokenEvent
from precast.runtime.settings import EngineSettings

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The keywords of every method that generates. A sampling option that is left out is the model's own."""

    max_tokens: int | None
    stop: str | Sequence[str]
    seed: int | None
    ignore_eos: bool
    logprobs: int | None
    score_prompt: bool
    cache_salt: str
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    xtc_probability: float
    xtc_threshold: float
    logit_bias: Mapping[int, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str
    tokens: tuple[int, ...]
    """Every token that was picked, a final stop token included."""
    finish_reason: Literal["stop", "length"] | None
    """None while a stream has not ended."""
    seed: int
    """Giving it again repeats the answer."""
    prompt_tokens: int
    cached_tokens: int
    logprobs: tuple[Logprob, ...] | None
    prompt_logprobs: tuple[Logprob, ...] | None
    """One for each token of the prompt but the first."""


class _Answer:
    """Gathers the events of one request."""

    def __init__(self, request: Request, text: TextStream) -> None:
        self.request = request
        self.finish: Literal["stop", "length"] | None = None
        self._text = text
        self._pieces: list[str] = []
        self._events: list[TokenEvent] = []

    def take(self, event: TokenEvent) -> str:
        self._events.append(event)
        piece = "" if event.token is None or event.finish == "stop" else self._text.push(event.token)
        if event.finish:
            piece += self._text.flush()
        self.finish = "stop" if self._text.stopped else event.finish
        self._pieces.append(piece)
        return piece

    def completion(self) -> Completion:
        request, events = self.request, self._events
        return Completion(
            text="".join(self._pieces),
            tokens=tuple(event.token for event in events if event.token is not None),
            finish_reason=self.finish,
            seed=request.seed,
            prompt_tokens=len(request.prompt),
            cached_tokens=events[0].cached_tokens if events else 0,
            logprobs=None if request.logprobs is None else tuple(event.logprob for event in events if event.logprob),
            prompt_logprobs=events[0].prompt_logprobs if events else None,
        )


class Stream(Iterator[str]):
    """The text of an answer as it comes. Closing it, or dropping it, stops the work."""

    def __init__(self, model: "Model", answer: _Answer) -> None:
        # Keeps the engine open for a caller who holds only the stream.
        self._model = model
        self._answer = answer
        self._events = model._engine.generate_blocking(answer.request)

    def __next__(self) -> str:
        for event in self._events:
            piece = self._answer.take(event)
            if self._answer.finish:
                self.close()
            if piece:
                return piece
        raise StopIteration

    @property
    def completion(self) -> Completion:
        """What has been read so far."""
        return self._answer.completion()

    def close(self) -> None:
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Model:
    """A loaded bundle. Calls from several threads are batched together, and none changes another's answer."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        max_context: int | None = None,
        kv_cache_tokens: int | None = None,
        max_batch_tokens: int | None = None,
        cache_reuse: int = 0,
        speculation: bool = True,
        draft: str | os.PathLike[str] | None = None,
        mlock: bool = False,
        device: int | None = None,
    ) -> None:
        settings = EngineSettings(
            threads=threads,
            max_context=max_context,
            kv_cache_tokens=kv_cache_tokens,
            max_batch_tokens=max_batch_tokens,
            cache_reuse=cache_reuse,
            speculation=speculation,
            draft=None if draft is None else Path(draft),
            mlock=mlock,
            device=device,
        )
        bundle = Bundle.open(path)
        self._loaded = Embedder(bundle, settings) if bundle.encoder else Engine(bundle, settings)
        weakref.finalize(self, self._loaded.close)

    @property
    def _engine(self) -> Engine:
        self._loaded.bundle.require_decoder()
        return cast(Engine, self._loaded)

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its answer together, or of an encoder's input."""
        return self._loaded.context

    @property
    def can_chat(self) -> bool:
        return self._loaded.bundle.chat_template is not None

    def describe(self) -> list[str]:
        """Say what was loaded and what was chosen, in a few lines for people to read."""
        return self._loaded.describe()

    def encode(self, prompt: str | Messages) -> list[int]:
        """Return the ids that `generate` or `embed` reads for a text, or `chat` for some messages."""
        if isinstance(prompt, str):
            loaded = self._loaded
            return loaded.tokenize(prompt) if isinstance(loaded, Embedder) else loaded.tokenizer.encode(prompt)
        return self._template.encode(self._engine.tokenizer, prompt)

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[Completion]: ...
    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Unpack[Options]) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of such prompts runs as one batch."""
        if isinstance(prompt, str) or (len(prompt) and hasattr(prompt[0], "__index__")):
            return self._complete([self._start(cast(Prompt, prompt), options)])[0]
        return self._complete([self._start(each, options) for each in cast(Sequence[Prompt], prompt)])

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answer a list of messages, each with a `role` and a `content`."""
        return self._complete([self._start_chat(messages, options)])[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        return Stream(self, self._start(prompt, options))

    def stream_chat(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        return Stream(self, self._start_chat(messages, options))

    def embed(self, inputs: Prompt | Sequence[Prompt]) -> NDArray[np.float32]:
        """Return an encoder's vector for a text or a list of token ids, or a row for each of a list of those."""
        embedder = self._loaded
        if not isinstance(embedder, Embedder):
            name = embedder.bundle.manifest.name
            raise RequestError(f"{name} generates text, and gives no embeddings. Load an ONNX encoder's bundle.")
        vectors = [embedder.embed(ids) for ids in list(embedder.prepare_all(inputs))]
        return vectors[0] if is_one_input(inputs) else np.array(vectors, np.float32).reshape(-1, embedder.dimensions)

    def close(self) -> None:
        """Stop the engine. Unfinished calls raise `GenerationError`."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        bundle = self._engine.bundle
        if bundle.chat_template is None:
            raise RequestError(f"{bundle.manifest.name} has no chat template. Give it plain text.", "messages")
        return ChatTemplate(bundle.chat_template, bundle.manifest.text.special_tokens)

    def _start_chat(self, messages: Messages, options: Options) -> _Answer:
        return self._start(self._template.encode(self._engine.tokenizer, messages), options, continues=False)

    def _start(self, prompt: Prompt, options: Options, *, continues: bool = True) -> _Answer:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"Unknown option {min(unknown)!r}. The options are: {', '.join(Options.__annotations__)}.")
        if isinstance(prompt, Mapping):
            raise RequestError("A prompt is a text or a list of token ids. Give messages to `chat`.", "prompt")
        rest: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        stop = rest.pop("stop", ())
        stop = list(stop) if isinstance(stop, list | tuple) else [stop]
        if not all(isinstance(each, str) for each in stop):
            raise RequestError("stop must be a string or a list of strings.", "stop")
        defaults = self._engine.default_sampling
        sampling = {field.name: rest.pop(field.name) for field in dataclasses.fields(defaults) if field.name in rest}
        ids = self.encode(prompt) if isinstance(prompt, str) else prompt
        request = Request(
            # NumPy's integers become Python's. Anything else is left for the engine to refuse.
            prompt=tuple(int(token) if hasattr(token, "__index__") else token for token in ids),
            sampling=dataclasses.replace(defaults, **sampling),
            **{"seed": secrets.randbits(63), **rest},
        )
        self._engine.check(request)
        return _Answer(request, TextStream(self._engine.tokenizer, stop, continues=continues))

    def _complete(self, answers: list[_Answer]) -> list[Completion]:
        results: queue.SimpleQueue[tuple[_Answer, Result]] = queue.SimpleQueue()

        def deliver(answer: _Answer, result: Result) -> None:
            results.put((answer, result))

        with contextlib.ExitStack() as on_exit:
            unfinished = {
                answer: on_exit.callback(self._engine.submit(answer.request, functools.partial(deliver, answer)))
                for answer in answers
            }
            while unfinished:
                answer, result = results.get()
                if answer not in unfinished:
                    continue
                if isinstance(result, GenerationError):
                    raise result
                answer.take(result)
                if answer.finish:
                    cancel = unfinished.pop(answer)
                    cancel()
        return [answer.completion() for answer in answers]
