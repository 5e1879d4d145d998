"""Fill-in-the-middle: the prompt from which a code model writes what lies between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from precast.runtime.chat.prompts import GenerationOptions, Job, completion_job
from precast.runtime.chat.tokenizer import PartsEncoder, Tokenizer
from precast.runtime.errors import RequestError

_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
"""The tokens that come before the prefix, the suffix and the middle."""
_REPOSITORY = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>", "<repo_name>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|plamo:file_separator|>")
_ENDS = (
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "▁<EOT>", "<EOT>"),
)
"""What ends a middle in training, which a chat model's own stop tokens often leave out."""


class SourceFile(NamedTuple):
    name: str
    text: str


def can_infill(tokenizer: Tokenizer) -> bool:
    return _spelling_of(tokenizer) is not None


def _spelling_of(tokenizer: Tokenizer) -> tuple[str, str, str] | None:
    return next(filter(set(tokenizer.added.values()).issuperset, _SPELLINGS), None)


class Infiller:
    """Writes one model's fill-in-the-middle prompts, in which code is always text. It may be shared between threads."""

    def __init__(self, tokenizer: Tokenizer, model_name: str) -> None:
        ids = {name: token for token, name in tokenizer.added.items()}
        if (spelling := _spelling_of(tokenizer)) is None:
            raise RequestError(
                f"{model_name} has no fill-in-the-middle tokens, such as <|fim_prefix|>, so it cannot take a suffix. "
                "Use a code model, or complete the prefix alone.",
                "suffix",
            )
        self._prefix, self._suffix, self._middle = (ids[name] for name in spelling)
        self._repository = next((ids[name] for name in _REPOSITORY if name in ids), None)
        self._file = next((ids[name] for name in _FILE if name in ids), None)
        self._stops = tuple(ids[name] for name in (*spelling, *_REPOSITORY, *_FILE, *_ENDS) if name in ids)
        self._encode = PartsEncoder(tokenizer, tokenizer.special.union(self._stops)).encode
        first = tokenizer.encode("")[:1]
        self._bos = first if first == tokenizer.encode("a")[:1] else []

    def encode(self, prefix: str, suffix: str, add_bos: bool = True) -> list[int]:
        return self._bos * add_bos + self._encode([self._prefix, prefix, self._suffix, suffix, self._middle])

    def encode_among(self, files: Sequence[SourceFile], prefix: str, suffix: str, room: int) -> tuple[list[int], int]:
        """Return a prompt that begins with as many of the last `files` as fit in `room` tokens, and their count.

        The layout is Qwen2.5-Coder's (arXiv:2409.12186). A model with no token between files gets a blank line.
        """
        own = self.encode(prefix, suffix, add_bos=False)
        head = [] if self._repository is None or self._file is None else self._encode([self._repository, "project\n"])
        label = [] if self._file is None else self._encode([self._file, "current\n"])
        room -= len(self._bos) + len(head) + len(label) + len(own)
        kept: list[list[int]] = []
        for name, text in reversed(files):
            ids = self._encode([f"{text}\n\n"] if self._file is None else [self._file, f"{name}\n{text}"])
            if (room := room - len(ids)) < 0:
                break
            kept.append(ids)
        others = [*head, *(token for ids in reversed(kept) for token in ids), *label] if kept else []
        return self._bos + others + own, len(kept)

    def job(self, prompts: Sequence[Sequence[int]], options: GenerationOptions) -> Job:
        """Return the job that writes the middles."""
        stops = options.stop_token_ids + (() if options.ignore_eos else self._stops)
        return completion_job(prompts, replace(options, stop_token_ids=stops))
