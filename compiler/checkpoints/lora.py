"""Reading a PEFT adapter, and a checkpoint with one merged into it, a few rows at a time as they are read."""

import math
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from precast.compiler.checkpoints import is_hub_id
from precast.compiler.checkpoints.base import HEAD, Checkpoint, StoredTensor, plain_name, same_values, with_fields
from precast.compiler.checkpoints.generation import read_generation
from precast.compiler.checkpoints.repository import LocalFolder, Repository, read_json
from precast.compiler.checkpoints.safetensors import SafetensorsFile
from precast.compiler.checkpoints.tokenizer import SavedTokenizer
from precast.compiler.checkpoints.transformers import describe_unapplied
from precast.compiler.progress import SILENT, Progress
from precast.models.config import TOWER_MODULES
from precast.runtime.bundle.manifest import Text
from precast.runtime.errors import CompileError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EMBEDDING = "model.embed_tokens.weight"
MERGE_ELSEWHERE = "Merge it with PEFT's merge_and_unload(), and compile the result."

_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights` also change the base model, in ways that the adapter does not record."""

_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "embedding_down",
    "lora_embedding_B": "embedding_up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "base",
    "weight": "whole",
    "base_layer.bias": "bias",
    "bias": "bias",
}
_NAME = re.compile(rf"base_model\.model\.(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_VISION = re.compile(rf"\b({TOWER_MODULES})\.")


class Adapter:
    """Everything that can be checked without the base model is, before that is downloaded."""

    def __init__(self, source: str | os.PathLike[str], progress: Progress = SILENT) -> None:
        self.repository = repository = _open_repository(source, progress)
        if CONFIG not in repository.files:
            self.refuse(f"has no {CONFIG}. Give the folder that PEFT's save_pretrained() wrote.")
        if WEIGHTS not in repository.files:
            pickled = "only pickled weights, which can run code when they are read, and "
            found = pickled if "adapter_model.bin" in repository.files else ""
            self.refuse(f"has {found}no {WEIGHTS}. Save the adapter with PEFT's save_pretrained().")
        self.config = read_json(repository.fetch(CONFIG))
        changes = {name: self.config[name] for name in _UNSUPPORTED if self.config.get(name)}
        if self.config.get("peft_type") != "LORA":
            changes["peft_type"] = self.config.get("peft_type")
        if self.config.get("init_lora_weights") not in _PLAIN_STARTS:
            changes["init_lora_weights"] = self.config["init_lora_weights"]
        for name, value in changes.items():
            self.refuse(f"has the {name} {value!r:.80} in {CONFIG}, which is not supported. {MERGE_ELSEWHERE}")
        self.file = SafetensorsFile(repository.fetch(WEIGHTS))
        self.parts: dict[str, dict[str, str]] = {}
        """For each tensor of the model that changes, the names of the adapter's tensors by their roles."""
        self.scales: dict[str, float] = {}
        self.skipped = list(filter(_VISION.search, self.file.tensors))
        self.base_name = self.config.get("base_model_name_or_path") or "the model that it was trained on"
        for stored in self.file.tensors:
            if not _VISION.search(stored):
                self._add(stored)
        if not self.parts:
            self.refuse("changes no tensor of a text model.")

    def refuse(self, problem: str) -> NoReturn:
        raise CompileError(f"The adapter {self.repository.location} {problem}") from None

    def read_text(self, base_json: str) -> tuple[SavedTokenizer, Text, list[str]]:
        """Return the tokenizer and settings that lie beside it, which it was trained with, and notes on them."""
        saved = SavedTokenizer(self.repository, base_json)
        text, notes = read_generation(self.repository, {}, saved)
        return saved, text, saved.notes + notes

    def check_factors(self, name: str, shape: tuple[int, ...], model: str) -> None:
        """Refuse factors that do not fit a model's tensor."""
        parts = self.parts.get(name, {})
        found = {role: self.file.tensors[parts[role]].shape for role in parts.keys() - {"whole", "base"}}
        if not found:
            return
        rank = (found.get("down") or found.get("embedding_down") or (0,))[0]
        rows, columns = shape[0], shape[-1]
        linear = {"down": (rank, columns), "up": (rows, rank)}
        embedding = {"embedding_down": (rank, rows), "embedding_up": (columns, rank)}
        if len(shape) != 2 or found not in (linear, linear | {"magnitude": (rows,)}, embedding):
            shapes = " and ".join(str(list(found[role])) for role in sorted(found))
            self.refuse_mismatch(f"has factors of {shapes} for {name}, which is {list(shape)} in {model}")

    def factors(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the two matrices whose product, times its scale, is added to a tensor."""
        parts = {role: stored for role, stored in self.parts[name].items() if role.endswith(("up", "down"))}
        down, up = (self.file.read(parts[role]).astype(np.float64) for role in sorted(parts))
        return (up, down) if "up" in parts else (down.T, up.T)

    def refuse_mismatch(self, problem: str) -> NoReturn:
        self.refuse(f"{problem}. Use it with {self.base_name}.")

    def _add(self, stored: str) -> None:
        if (found := _NAME.fullmatch(stored)) is None:
            self.refuse(f"has the tensor {stored}, which is no part of LoRA. {MERGE_ELSEWHERE}")
        module, role = found[1], _ROLES[found[2]]
        name = f"{plain_name(module)}.{'bias' if role == 'bias' else 'weight'}"
        self.parts.setdefault(name, {})["whole" if role == "bias" else role] = stored
        if role.endswith("down"):
            rank, alpha = (
                self._setting(module, "r", "rank_pattern"),
                self._setting(module, "lora_alpha", "alpha_pattern"),
            )
            if self.file.tensors[stored].shape[:1] != (rank,) or not rank:
                self.refuse(f"has a {stored} that does not have the rank {rank:g} of its {CONFIG}. Copy both again.")
            self.scales[name] = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _setting(self, module: str, name: str, patterns: str) -> float:
        """The first pattern that matches the end of a module's name overrides the general value."""
        try:
            overrides = (self.config.get(patterns) or {}).items()
            matching = (value for pattern, value in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value = next(matching, self.config.get(name, 8))
        except (AttributeError, re.error):
            self.refuse(f"has a {patterns} in {CONFIG} that is not an object of patterns. Correct it.")
        if type(value) not in (int, float) or not abs(value) < 1e30:
            self.refuse(f"has the {name} {value!r:.80} in {CONFIG}. Make it a number.")
        return float(value)


def open_adapters(sources: Mapping[str, str | os.PathLike[str]], progress: Progress = SILENT) -> dict[str, Adapter]:
    for name in sources:
        if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable() and name == name.strip()):
            raise CompileError(f"{name!r:.80} cannot name an adapter. Use 1 to 200 printable characters.")
    return {name: Adapter(source, progress) for name, source in sources.items()}


def _open_repository(source: str | os.PathLike[str], progress: Progress) -> Repository:
    if is_hub_id(source):
        from precast.compiler.checkpoints.hub import open_repository

        return open_repository(str(source), None, progress)
    if not Path(source).is_dir():
        raise CompileError(f"There is no folder named '{source}'. Give a PEFT adapter's folder or hub id.")
    return LocalFolder(Path(source))


class MergedCheckpoint:
    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter
        self._factors: tuple[str, NDArray[np.float64], NDArray[np.float64]] | None = None
        self.name = f"{base.name}+{adapter.repository.name.rpartition('/')[2]}"
        self.config = base.config
        saved, text, notes = adapter.read_text(base.tokenizer_json)
        self.tokenizer_json, self.chat_template = saved.json, saved.chat_template or base.chat_template
        self.text = replace(
            base.text,
            stop_tokens=tuple(dict.fromkeys(base.text.stop_tokens + text.stop_tokens)),
            special_tokens=base.text.special_tokens | text.special_tokens,
            sampling_defaults=base.text.sampling_defaults | text.sampling_defaults,
            suppress_tokens=text.suppress_tokens or base.text.suppress_tokens,
        )
        self.notes = [note for note in base.notes if note != describe_unapplied(adapter.repository)]
        self.notes += notes
        if adapter.skipped:
            changes = f"The adapter also changes {adapter.skipped[0]}, so the bundle reads only text."
            self.notes.append(f"{changes} For images, merge it with PEFT's merge_and_unload(), and compile that.")
        self._unties = EMBEDDING in adapter.parts or HEAD in adapter.parts
        if self._unties:
            self._untie()

    def _untie(self) -> None:
        """An adapter changes the embedding and the head apart, and may bring rows for new tokens."""
        if self._adapter.config.get("ensure_weight_tying"):
            self._adapter.refuse(f"has ensure_weight_tying in {CONFIG}, which is not supported. {MERGE_ELSEWHERE}")
        fields: dict[str, Any] = {"tie_word_embeddings": False}
        if (stored := self._replacement(EMBEDDING)) and (shape := self._adapter.file.tensors[stored].shape):
            fields["vocab_size"] = shape[0]
        self.config = with_fields(self.config, fields)

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        tensors = {name: self._base.tensors[stored] for name, stored in self._stored_names.items()}
        for name in {*self._adapter.parts, *([HEAD] if self._replacement(HEAD) else [])}:
            if name not in tensors:
                self._adapter.refuse_mismatch(f"changes {name}, which {self._base.name} lacks")
            stored = self._replacement(name)
            shape = self._adapter.file.tensors[stored].shape if stored else tensors[name].shape
            self._adapter.check_factors(name, shape, self._base.name)
            # bfloat16 would round away much of what a small adapter adds.
            tensors[name] = StoredTensor(shape, "float32" if tensors[name].dtype == "float32" else "float16")
        return tensors

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        parts, file = self._adapter.parts.get(name, {}), self._adapter.file
        stored = self._replacement(name)
        values = file.read(stored, rows) if stored else self._base.read(self._stored_names[name], rows)
        if name not in self._adapter.scales:
            return values
        left, right = self._factors_of(name)
        merged = values.astype(np.float64) + self._adapter.scales[name] * (left[rows] @ right)
        if "magnitude" in parts:
            lengths = file.read(parts["magnitude"], rows).astype(np.float64)
            merged *= (lengths / np.maximum(np.linalg.norm(merged, axis=1), 1e-30))[:, None]
        return merged.astype(np.float32)

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        names = {plain_name(name): name for name in self._base.tensors}
        if self._unties and EMBEDDING in names:
            head, tied = names.get(HEAD), self._base.config.get("tie_word_embeddings")
            if head is None or (tied and same_values(self._base, head, names[EMBEDDING])):
                names[HEAD] = names[EMBEDDING]
        return names

    def _replacement(self, name: str) -> str | None:
        """Return the adapter's own copy of a tensor, if it has one. A tied head follows the embedding's base."""
        parts = self._adapter.parts.get(name, {})
        if own := parts.get("whole") or parts.get("base"):
            return own
        tied = name == HEAD and self._stored_names.get(HEAD) == self._stored_names.get(EMBEDDING)
        return self._adapter.parts.get(EMBEDDING, {}).get("base") if tied else None

    def _factors_of(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """They are kept while their tensor is read."""
        if self._factors is None or self._factors[0] != name:
            self._factors = (name, *self._adapter.factors(name))
        return self._factors[1:]
