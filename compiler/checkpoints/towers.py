"""Finding the vision tower that belongs to a checkpoint."""

from dataclasses import dataclass
from typing import Any

from precast.compiler.checkpoints.base import Tensors
from precast.compiler.checkpoints.repository import Repository, optional_json
from precast.models.config import IMAGES, ConfigError


@dataclass(frozen=True)
class SavedTower:
    config: dict[str, Any]
    """The fields that it adds to the model's config."""
    tensors: Tensors


def tower_beside_text(repository: Repository, config: dict[str, Any], tensors: Tensors) -> SavedTower | None:
    """Return the tower of a model that transformers saved, if it is of a kind that has one."""
    from precast.models.towers import TOWERS

    if config["model_type"] not in TOWERS or not config.get("vision_config"):
        return None
    processor = optional_json(repository, "processor_config.json").get("image_processor")
    if not (processor := processor or optional_json(repository, "preprocessor_config.json")):
        raise ConfigError("It has no preprocessor_config.json. Copy that file from the base model.")
    if not isinstance(processor, dict):
        raise ConfigError("The image_processor in its processor_config.json is not an object.")
    return SavedTower({IMAGES: processor | {"model_type": config["model_type"]}}, tensors)
