"""A GGUF file, or all the parts of a split one, as a checkpoint."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import StoredTensor
from precast.compiler.checkpoints.gguf.file import FLOAT_TYPES, Entry, GGUFFile
from precast.compiler.checkpoints.gguf.metadata import REMEDY, Metadata
from precast.compiler.checkpoints.gguf.names import list_names, model_name, part_names, projector_beside
from precast.compiler.checkpoints.gguf.projector import Projector
from precast.compiler.checkpoints.gguf.vocabulary import Vocabulary
from precast.compiler.checkpoints.gguf.weights import Entries, find_views
from precast.compiler.checkpoints.pairs import pair_template
from precast.compiler.checkpoints.tokenizer import join_templates
from precast.compiler.checkpoints.towers import SavedTower
from precast.models.config import ConfigError
from precast.models.encoders import ENCODER_FORMS, define_encoder
from precast.models.encoders.gguf import read_recipe
from precast.models.families import GGUF_FORMS, define
from precast.models.ops import Weight
from precast.models.recipe import Recipe
from precast.runtime.bundle.manifest import EncoderText, Text
from precast.runtime.errors import CompileError, RequestError
from precast.runtime.request import Sampling

FORMS = GGUF_FORMS | ENCODER_FORMS
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
_FILE_TYPES = {kind.value: kind.name.removeprefix("MOSTLY_") for kind in gguf.LlamaFileType if "Q" in kind.name}


class GGUFCheckpoint:
    def __init__(self, path: Path, name: str | None = None, projector: Callable[[], Path | None] | None = None) -> None:
        """`projector` fetches the mmproj file that comes with it, where that is not simply the one beside it."""
        self._projector = projector or (lambda: projector_beside(path))
        self.name = name or model_name(path.name).encode(errors="replace").decode()
        parts = _open_parts(path)
        self._metadata = metadata = parts[0].metadata
        architecture, entries = _architecture(metadata), Entries(_join(parts), metadata)
        self.notes: list[str] = []
        try:
            form = FORMS[architecture](architecture, metadata.section(architecture), entries)
            entries.require_layers(form)
            self.config = form.config()
            if recipe := read_recipe(form):
                self.config = recipe.added_to(self.config | ({} if form.causal else {"is_causal": False}))
                entries.pass_over("output.weight")
            weights = (define_encoder if recipe else define)(self.config).parts(Weight)
            self._views = find_views(weights, form, entries)
        except ConfigError as error:
            raise CompileError(f"Cannot compile {path}. {error}") from None
        self.tensors: Mapping[str, StoredTensor] = {name: view.stored for name, view in self._views.items()}
        self.quantization = self._quantization(metadata)
        """The file's own name for its mix of types, such as Q4_K_M. None if it holds only floats."""

        vocabulary = Vocabulary(metadata)
        if len(vocabulary) > (rows := self.config["vocab_size"]):
            metadata.refuse_file(f"has {len(vocabulary):,} tokens, and embeddings for only {rows:,}. {REMEDY}")
        self.tokenizer_json = vocabulary.tokenizer_json
        self.chat_template = None if recipe else self._read_template(metadata)
        self.text = Text(vocabulary.stop_tokens, vocabulary.special_tokens, _sampling_defaults(metadata))
        self.encoder_text = EncoderText()
        if recipe:
            self._read_encoder(metadata, recipe)

    def _read_template(self, metadata: Metadata) -> str | None:
        named = metadata.texts("tokenizer.chat_templates") if "tokenizer.chat_templates" in metadata else []
        keys = {"default": "tokenizer.chat_template"} | {name: f"tokenizer.chat_template.{name}" for name in named}
        templates = {name: text for name, key in keys.items() if (text := metadata.text(key, ""))}
        return join_templates(templates, self.notes)

    def _read_encoder(self, metadata: Metadata, recipe: Recipe) -> None:
        prompt = metadata.text("tokenizer.chat_template.rerank", "") if recipe.score else ""
        self.chat_template, self.encoder_text = (
            pair_template(prompt) if prompt else None,
            EncoderText(chat=bool(prompt)),
        )
        if self.config["model_type"] == "gemma3_text" and "dense_2.weight" not in self.tensors:
            self.notes.append(
                "The file has no dense layers, so its vectors are not those of sentence-transformers. "
                "llama.cpp's converter keeps them with --sentence-transformers-dense-modules."
            )

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Return some rows of a tensor: floats as they are stored, and blocks decoded to float32."""
        return self._views[name].read(rows)

    def tower(self, mmproj: Path | None = None) -> SavedTower | None:
        path = mmproj or self._projector()
        return Projector(path, self.config, self._metadata).saved() if path else None

    def stored_size(self, name: str) -> int:
        return self._views[name].size

    def _quantization(self, metadata: Metadata) -> str | None:
        sizes: Counter[str] = Counter()
        for view in self._views.values():
            if (kind := view.entry.type.name) not in FLOAT_TYPES:
                sizes[kind] += view.size
        declared = metadata.values.get("general.file_type")
        if sizes and type(declared) is int and declared in _FILE_TYPES:
            return _FILE_TYPES[declared]
        return max(sizes, key=sizes.__getitem__, default=None)


def _open_parts(path: Path) -> list[GGUFFile]:
    # The path is not resolved: in the hub's cache, the parts lie together only as links.
    paths = [path.with_name(name) for name in part_names(path.name)]
    if missing := [part for part in paths if not part.exists()]:
        if missing[0].is_symlink():
            raise CompileError(f"{missing[0]} is a link to {missing[0].readlink()}, which is missing. Get it again.")
        # Merging the parts may have left a whole file under the name of the first.
        if path.exists() and "split.count" not in (whole := GGUFFile(path)).metadata:
            return [whole]
        names = list_names([part.name for part in missing])
        raise CompileError(f"{path} is one of {len(paths)} parts, and its folder lacks {names}. Download or copy them.")
    parts = [GGUFFile(part) for part in paths]
    for number, part in enumerate(parts, 1):
        keys = part.metadata.section("split")
        place, count = keys.count("no", 0, least=0) + 1, keys.count("count", 1, least=0) or 1
        if (place, count) != (number, len(parts)):
            keys.refuse_file(
                f"is part {place} of {count} of a model, which its name does not say. "
                f"Keep the parts in one folder, with names that end as in -{place:05}-of-{count:05}.gguf."
            )
    return parts


def _join(parts: Sequence[GGUFFile]) -> dict[str, Entry]:
    entries = {name: entry for part in parts for name, entry in part.entries.items()}
    metadata, held = parts[0].metadata, sum(len(part.entries) for part in parts)
    if not entries:
        metadata.refuse_file("holds no weights. Give the file of a whole model.")
    if len(parts) > 1 and not len(entries) == held == metadata.count("split.tensors.count", held):
        metadata.refuse_file("and the parts beside it are not of one model. Download or copy them all again.")
    return entries


def _architecture(metadata: Metadata) -> str:
    kind = metadata.text("general.type", "model")
    if kind == "adapter":
        metadata.refuse_file(
            "is a LoRA adapter, not a whole model. Merge it into its base model with llama.cpp's llama-export-lora."
        )
    if kind == "imatrix":
        metadata.refuse_file("is an importance matrix, not a model. Give one of the GGUF files that came with it.")
    if "prism.hadamard.version" in metadata:
        metadata.refuse_file(
            "has weights under a Hadamard rotation, which is not supported. Choose another quantization."
        )
    architecture = metadata.text("general.architecture")
    if architecture not in FORMS:
        metadata.refuse_file(describe_unsupported(architecture))
    return architecture


def describe_unsupported(architecture: str) -> str:
    """Finish a sentence about a file of another architecture."""
    if architecture == "clip":
        return "is a vision projector, not a language model. Give the other GGUF file, and this one to --mmproj."
    return (
        f"has the architecture {architecture[:80]!r}, which is not supported. "
        f"Choose a model of one of these: {', '.join(FORMS)}."
    )


def _sampling_defaults(metadata: Metadata) -> dict[str, int | float]:
    keys = metadata.section("general.sampling")
    present = {name: key for name, key in _SAMPLING_KEYS.items() if key in keys}
    defaults: dict[str, Any] = {name: keys.number(key, zero=True) for name, key in present.items()}
    if "top_k" in keys:
        defaults["top_k"] = max(keys.count("top_k", least=-1), 0)
    try:
        Sampling(**defaults)
    except RequestError as error:
        metadata.refuse_file(f"has a value out of range under general.sampling. {error}")
    return defaults
