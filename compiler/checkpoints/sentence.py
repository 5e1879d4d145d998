"""What sentence-transformers' files say about an encoder: its modules, its prompts, and where it cuts a text."""

import json
import re
from functools import cached_property
from typing import Any, NoReturn, get_args

from precast.compiler.checkpoints.repository import Repository, holds, optional_json, read_text, refusal
from precast.models.config import ConfigFields, is_whole
from precast.models.recipe import Dense, Function, LogitScore, Module, Norm, Normalize, Recipe
from precast.runtime.bundle.manifest import EncoderText, Pooling

MODULES = "modules.json"
MODULE_WEIGHTS = "model.safetensors"

# In the order in which sentence-transformers joins them.
_POOLING_FLAGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_FUNCTIONS: dict[str, Function] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_SETTINGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")]


class SentenceFiles:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.settings = next(filter(None, map(self._json, _SETTINGS)), {})
        self._model = self._json("config_sentence_transformers.json")

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The kind and the folder of each one after the transformer. With no list, a vector has unit length."""
        if not holds(self._repository, MODULES):
            return [("Pooling", "1_Pooling")] * holds(self._repository, "1_Pooling/config.json") + [("Normalize", "")]
        try:
            listed = json.loads(read_text(self._repository.fetch(MODULES)))
            found = [(module["type"].rpartition(".")[2], str(module["path"])) for module in listed]
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            self._refuse(f"has a {MODULES} that is not a list of modules. Correct it, or fetch it again.")
        return [module for module in found if module[0] not in ("Transformer", "Dropout")]

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, _ in self.modules]

    @property
    def lowercases(self) -> bool:
        return self.settings.get("do_lower_case") == 1

    @cached_property
    def pooling(self) -> tuple[Pooling, ...]:
        """Empty where none is stated."""
        if "Pooling" not in self.kinds:
            return ()
        config = self._module_config("Pooling", dict(self.modules)["Pooling"])
        stated = config.get("pooling_mode") or [
            mode for flag, mode in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        modes = stated if isinstance(stated, list) else [stated]
        if not modes or any(mode not in get_args(Pooling) for mode in modes):
            self._refuse(f"states the pooling {stated!r:.80}. Choose from {', '.join(get_args(Pooling))}.")
        return tuple(modes)

    def recipe(self, config: dict[str, Any], classifies: bool) -> Recipe:
        """`classifies` is whether the transformer has a head of its own for whole texts."""
        listed = self.modules if holds(self._repository, MODULES) or not classifies else []
        if "Pooling" in self.kinds[1:]:
            self._refuse(f"has a {self.kinds[0]:.40} module before its pooling, which is not supported.")
        modules = tuple(self._module(*each) for each in listed if each[0] != "Pooling")
        if "LogitScore" in self.kinds:
            return Recipe(("lasttoken",), modules, self._score(config))
        if classifies and not self.pooling:
            return Recipe((), modules, self._score(config))
        if self._model.get("model_type", "SentenceTransformer") not in ("SentenceTransformer", "CrossEncoder"):
            self._refuse(f"is a {self._model['model_type']!r:.40}, which gives no single vector or score for a text.")
        scores = self._model.get("model_type") == "CrossEncoder"
        return Recipe(self.pooling or ("mean",), modules, self._score(config) if scores else None)

    def text(self) -> EncoderText:
        tokenizer, processing = self._json("tokenizer_config.json"), _section(self.settings, "processing_kwargs")
        tokenizer |= _section(self.settings, "tokenizer_args") | _section(self.settings, "processor_kwargs")
        stated = _section(processing, "text").get("max_length"), self.settings.get("max_seq_length")
        # A tokenizer that has no limit saves 1e30.
        limits: list[Any] = [*stated, tokenizer.get("model_max_length")]
        pooling = self._module_config("Pooling", dict(self.modules)["Pooling"]) if self.pooling else {}
        return EncoderText(
            prompts={name: text for name, text in _section(self._model, "prompts").items() if isinstance(text, str)},
            pools_prompt=bool(pooling.get("include_prompt", True)),
            max_tokens=next((int(each) for each in limits if is_whole(each) and 0 < each < 2**31), None),
            cuts_start=tokenizer.get("truncation_side") == "left",
            chat="message" in _section(self.settings, "modality_config"),
            chat_variables=_section(processing, "chat_template"),
        )

    def config_overrides(self) -> dict[str, Any]:
        return _section(self.settings, "config_args") | _section(self.settings, "config_kwargs")

    def notes(self) -> list[str]:
        notes = []
        if (name := self._model.get("default_prompt_name")) and self.text().prompts.get(str(name)):
            notes.append(f"Its default prompt, {name!r:.40}, is added only where a request gives it as prompt_name.")
        if size := self._model.get("truncate_dim"):
            notes.append(f"Its vectors are shortened to {size!r:.20} only where a request gives that as dimensions.")
        return notes

    def _module(self, kind: str, folder: str) -> Module:
        if kind == "Normalize":
            return Normalize()
        if kind not in ("Dense", "LayerNorm", "LogitScore"):
            self._refuse(f"has a {kind:.40} module, which is not supported. Give its ONNX export, with all modules.")
        fields = ConfigFields(self._module_config(kind, folder), f"{folder}/config.json's ")
        if kind == "LogitScore":
            names = ["true_token_id", *["false_token_id"] * ("false_token_id" in fields)]
            return LogitScore(tuple(fields.count(name, least=0) for name in names))
        if not holds(self._repository, f"{folder}/{MODULE_WEIGHTS}"):
            self._refuse(f"lacks {folder}/{MODULE_WEIGHTS}. Copy it, or save the model again as safetensors.")
        if kind == "LayerNorm":
            return Norm(f"{folder}/norm")
        fields.choice("module_input_name", ["sentence_embedding"], "sentence_embedding")
        if fields.flag("use_residual", False):
            raise fields.refuse("use_residual", "false")
        activation = self._function(fields.text("activation_function", "torch.nn.Tanh"))
        return Dense(f"{folder}/linear", fields.count("out_features"), fields.flag("bias", True), activation)

    def _score(self, config: dict[str, Any]) -> Function:
        newest, newer = (each.get("activation_fn") for each in (self._model, _section(config, "sentence_transformers")))
        return self._function(
            str(newest or newer or config.get("sbert_ce_default_activation_function") or "torch.Sigmoid")
        )

    def _function(self, path: str) -> Function:
        if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in _FUNCTIONS:
            self._refuse(f"applies {path:.80}, which is not supported. Choose from torch's {', '.join(_FUNCTIONS)}.")
        return _FUNCTIONS[name]

    def _module_config(self, kind: str, folder: str) -> dict[str, Any]:
        file = f"{folder}/config.json"
        if not re.fullmatch(r"\w[\w .-]*", folder) or not holds(self._repository, file):
            self._refuse(f"lacks {file:.80}, which describes its {kind} module. Download or copy that file too.")
        return self._json(file)

    def _json(self, file: str) -> dict[str, Any]:
        return optional_json(self._repository, file)

    def _refuse(self, problem: str) -> NoReturn:
        raise refusal(self._repository, problem) from None


def _section(document: dict[str, Any], name: str) -> dict[str, Any]:
    return found if isinstance(found := document.get(name), dict) else {}
