"""A model as transformers saves it: JSON files beside safetensors. No code that comes with it is ever run."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

from numpy.typing import NDArray

from precast.compiler.checkpoints.base import StoredTensor
from precast.compiler.checkpoints.gguf.names import describe_choices
from precast.compiler.checkpoints.repository import (
    LocalFolder,
    Repository,
    describe_foreign_weights,
    read_json,
    read_text,
)
from precast.compiler.checkpoints.safetensors import SafetensorsFile
from precast.runtime.bundle.manifest import SAMPLING_DEFAULTS, Text
from precast.runtime.errors import CompileError, RequestError
from precast.runtime.request import Sampling

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class TransformersCheckpoint:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._require_files()
        self.name = repository.name
        self.config = self._json("config.json")
        self._refuse_quantized()
        self.tokenizer_json = read_text(repository.fetch("tokenizer.json"))
        tokenizer_config = self._json("tokenizer_config.json")
        generation_config = self._json("generation_config.json")
        special_tokens = _special_tokens(self._json("special_tokens_map.json")) | _special_tokens(tokenizer_config)
        self.chat_template = self._chat_template(tokenizer_config)
        self.text = Text(
            stop_tokens=self._stop_tokens(generation_config, special_tokens.get("eos_token")),
            special_tokens=special_tokens,
            sampling_defaults=self._sampling_defaults(generation_config),
        )

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        return {name: file.tensors[name] for name, file in self._homes.items()}

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._homes[name].read(name, rows)

    @cached_property
    def _homes(self) -> dict[str, SafetensorsFile]:
        """The file of each tensor. Fetched late, so that a model that cannot compile is not downloaded."""
        if WHOLE in self._repository.files:
            whole = SafetensorsFile(self._repository.fetch(WHOLE))
            return dict.fromkeys(whole.tensors, whole)

        index = self._json(INDEX).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
            self._refuse(f"has no valid weight_map in {INDEX}. Download or copy that file again.")
        names = sorted(set(index.values()))
        if missing := [name for name in names if name not in self._repository.files]:
            self._refuse(f"lacks {', '.join(missing)}, which {INDEX} lists. Download or copy what is missing.")
        shards = {name: SafetensorsFile(self._repository.fetch(name)) for name in names}
        for tensor, shard in index.items():
            if tensor not in shards[shard].tensors:
                self._refuse(f"has no {tensor} in {shard}, where {INDEX} puts it. Download or copy the model again.")
        return {tensor: shards[shard] for tensor, shard in index.items()}

    def _require_files(self) -> None:
        files = self._repository.files
        if WHOLE not in files and INDEX not in files:
            if "adapter_config.json" in files:
                base = self._json("adapter_config.json").get("base_model_name_or_path") or "its base model"
                self._refuse(
                    f"is an adapter for {base}, not a whole model. "
                    "Give that model in its place, and this one to --lora."
                )
            if any(file.startswith("model-") and file.endswith(".safetensors") for file in files):
                self._refuse(f"has parts of a model but no {INDEX}. Download or copy that file too.")
            self._refuse(
                describe_choices(files, None if isinstance(self._repository, LocalFolder) else self._repository.name)
                or describe_foreign_weights(files)
                or f"has no {WHOLE} or {INDEX}. Give a model as transformers saves it, or download it again."
            )
        if "config.json" not in files:
            self._refuse("has no config.json. Download or copy it from the model that the weights belong to.")
        if "tokenizer.json" not in files:
            self._refuse(
                "has no tokenizer.json. Copy it from the base model, or write it with "
                "transformers' AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
            )

    def _refuse_quantized(self) -> None:
        # MLX writes `quantization`, and every other tool `quantization_config`.
        if settings := self.config.get("quantization_config") or self.config.get("quantization"):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            self._refuse(
                f"is already quantized{f' with {str(method).upper()}' if method else ''}, which cannot be read. "
                "Compile the original model, and choose the size with --quant."
            )

    def _chat_template(self, tokenizer_config: dict[str, Any]) -> str | None:
        if "chat_template.jinja" in self._repository.files:
            return read_text(self._repository.fetch("chat_template.jinja"))
        template = tokenizer_config.get("chat_template") or self._json("chat_template.json").get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
            template = next(named, {}).get("template")
        if not isinstance(template, str | None):
            self._refuse("has a chat_template that is not text. Correct it in tokenizer_config.json.")
        return template

    def _stop_tokens(self, generation_config: dict[str, Any], eos_token: str | None) -> tuple[int, ...]:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_str(self.tokenizer_json).compile()
        except Exception as error:  # The library raises nothing narrower.
            self._refuse(f"has a tokenizer.json that cannot be read ({error}). Download or copy it again.")
        tokens: list[Any] = []
        configs = [("generation_config.json", generation_config), ("config.json", self.config)]
        if isinstance(text_config := self.config.get("text_config"), dict):
            configs.append(("config.json", text_config))
        for file, config in configs:
            value = config.get("eos_token_id")
            listed = value if isinstance(value, list) else [value]
            if not all(token is None or type(token) is int for token in listed):
                self._refuse(f"has the eos_token_id {value!r} in {file}. Make it a token's id, or a list of them.")
            tokens += listed
        if eos_token:
            tokens.append(tokenizer.token_to_id(eos_token))
        return tuple(dict.fromkeys(token for token in tokens if token is not None and token >= 0))

    def _sampling_defaults(self, generation_config: dict[str, Any]) -> dict[str, int | float]:
        defaults = {name: value for name in SAMPLING_DEFAULTS if (value := generation_config.get(name)) is not None}
        if generation_config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        for name, value in defaults.items():
            if type(value) not in (int, float):
                self._refuse(f"has the {name} {value!r} in generation_config.json. Make it a number.")
        if "top_k" in defaults:
            # Other servers switch it off with -1, and their users save that.
            defaults["top_k"] = int(defaults["top_k"]) if defaults["top_k"] > 0 else 0
        try:
            Sampling(**defaults)
        except RequestError as error:
            self._refuse(f"has a value out of range in generation_config.json. {error}")
        return defaults

    def _json(self, file: str) -> dict[str, Any]:
        return read_json(self._repository.fetch(file)) if file in self._repository.files else {}

    def _refuse(self, problem: str) -> NoReturn:
        raise CompileError(f"{self._repository.location} {problem}") from None


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Each is saved as its text, or as an object with the text in `content`."""
    values = {name: config.get(name) for name in SPECIAL_TOKENS}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in values.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
