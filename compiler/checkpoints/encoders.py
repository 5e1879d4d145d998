"""Finding an encoder in a repository, and reading what sentence-transformers' files say about it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, get_args

from precast.compiler.checkpoints import encoder_root
from precast.compiler.checkpoints.repository import LocalFolder, Repository, holds, optional_json, read_text
from precast.compiler.checkpoints.transformers import INDEX, WHOLE
from precast.models.config import is_whole
from precast.runtime.bundle.manifest import Pooling
from precast.runtime.errors import CompileError

DEFAULT_CONTEXT = 512
MAX_CONTEXT = 8192
"""Attention keeps the scores of 16 queries on the stack, and a graph's own mask may be tokens by tokens."""

USUAL_FILES = ("model.onnx", "onnx/model.onnx")

# In the order in which sentence-transformers joins them.
_POOLING_FLAGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Recipe:
    """What a repository states about the step from tokens to one vector."""

    pooling: tuple[Pooling, ...] | None
    normalize: bool
    other_modules: tuple[str, ...]
    """Steps such as `Dense`, whose weights only the graph can bring."""


class EncoderRepository:
    def __init__(self, repository: Repository, file: str) -> None:
        self.repository, self.file = repository, file
        self.config = self._json("config.json")

    def tokenizer_json(self) -> str:
        if not holds(self.repository, "tokenizer.json"):
            self.refuse(
                "has no tokenizer.json for its ONNX file. Copy it from the original model, or write it with "
                "transformers' AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
        return read_text(self.repository.fetch("tokenizer.json"))

    def lowercases(self) -> bool:
        return self._json("sentence_bert_config.json").get("do_lower_case") == 1

    def context(self, counts_from_padding: bool) -> int:
        """RoBERTa and its kin number positions from one past the padding token, and so lose a few."""
        positions: Any
        padding: Any
        positions, padding = self.config.get("max_position_embeddings"), self.config.get("pad_token_id")
        if is_whole(positions):
            positions -= (padding if is_whole(padding) else 1) + 1 if counts_from_padding else 0
        else:
            # A tokenizer that has no limit saves 1e30.
            positions = self._json("tokenizer_config.json").get("model_max_length")
            positions = positions if is_whole(positions) and positions < 2**31 else DEFAULT_CONTEXT
        if positions < 2:
            self.refuse(f"has a context of {positions} tokens. Correct max_position_embeddings in config.json.")
        return int(min(positions, MAX_CONTEXT))

    def recipe(self) -> Recipe:
        if not holds(self.repository, "modules.json"):
            stated = holds(self.repository, "1_Pooling/config.json")
            return Recipe(self._pooling("1_Pooling") if stated else None, True, ())
        try:
            listed = json.loads(read_text(self.repository.fetch("modules.json")))
            folders = {module["type"].rpartition(".")[2]: str(module["path"]) for module in listed}
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            self.refuse("has a modules.json that is not a list of modules. Correct it, or fetch it again.")
        pooling = self._pooling(folders["Pooling"]) if "Pooling" in folders else None
        others = tuple(name for name in folders if name not in ("Transformer", "Pooling", "Normalize"))
        return Recipe(pooling, "Normalize" in folders, others)

    def refuse_decoder_config(self) -> None:
        if generates_text(self.config):
            self.refuse_decoder()

    def refuse_decoder(self) -> NoReturn:
        self.refuse(
            "is a decoder, and ONNX is read for text encoders only. "
            "Give the safetensors or GGUF model that it was exported from."
        )

    def refuse(self, problem: str) -> NoReturn:
        raise CompileError(f"{self.repository.location} {problem}") from None

    def _pooling(self, folder: str) -> tuple[Pooling, ...]:
        file = f"{folder}/config.json"
        if not re.fullmatch(r"\w[\w .-]*", folder) or not holds(self.repository, file):
            self.refuse(f"lacks {file}, which states its pooling. Download or copy that file too.")
        config = self._json(file)
        stated = config.get("pooling_mode") or [
            mode for flag, mode in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        modes = stated if isinstance(stated, list) else [stated]
        if not modes or any(mode not in get_args(Pooling) for mode in modes):
            self.refuse(f"states the pooling {stated!r} in {file}. Choose from {', '.join(get_args(Pooling))}.")
        return tuple(modes)

    def _json(self, file: str) -> dict[str, Any]:
        return optional_json(self.repository, file)


def architectures(config: dict[str, Any]) -> str:
    return str(config.get("architectures") or "")


def generates_text(config: dict[str, Any]) -> bool:
    return bool(re.search("ForCausalLM|LMHeadModel|ForConditionalGeneration", architectures(config)))


def encoder_file(path: Path) -> EncoderRepository:
    root = encoder_root(path)
    repository = LocalFolder(root)
    repository.location = str(path)
    return EncoderRepository(repository, path.absolute().relative_to(root).as_posix())


def find_encoder(repository: Repository) -> EncoderRepository | None:
    """Many decoders have an ONNX export beside their safetensors, which are then the ones to compile."""
    usual = [file for file in USUAL_FILES if holds(repository, file)]
    files = usual[:1] or sorted(file for file in repository.files if file.endswith(".onnx"))
    if not files:
        return None
    found = EncoderRepository(repository, files[0])
    if WHOLE in repository.files or INDEX in repository.files:
        if generates_text(found.config) or not architectures(found.config):
            return None
    elif generates_text(found.config):
        return found
    if len(files) > 1:
        found.refuse(f"has several ONNX files ({', '.join(files[:5])}). Give the path of the float32 one on disk.")
    return found
