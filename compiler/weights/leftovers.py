"""The tensors of a checkpoint that its config has no place for."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from precast.compiler.checkpoints.base import HEAD, Tensors, plain_name, same_values
from precast.compiler.checkpoints.gguf.names import list_names
from precast.compiler.weights.views import find_views, stored_name
from precast.models.families import survey
from precast.models.layers.decoder import Decoder
from precast.models.ops import Constant, Weight
from precast.runtime.errors import CompileError


def has_head_of_its_own(model: Decoder, checkpoint: Tensors) -> bool:
    """Whether a tied head was trained apart after all. transformers then uses the saved one."""
    head = next((name for name in checkpoint.tensors if plain_name(name) == HEAD), None)
    if head is None or not model.config.tied_head:
        return False
    return not same_values(checkpoint, head, find_views(model.embedding, checkpoint)[0].source)


def _require_equal(constant: Constant, checkpoint: Tensors) -> str:
    """Return the name under which a checkpoint may hold a constant."""
    name = stored_name(constant.name, checkpoint.tensors)
    stored, values = checkpoint.tensors.get(name), list(constant.values)
    if stored and (stored.shape != (len(values),) or checkpoint.read(name).tolist() != values):
        raise CompileError(
            f"In {checkpoint.name}, {name} differs from what the config gives for it, {values}. "
            "Check that config.json belongs to these weights."
        )
    return name


def describe_leftovers(config: dict[str, Any], checkpoint: Tensors, seeing: Collection[Weight] = ()) -> Iterator[str]:
    """`seeing` are the weights of a tower that the checkpoint holds too."""
    surveyed = survey(config)
    views = (view for weight in (*surveyed.model.parts(Weight), *seeing) for view in find_views(weight, checkpoint))
    used = {name for view in views for name in (view.source, *view.later_shards)}
    used.update(_require_equal(constant, checkpoint) for constant in surveyed.model.parts(Constant))
    left = [name for name in checkpoint.tensors if name not in used and plain_name(name) != HEAD]
    if (towers := list(filter(surveyed.is_tower, left))) and not seeing:
        yield "The parts for pictures or sound are left out, so the bundle reads only text."
    elif towers:
        yield f"The parts for sound, and any that no image needs, are left out, such as {min(towers)}."
    left = [name for name in left if not surveyed.is_tower(name) and not surveyed.skips(name)]
    yield from describe_unknown(left, checkpoint)


def describe_unknown(left: list[str], checkpoint: Tensors) -> Iterator[str]:
    # AutoGPTQ gave every matrix a bias, of zeros.
    if unknown := [name for name in left if not name.endswith(".bias") or checkpoint.read(name).any()]:
        kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in unknown}) if len(unknown) > 4 else sorted(unknown)
        yield (
            f"{checkpoint.name} has tensors that its config has no place for, and they are left out: "
            f"{list_names(kinds, 24)}. If the model was trained with them, correct config.json."
        )
