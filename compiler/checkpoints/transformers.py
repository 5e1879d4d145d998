"""A model as transformers saves it: JSON files beside safetensors. No code that comes with it is ever run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import NDArray

from precast.compiler.checkpoints import generation
from precast.compiler.checkpoints.base import HEAD, Offer, StoredTensor, plain_name
from precast.compiler.checkpoints.gguf.names import describe_choices, list_names
from precast.compiler.checkpoints.quantized import mlx
from precast.compiler.checkpoints.quantized.layouts import Layouts
from precast.compiler.checkpoints.quantized.schemes import Scheme, read_scheme
from precast.compiler.checkpoints.repository import (
    LocalFolder,
    Repository,
    describe_foreign_weights,
    optional_json,
    refusal,
)
from precast.compiler.checkpoints.safetensors import SafetensorsFile
from precast.compiler.checkpoints.tokenizer import SavedTokenizer
from precast.compiler.checkpoints.towers import SavedTower, tower_beside_text
from precast.models.config import ConfigError
from precast.runtime.errors import CompileError

if TYPE_CHECKING:
    from precast.models.families import Survey

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
READ_HERE = ("quantization_config", "compression_config", "quantization", "transformers_weights")


class Description:
    """What config.json says of a model, with no need for its tokenizer or weights."""

    def __init__(self, repository: Repository, config: dict[str, Any]) -> None:
        # This takes a second to import, which a mistyped name or an encoder should not wait for.
        from precast.models.families import survey

        try:
            self.survey: Survey = survey(config)
        except ConfigError as error:
            raise CompileError(f"Cannot compile {repository.name}. {error}") from None
        self.scheme = read_scheme(repository, config)
        elsewhere = generation.FIELDS.union(READ_HERE)
        unread = [path for path in self.survey.unread_fields if path.removeprefix("text_config.") not in elsewhere]
        self.notes = [f"These fields of config.json are not read: {list_names(unread, 40)}."] if unread else []
        if self.scheme and self.scheme.narrows_activations:
            self.notes.append("Only its weights' quantization is followed, and none of activations or the KV cache.")


class Safetensors(ABC):
    """A repository's tokenizer and weights."""

    def __init__(self, repository: Repository, scheme: Scheme | None) -> None:
        self._repository, self.name, self.scheme = repository, repository.name, scheme
        self._weights_file = _find_weights(repository)
        if "tokenizer.json" not in repository.files:
            self._refuse(
                "has no tokenizer.json. Copy it from the base model, or write it with "
                "transformers' AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
            )
        self.tokenizer = SavedTokenizer(repository)
        self.tokenizer_json, self.chat_template = self.tokenizer.json, self.tokenizer.chat_template

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        return {name: offer.stored for name, offer in self._offers.items()}

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._offers[name].read(rows)

    @cached_property
    def _offers(self) -> dict[str, Offer]:
        if self.scheme:
            return self._renamed(Layouts(self._homes, self.scheme, self.name).offers())
        return self._renamed({name: file.offer(name) for name, file in self._homes.items()})

    @abstractmethod
    def _renamed(self, offers: dict[str, Offer]) -> dict[str, Offer]:
        """Return the stored tensors under the model's names."""

    @cached_property
    def _homes(self) -> dict[str, SafetensorsFile]:
        """The file of each tensor. Fetched late, so that a model that cannot compile is not downloaded."""
        file = self._weights_file
        if file.endswith(".safetensors"):
            whole = SafetensorsFile(self._repository.fetch(file))
            return dict.fromkeys(whole.tensors, whole)

        index = optional_json(self._repository, file).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
            self._refuse(f"has no valid weight_map in {file}. Download or copy that file again.")
        names = sorted(set(index.values()))
        if missing := [name for name in names if name not in self._repository.files]:
            self._refuse(f"lacks {', '.join(missing)}, which {file} lists. Download or copy what is missing.")
        shards = {name: SafetensorsFile(self._repository.fetch(name)) for name in names}
        for tensor, shard in index.items():
            if tensor not in shards[shard].tensors:
                self._refuse(f"has no {tensor} in {shard}, where {file} puts it. Download or copy the model again.")
        # transformers reads each shard whole, whatever the index leaves out.
        held = {tensor: shard for shard in shards.values() for tensor in shard.tensors}
        return held | {tensor: shards[shard] for tensor, shard in index.items()}

    def _refuse(self, problem: str) -> NoReturn:
        raise refusal(self._repository, problem) from None


class TransformersCheckpoint(Safetensors):
    def __init__(self, repository: Repository) -> None:
        """Of several causes for a refusal, the one that no other file could mend comes first."""
        refuse_other_things(repository)
        self.config = optional_json(repository, "config.json")
        self.description = Description(repository, self.config)
        super().__init__(repository, self.description.scheme)
        self.text, notes = generation.read_generation(repository, self.config, self.tokenizer)
        self.notes = self.description.notes + self.tokenizer.notes + notes
        if "adapter_config.json" in repository.files:
            self.notes.append(describe_unapplied(repository))

    def tower(self) -> SavedTower | None:
        return tower_beside_text(self._repository, self.config, self)

    def _renamed(self, offers: dict[str, Offer]) -> dict[str, Offer]:
        model = self.description.survey.model
        offers = mlx.restore(offers, self.config["model_type"])
        # Of two tied matrices, some tools save only the head.
        plain = {plain_name(name): name for name in offers}
        if model.config.tied_head and HEAD in plain and model.embedding.name not in plain:
            offers[model.embedding.name] = offers.pop(plain[HEAD])
        return offers


def refuse_other_things(repository: Repository) -> None:
    """An adapter or a set of GGUF files may have a config.json too, which says little."""
    files = repository.files
    if WHOLE not in files and INDEX not in files:
        if "adapter_config.json" in files:
            base = optional_json(repository, "adapter_config.json").get("base_model_name_or_path") or "its base model"
            problem = (
                f"is an adapter for {base}, not a whole model. Give that model in its place, and this one to --lora."
            )
            raise refusal(repository, problem)
        if choices := describe_choices(files, None if isinstance(repository, LocalFolder) else repository.name):
            raise refusal(repository, choices)
    if "config.json" not in files:
        _find_weights(repository)
        raise refusal(repository, "has no config.json. Download or copy it from the model that the weights belong to.")


def _find_weights(repository: Repository) -> str:
    files, named = repository.files, optional_json(repository, "config.json").get("transformers_weights")
    if named is not None:
        if str(named).endswith((".safetensors", ".safetensors.index.json")) and named in files:
            return str(named)
        problem = f"has no safetensors named {named!r:.80}, which transformers_weights in config.json calls for."
    elif WHOLE in files or INDEX in files:
        return WHOLE if WHOLE in files else INDEX
    elif any(file.startswith("model-") and file.endswith(".safetensors") for file in files):
        problem = f"has parts of a model but no {INDEX}. Download or copy that file too."
    else:
        missing = f"has no {WHOLE} or {INDEX}. Give a model as transformers saves it, or download it again."
        problem = describe_foreign_weights(files) or missing
    raise refusal(repository, problem)


def describe_unapplied(repository: Repository) -> str:
    """Nothing says whether the weights beside an adapter have it merged in already."""
    return (
        f"{repository.name} has an adapter beside its weights, which transformers would apply and precast does not. "
        "Unless the weights have it merged in, give the same model to --lora too."
    )
