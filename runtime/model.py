"""The Python interface: text or messages in, text out."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import queue
import re
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle import storage
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.hub_urls import is_hub_url, read_hub_url
from precast.runtime.bundle.on_demand import compile_into_cache
from precast.runtime.chat.images import ImageReader
from precast.runtime.chat.infill import Infiller
from precast.runtime.chat.prompts import Job, Prompter, completion_job
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.engine.components import LoadedModel
from precast.runtime.engine.encoder_inputs import Reading, is_one_input
from precast.runtime.engine.step import Result
from precast.runtime.errors import BundleError, CompileError, PrecastError, RequestError
from precast.runtime.options import (
    Messages,
    Options,
    given_options,
    read_chat,
    read_generation,
    read_ids,
    read_suffix,
    refuse_chat_options,
)
from precast.runtime.request import check_range
from precast.runtime.results import Completion, Ranked, Reader, Stream, rank
from precast.runtime.settings import EngineSettings

Prompt = str | Sequence[int]
Each = Sequence[Options] | None
"""Options for each item of a list, which override those of the call."""

_MOST_CHOICES = 2**16


class SourceError(CompileError, BundleError):
    """What `Model` was given is no bundle, and cannot be compiled into one."""


@dataclasses.dataclass(frozen=True)
class _Call:
    """The answers that one call asks for, prompt by prompt and choice by choice."""

    readers: list[Reader]
    is_list: bool
    n: int | None

    def blaming(self, at: int) -> contextlib.AbstractContextManager[None]:
        return _blaming(at // (self.n or 1) if self.is_list else None)

    def result(self) -> Any:
        flat, n = [reader.completion() for reader in self.readers], self.n
        by_prompt = flat if n is None else [flat[start : start + n] for start in range(0, len(flat), n)]
        return by_prompt if self.is_list else by_prompt[0]


class Model(contextlib.AbstractContextManager["Model"]):
    """A loaded model. Calls from several threads or tasks are batched together, and none changes another's answer."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        max_context: int | None = None,
        kv_cache_tokens: int | None = None,
        max_batch_tokens: int | None = None,
        max_image_tokens: int | None = None,
        cache_reuse: int = 0,
        speculation: bool = True,
        draft: str | os.PathLike[str] | None = None,
        mlock: bool = False,
        device: int | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_gb: float | None = None,
        trust_special_tokens: bool = False,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        settings = EngineSettings(
            threads=threads,
            max_context=max_context,
            kv_cache_tokens=kv_cache_tokens,
            max_batch_tokens=max_batch_tokens,
            max_image_tokens=max_image_tokens,
            cache_reuse=cache_reuse,
            speculation=speculation,
            draft=None if draft is None else Path(draft),
            mlock=mlock,
            device=device,
            prompt_cache=None if prompt_cache is None else Path(prompt_cache),
            prompt_cache_gb=prompt_cache_gb,
        )
        # Only now, so that a mistaken setting is refused before anything is downloaded.
        bundle = Bundle.open(_bundle_of(path, adapters))
        if draft is not None:
            settings = dataclasses.replace(settings, draft=_bundle_of(draft))
        self._trust_special_tokens, self._max_image_tokens = trust_special_tokens, max_image_tokens
        self._prompters: dict[str, Prompter] = {}
        """By template, since an adapter may bring its own."""
        self._loaded = LoadedModel(bundle, settings)
        weakref.finalize(self, self._loaded.close)

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its answer together, or of an encoder's input."""
        return self._loaded.context

    @property
    def can_chat(self) -> bool:
        return self._loaded.bundle.chat_template is not None

    @property
    def adapters(self) -> list[str]:
        """The names that the option `adapter` takes."""
        return [adapter.name for adapter in self._loaded.bundle.manifest.adapters]

    def describe(self) -> list[str]:
        """Say what was loaded and what was chosen, in a few lines for people to read."""
        return self._loaded.describe()

    def encode(self, prompt: str | Messages, **options: Unpack[Options]) -> list[int]:
        """Return the ids that `generate` or `embed` reads for a text, or `chat` for some messages and options."""
        given = given_options(options)
        if not isinstance(prompt, str):
            return self._prompter(given).encode(read_chat(prompt, given))
        refuse_chat_options(given)
        suffix = read_suffix(prompt, given)
        return self._infiller.encode(prompt, suffix) if suffix else self._loaded.tokenize(prompt)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Return the text of some token ids."""
        tokenizer, ids = self._loaded.tokenizer, read_ids(tokens, "tokens")
        for token in ids:
            check_range("tokens", token, 0, tokenizer.size - 1)
        return tokenizer.decode(ids, skip_special_tokens)

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], each: Each = None, *, n: None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...
    @overload
    def generate(self, prompt: Any, each: Each = None, *, n: int, **options: Unpack[Options]) -> list[Any]: ...
    def generate(self, prompt: Any, each: Each = None, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """Continue a text or a list of token ids. A list of such prompts runs as one batch.

        With `n`, a list of that many completions takes the place of each.
        """
        return self._complete(self._raw_call(prompt, each, n, options))

    @overload
    def chat(self, messages: Messages, *, n: None = None, **options: Unpack[Options]) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], each: Each = None, *, n: None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...
    @overload
    def chat(self, messages: Any, each: Each = None, *, n: int, **options: Unpack[Options]) -> list[Any]: ...
    def chat(self, messages: Any, each: Each = None, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """Answer a list of messages, each with a `role` and a `content`. A list of such lists runs as one batch."""
        return self._complete(self._chat_call(messages, each, n, options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        return self._stream(self._call(self._raw_job, prompt, False, None, None, options))

    def stream_chat(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        return self._stream(self._call(self._chat_job, messages, False, None, None, options))

    def embed(
        self,
        inputs: Prompt | Sequence[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool | int = False,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """Return an encoder's vector for a text or a list of token ids, or a row for each of a list of those.

        `truncate` cuts an input at the model's own length, or at a number of tokens. Otherwise a long one is refused.
        """
        embedder, reading = self._loaded.embedder(), Reading(prompt=prompt, prompt_name=prompt_name, truncate=truncate)
        embedder.check_dimensions(dimensions)
        rows = embedder.run(list(embedder.reader.texts(inputs, reading)), dimensions)
        return rows[0] if is_one_input(inputs) else rows

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool | int = False,
    ) -> list[Ranked]:
        """Return the index and a reranker's score of each document, or of the `top_n` best, best first."""
        reranker = self._loaded.embedder(scores=True)
        if top_n is not None:
            check_range("top_n", top_n, 1, 2**31 - 1)
        reading = Reading(prompt=prompt, prompt_name=prompt_name, truncate=truncate)
        return rank(reranker.run(list(reranker.reader.pairs(query, documents, reading))), top_n)

    @overload
    async def agenerate(self, prompt: Prompt, *, n: None = None, **options: Unpack[Options]) -> Completion: ...
    @overload
    async def agenerate(
        self, prompt: Any, each: Each = None, *, n: int | None = None, **options: Unpack[Options]
    ) -> list[Any]: ...
    async def agenerate(
        self, prompt: Any, each: Each = None, *, n: int | None = None, **options: Unpack[Options]
    ) -> Any:
        """`generate` for asyncio. Cancelling it stops the work."""
        return await self._acomplete(await asyncio.to_thread(self._raw_call, prompt, each, n, options))

    @overload
    async def achat(self, messages: Messages, *, n: None = None, **options: Unpack[Options]) -> Completion: ...
    @overload
    async def achat(
        self, messages: Any, each: Each = None, *, n: int | None = None, **options: Unpack[Options]
    ) -> list[Any]: ...
    async def achat(self, messages: Any, each: Each = None, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """`chat` for asyncio. Cancelling it stops the work."""
        return await self._acomplete(await asyncio.to_thread(self._chat_call, messages, each, n, options))

    async def aembed(self, inputs: Prompt | Sequence[Prompt], **options: Any) -> NDArray[np.float32]:
        """`embed` for asyncio."""
        return await asyncio.to_thread(self.embed, inputs, **options)

    async def arerank(self, query: str, documents: Sequence[str], **options: Any) -> list[Ranked]:
        """`rerank` for asyncio."""
        return await asyncio.to_thread(self.rerank, query, documents, **options)

    def close(self) -> None:
        """Stop the engine. Unfinished calls raise `GenerationError`."""
        self._loaded.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prompter(self, options: Mapping[str, Any]) -> Prompter:
        bundle, adapter = self._loaded.engine.bundle, options.get("adapter")
        text = (bundle.manifest.adapter(adapter).chat_template if adapter else None) or bundle.chat_template
        if text is None:
            raise RequestError(f"{bundle.manifest.name} has no chat template. Give it plain text.", "messages")
        if text not in self._prompters:
            template = ChatTemplate(text, bundle.manifest.text.special_tokens)
            images = ImageReader.of(bundle.manifest, self._loaded.tokenizer, self.context, self._max_image_tokens)
            self._prompters[text] = Prompter(template, self._loaded.tokenizer, self._trust_special_tokens, images)
        return self._prompters[text]

    @functools.cached_property
    def _infiller(self) -> Infiller:
        return Infiller(self._loaded.tokenizer, self._loaded.bundle.manifest.name)

    def _raw_call(self, prompt: Any, each: Each, n: int | None, options: Options) -> _Call:
        is_one = isinstance(prompt, str) or (len(prompt) and hasattr(prompt[0], "__index__"))
        return self._call(self._raw_job, prompt, not is_one, each, n, options)

    def _chat_call(self, messages: Any, each: Each, n: int | None, options: Options) -> _Call:
        items = list(messages)
        return self._call(self._chat_job, items, bool(items) and isinstance(items[0], list | tuple), each, n, options)

    def _raw_job(self, prompt: Prompt, options: dict[str, Any], n: int) -> Job:
        if isinstance(prompt, Mapping):
            raise RequestError("A prompt is a text or a list of token ids. Give messages to `chat`.", "prompt")
        refuse_chat_options(options)
        suffix = read_suffix(prompt, options) or ""
        ids = self.encode(prompt, suffix=suffix) if isinstance(prompt, str) else read_ids(prompt, "prompt")
        job_for = self._infiller.job if suffix else completion_job
        return job_for([ids], read_generation(options, self._loaded.engine.default_sampling, n))

    def _chat_job(self, messages: Messages, options: dict[str, Any], n: int) -> Job:
        generation = read_generation(options, self._loaded.engine.default_sampling, n)
        return self._prompter(options).job(read_chat(messages, options), generation)

    def _call(
        self,
        job_for: Callable[[Any, dict[str, Any], int], Job],
        given: Any,
        is_list: bool,
        each: Each,
        n: int | None,
        options: Options,
    ) -> _Call:
        """Check all that a call asks for, before any of it is started."""
        items, engine, shared = list(given) if is_list else [given], self._loaded.engine, given_options(options)
        if n is not None:
            check_range("n", n, 1, _MOST_CHOICES)
        if each is not None and (isinstance(each, Mapping) or len(each) != len(items)):
            raise RequestError(f"each must be a list of {len(items)} sets of options, one for each prompt.", "each")
        # The scheduler then takes the whole list for one client, and leaves places for other callers.
        call, readers = secrets.randbits(63), list[Reader]()
        for index, item in enumerate(items):
            with _blaming(index if is_list else None):
                job = job_for(item, given_options(shared, each[index] if each else {}), n or 1)
                engine.check(job.requests[0])
            job = dataclasses.replace(job, requests=[dataclasses.replace(one, call=call) for one in job.requests])
            readers += [Reader(job, engine.tokenizer, choice) for choice in range(n or 1)]
        return _Call(readers, is_list, n)

    def _stream(self, call: _Call) -> Stream:
        return Stream(self._loaded.engine, call.readers[0], self)

    def _complete(self, call: _Call) -> Any:
        results: queue.SimpleQueue[tuple[int, Result]] = queue.SimpleQueue()

        def submit(at: int) -> Callable[[], None]:
            with call.blaming(at):
                return self._loaded.engine.submit(call.readers[at].request, lambda result: results.put((at, result)))

        with contextlib.ExitStack() as on_exit:
            unfinished = {at: on_exit.callback(submit(at)) for at in range(len(call.readers))}
            while unfinished:
                at, result = results.get()
                if at not in unfinished:
                    continue
                if isinstance(result, PrecastError):
                    with call.blaming(at):
                        raise result
                call.readers[at].read(result)
                if call.readers[at].finished:
                    cancel = unfinished.pop(at)
                    cancel()
        return call.result()

    async def _acomplete(self, call: _Call) -> Any:
        async def read(at: int, reader: Reader) -> None:
            with call.blaming(at):
                async with Stream(self._loaded.engine, reader, self) as stream:
                    async for _ in stream:
                        pass

        try:
            async with asyncio.TaskGroup() as tasks:
                for at, reader in enumerate(call.readers):
                    tasks.create_task(read(at, reader))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return call.result()


@contextlib.contextmanager
def _blaming(index: int | None) -> Iterator[None]:
    """Have a refusal say which item of a list it is about."""
    try:
        yield
    except RequestError as error:
        if index is not None and error.index is None:
            error.index, error.args = index, (f"At index {index}: {error}",)
        raise


def _bundle_of(path: str | os.PathLike[str], adapters: Mapping[str, str | os.PathLike[str]] | None = None) -> Path:
    """Return a bundle's path, compiling a checkpoint or a model of the hub first. A bare word is never looked up."""
    may_be_on_hub = is_hub_url(path) or (isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", path))
    if not isinstance(adapters, Mapping | None):
        raise SourceError(f"adapters must be a dict from names to folders or hub ids, not {adapters!r:.80}.")
    # A `Path` is never an id of the hub.
    named = {
        name: each if isinstance(each, str) else str(Path(each).absolute()) for name, each in (adapters or {}).items()
    }
    if (storage.is_bundle(path) and not named) or not (os.path.lexists(path) or may_be_on_hub):
        return Path(path)
    try:
        source, revision = read_hub_url(path)
        return compile_into_cache(source, revision=revision, adapters=named)
    except CompileError as error:
        raise SourceError(str(error)) from None
