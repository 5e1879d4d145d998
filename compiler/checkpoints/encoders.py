"""Finding an encoder in a repository: as safetensors where its family is known, and otherwise as an ONNX graph."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from precast.compiler.checkpoints import encoder_root, pairs
from precast.compiler.checkpoints.base import HEAD, Offer, plain_name
from precast.compiler.checkpoints.gguf.names import list_names
from precast.compiler.checkpoints.quantized.schemes import read_scheme
from precast.compiler.checkpoints.repository import LocalFolder, Repository, holds, optional_json, read_text
from precast.compiler.checkpoints.safetensors import SafetensorsFile
from precast.compiler.checkpoints.sentence import MODULE_WEIGHTS, MODULES, SentenceFiles
from precast.compiler.checkpoints.transformers import INDEX, READ_HERE, WHOLE, Safetensors, refuse_other_things
from precast.models.config import ConfigError, is_whole
from precast.models.recipe import Recipe
from precast.runtime.bundle.manifest import Text
from precast.runtime.errors import CompileError

if TYPE_CHECKING:
    from precast.models.layers.encoder import Encoder

DEFAULT_CONTEXT = 512
MAX_CONTEXT = 8192
"""Of an ONNX graph, whose own mask may be tokens by tokens."""

USUAL_FILES = ("model.onnx", "onnx/model.onnx")

_ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet", "modernbert")
_BASE_MODEL = re.compile(r"^(bert|roberta|mpnet|model)\.")
_UNUSED = re.compile(r"^(cls|pooler|lm_head|head|decoder|classifier|score)\.|_ids$|inv_freq$")
"""The heads for other tasks, and buffers."""


class EncoderCheckpoint(Safetensors):
    """An encoder's safetensors, with those of its modules. Its config holds its recipe."""

    def __init__(self, repository: Repository) -> None:
        refuse_other_things(repository)
        self._files = files = SentenceFiles(repository)
        config = optional_json(repository, "config.json")
        self.config, self.model, unread = describe_encoder(repository, files, config)
        super().__init__(repository, read_scheme(repository, config))
        self.quantization = self.scheme.name if self.scheme and self.scheme.has_codes else None
        self.lowercases, self.encoder_text = files.lowercases, files.text()
        self.text = Text((), self.tokenizer.special_tokens, {})
        self.notes = self.tokenizer.notes + files.notes()
        if unread := [path for path in unread if path not in READ_HERE]:
            self.notes.append(f"These fields of config.json are not read: {list_names(unread, 40)}.")
        if "adapter_config.json" in repository.files:
            self.notes.append(f"{self.name} has an adapter beside its weights, which is not applied. Merge it first.")
        self._choose_template(scores=Recipe.of(self.config).score is not None, by_logits="LogitScore" in files.kinds)

    def _choose_template(self, scores: bool, by_logits: bool) -> None:
        chat = self.encoder_text.chat
        if scores and pairs.reads_pairs(self.chat_template):
            chat = chat or not holds(self._repository, MODULES)
        elif scores and self.config["model_type"] == "qwen3" and (by_logits or "qwen3-reranker" in self.name.lower()):
            self.chat_template, chat = pairs.pair_template(pairs.QWEN3), True
        elif chat and (scores or not self.chat_template):
            self._refuse("has no chat template that reads its inputs, which its settings call for. Copy that file too.")
        self.encoder_text = replace(self.encoder_text, chat=chat)
        self.chat_template = self.chat_template if chat else None

    def unused(self, used: set[str]) -> list[str]:
        return [name for name in self.tensors if name not in used and not _UNUSED.search(name)]

    def _renamed(self, offers: dict[str, Offer]) -> dict[str, Offer]:
        """A model that is saved with a head has a prefix before its other tensors, and a bare one has none."""
        from precast.models.ops import Weight

        names = (weight.part_of[0] if weight.part_of else weight.name for weight in self.model.parts(Weight))
        wanted = {_bare(name): name for name in names}
        offers = {wanted.get(_bare(name), name): offer for name, offer in offers.items()}
        # Of two tied matrices, some tools save only the head.
        if HEAD in offers and (table := wanted.get("embed_tokens.weight")) and self.config.get("tie_word_embeddings"):
            offers.setdefault(table, offers[HEAD])
        for kind, folder in self._files.modules:
            if kind in ("Dense", "LayerNorm"):
                file = SafetensorsFile(self._repository.fetch(f"{folder}/{MODULE_WEIGHTS}"))
                offers |= {f"{folder}/{name}": file.offer(name) for name in file.tensors}
        return offers


