"""The Python interface: text or messages in, text out."""

import contextlib
import dataclasses
import functools
import os
import queue
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.answers import Answer
from precast.runtime.chat.messages import read_message
from precast.runtime.chat.prompts import Chat, GenerationOptions, Job, Prompter, completion_job
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.engine.components import LoadedModel
from precast.runtime.engine.embedder import is_one_input
from precast.runtime.engine.step import Result
from precast.runtime.errors import GenerationError, RequestError
from precast.runtime.request import Logprob, TokenEvent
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
    """All that the model wrote, reasoning included."""
    content: str = ""
    """The answer alone: `text` without the reasoning and its markers."""
    reasoning: str = ""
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


class Stream(Iterator[str], contextlib.AbstractContextManager["Stream"]):
    """The text of an answer as it comes. Closing it, or dropping it, stops the work."""

    def __init__(self, model: "Model", job: Job) -> None:
        # Keeps the engine open for a caller who holds only the stream.
        self._model = model
        engine, (self._request,) = model._loaded.engine, job.requests
        engine.check(self._request)
        self._events = engine.generate_blocking(self._request)
        # The tokens are read both ways: as plain text, which says when to stop, and into parts.
        self._plain = Answer(dataclasses.replace(job, reasoning=None, tools=()), engine.tokenizer)
        self._parts = Answer(job, engine.tokenizer)

    def __next__(self) -> str:
        for event in self._events:
            if piece := self._read(event):
                return piece
        raise StopIteration

    @property
    def completion(self) -> Completion:
        """What has been read so far."""
        answer, request, reasoning = self._plain, self._request, self._parts.text("reasoning")
        return Completion(
            text=answer.text(),
            content=self._parts.text(),
            reasoning=reasoning.partition(answer.stop_string)[0] if answer.stop_string else reasoning,
            tokens=tuple(answer.tokens),
            finish_reason="stop" if answer.finish == "tool_calls" else answer.finish,
            seed=request.seed,
            prompt_tokens=len(request.prompt),
            cached_tokens=answer.cached_tokens,
            logprobs=None if request.logprobs is None else tuple(logprob for _, logprob in answer.logprobs),
            prompt_logprobs=answer.prompt_logprobs,
        )

    def close(self) -> None:
        self._events.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, event: TokenEvent) -> str:
        self._parts.read(event)
        deltas = self._plain.read(event)
        if self._plain.finish:
            self.close()
        return "".join(delta.text for delta in deltas)


class Model(contextlib.AbstractContextManager["Model"]):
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
        self._loaded = LoadedModel(Bundle.open(path), settings)
        weakref.finalize(self, self._loaded.close)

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
        return self._loaded.tokenize(prompt) if isinstance(prompt, str) else self._prompter.encode(_chat(prompt))

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[Completion]: ...
    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Unpack[Options]) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of such prompts runs as one batch."""
        if isinstance(prompt, str) or (len(prompt) and hasattr(prompt[0], "__index__")):
            return self._complete([self.stream(cast(Prompt, prompt), **options)])[0]
        return self._complete([self.stream(each, **options) for each in cast(Sequence[Prompt], prompt)])

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answer a list of messages, each with a `role` and a `content`."""
        return self._complete([self.stream_chat(messages, **options)])[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        if isinstance(prompt, Mapping):
            raise RequestError("A prompt is a text or a list of token ids. Give messages to `chat`.", "prompt")
        given = self.encode(prompt) if isinstance(prompt, str) else prompt
        # NumPy's integers become Python's. Anything else is left for the engine to refuse.
        ids = [int(token) if hasattr(token, "__index__") else token for token in given]
        return Stream(self, completion_job([ids], self._options(options)))

    def stream_chat(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        return Stream(self, self._prompter.job(_chat(messages), self._options(options)))

    def embed(self, inputs: Prompt | Sequence[Prompt]) -> NDArray[np.float32]:
        """Return an encoder's vector for a text or a list of token ids, or a row for each of a list of those."""
        embedder = self._loaded.embedder
        vectors = [embedder.embed(ids) for ids in list(embedder.prepare_all(inputs))]
        return vectors[0] if is_one_input(inputs) else np.array(vectors, np.float32).reshape(-1, embedder.dimensions)

    def close(self) -> None:
        """Stop the engine. Unfinished calls raise `GenerationError`."""
        self._loaded.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _prompter(self) -> Prompter:
        bundle = self._loaded.engine.bundle
        if bundle.chat_template is None:
            raise RequestError(f"{bundle.manifest.name} has no chat template. Give it plain text.", "messages")
        return Prompter(ChatTemplate(bundle.chat_template, bundle.manifest.text.special_tokens), self._loaded.tokenizer)

    def _options(self, options: Options) -> GenerationOptions:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"Unknown option {min(unknown)!r}. The options are: {', '.join(Options.__annotations__)}.")
        rest: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        defaults = self._loaded.engine.default_sampling
        sampling = {field.name: rest.pop(field.name) for field in dataclasses.fields(defaults) if field.name in rest}
        return GenerationOptions(sampling=dataclasses.replace(defaults, **sampling), **rest)

    def _complete(self, streams: list[Stream]) -> list[Completion]:
        results: queue.SimpleQueue[tuple[Stream, Result]] = queue.SimpleQueue()

        def submit(stream: Stream) -> Callable[[], None]:
            return self._loaded.engine.submit(stream._request, lambda result: results.put((stream, result)))

        with contextlib.ExitStack() as on_exit:
            unfinished = {stream: on_exit.callback(submit(stream)) for stream in streams}
            while unfinished:
                stream, result = results.get()
                if stream not in unfinished:
                    continue
                if isinstance(result, GenerationError):
                    raise result
                stream._read(result)
                if stream._plain.finish:
                    cancel = unfinished.pop(stream)
                    cancel()
        return [stream.completion for stream in streams]


def _chat(messages: Messages) -> Chat:
    return Chat(messages=[read_message(message) for message in messages])
