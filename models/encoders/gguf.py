"""What the GGUF forms of encoders share, and the recipe that a file's metadata states."""

import re

from precast.models.config import ConfigError
from precast.models.gguf import Config, GGUFForm
from precast.models.recipe import Dense, LogitScore, Module, Normalize, Recipe

POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4
_CLASSIFIER = "cls.output.weight"
_HEADS = {"pooler.dense": "cls", "head.dense": "cls", "head.norm": "cls.norm", "classifier": "cls.output"}


class EncoderForm(GGUFForm):
    may_see_ahead = True

    def config(self) -> Config:
        return {
            "model_type": self.model_type,
            "vocab_size": self.tensors.rows("token_embd.weight"),
            "hidden_size": self.width,
            "intermediate_size": self.mlp_size(),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
        }

    def tensor_name(self, name: str) -> str | None:
        stem, _, kind = name.rpartition(".")
        if stem in _HEADS:
            return f"{_HEADS[stem]}.{kind}"
        if (found := re.fullmatch(r"(encoder\.layer|layers)\.(\d+)\.(.+)", name)) is None:
            return self._look_up(name)
        inner = self._look_up(f"{found[1]}.0.{found[3]}")
        return inner and inner.replace("blk.0.", f"blk.{found[2]}.")


def read_recipe(form: GGUFForm) -> Recipe | None:
    """Return None for a model that generates. The format does not say whether to normalize, and llama.cpp does."""
    keys, tensors, kind = form.keys, form.tensors, form.keys.count("pooling_type", 0, least=0)
    if kind > _RANK:
        raise keys.refuse("pooling_type", f"at most {_RANK}")
    if _CLASSIFIER in tensors and isinstance(form, EncoderForm):
        if (labels := len(keys.values.get("classifier.output_labels", "1"))) > 1:
            raise ConfigError(f"It is a classifier of {labels} labels, and a reranker has one. Choose another model.")
        return Recipe(score="sigmoid")
    if kind == _RANK:
        # The converter keeps the rows of a decoder's head for `yes` and `no`.
        return Recipe(("lasttoken",), (LogitScore((0, 1), (_CLASSIFIER, 2)),), "sigmoid")
    if not kind and not form.may_see_ahead:
        return None
    names = [name for name in ("dense_2", "dense_3") if f"{name}.weight" in tensors]
    modules: list[Module] = [Dense(name, tensors.rows(f"{name}.weight"), f"{name}.bias" in tensors) for name in names]
    return Recipe((POOLINGS.get(kind, "mean"),), (*modules, Normalize()))