def describe_encoder(
    repository: Repository, files: SentenceFiles, config: dict[str, Any]
) -> tuple[dict[str, Any], "Encoder", list[str]]:
    """Return the config with its recipe, the model, and the fields that are not read. It needs no weights."""
    # These take a second to import, which an ONNX model that is refused should not wait for.
    from precast.models.encoders import survey_encoder

    config = config | files.config_overrides()
    try:
        recipe = files.recipe(config, "ForSequenceClassification" in architectures(config))
        _require_one_result(config, states_pooling=bool(files.pooling))
        config = recipe.added_to(config)
        return config, *survey_encoder(config)
    except ConfigError as error:
        raise CompileError(f"Cannot compile {repository.name}. {error}") from None


def _bare(name: str) -> str:
    """The first checkpoints of BERT have TensorFlow's names for the weights of a norm."""
    return _BASE_MODEL.sub("", plain_name(name)).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _require_one_result(config: dict[str, Any], states_pooling: bool) -> None:
    if states_pooling:
        return
    if found := re.search(r"\w*For(TokenClassification|QuestionAnswering|MultipleChoice)", architectures(config)):
        raise ConfigError(f"It is a {found[0]:.80}, which gives neither embeddings nor a reranker's scores.")
    labels = len(names) if isinstance(names := config.get("id2label"), dict) else config.get("num_labels", 2)
    if "ForSequenceClassification" in architectures(config) and labels != 1:
        raise ConfigError(f"It is a classifier of {labels!r:.20} labels, and a reranker has one. Choose another model.")


class EncoderRepository:
    """An ONNX graph, and the files beside it."""

    def __init__(self, repository: Repository, file: str) -> None:
        self.repository, self.file = repository, file
        self.config, self.sentence = self._json("config.json"), SentenceFiles(repository)

    def tokenizer_json(self) -> str:
        if not holds(self.repository, "tokenizer.json"):
            self.refuse(
                "has no tokenizer.json for its ONNX file. Copy it from the original model, or write it with "
                "transformers' AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
        return read_text(self.repository.fetch("tokenizer.json"))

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


def find_encoder(repository: Repository) -> EncoderCheckpoint | EncoderRepository | None:
    """Safetensors come first, unless they cannot be compiled or only the graph beside them can say how to pool."""
    graph = _find_graph(repository)
    if (config := optional_json(repository, "config.json")) and is_encoder(repository, config, bool(graph)):
        try:
            return EncoderCheckpoint(repository)
        except CompileError:
            if graph is None or "ForSequenceClassification" in architectures(graph.config):
                raise
    if graph and len(files := _graph_files(repository)) > 1 and not generates_text(graph.config):
        graph.refuse(f"has several ONNX files ({', '.join(files[:5])}). Give the path of the float32 one on disk.")
    return graph


def is_encoder(repository: Repository, config: dict[str, Any], beside_graph: bool = False) -> bool:
    if beside_graph and not _has_safetensors(repository):
        return False
    if "ForSequenceClassification" in architectures(config) or holds(repository, "1_Pooling/config.json"):
        return MODULES in repository.files or not generates_text(config)
    if beside_graph:
        return MODULES in repository.files and {"Pooling", "LogitScore"} & {*SentenceFiles(repository).kinds} != set()
    both_ways = config.get("model_type") == "gemma3_text" and config.get("use_bidirectional_attention")
    return MODULES in repository.files or config.get("model_type") in _ENCODER_TYPES or bool(both_ways)


def _has_safetensors(repository: Repository) -> bool:
    return WHOLE in repository.files or INDEX in repository.files


def has_weights(repository: Repository) -> bool:
    return any(file.endswith((".safetensors", ".bin")) for file in repository.files) or bool(_graph_files(repository))


def _graph_files(repository: Repository) -> list[str]:
    usual = [file for file in USUAL_FILES if holds(repository, file)]
    return usual[:1] or sorted(file for file in repository.files if file.endswith(".onnx"))


def _find_graph(repository: Repository) -> EncoderRepository | None:
    """Many decoders have an ONNX export beside their safetensors, which are then the ones to compile."""
    if not (files := _graph_files(repository)):
        return None
    found = EncoderRepository(repository, files[0])
    is_spare = _has_safetensors(repository) and (generates_text(found.config) or not architectures(found.config))
    return None if is_spare else found
