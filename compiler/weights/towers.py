"""The weights of a vision tower, which come last in a bundle so that a text-only user never reads them."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from precast.compiler.checkpoints.base import Tensors
from precast.compiler.weights.quantization.encode import Bytes
from precast.compiler.weights.tensors import encode_tensor, plan_tensor
from precast.models.config import ConfigError
from precast.models.towers.tower import Tower
from precast.runtime.bundle.manifest import Quantization, Tensor
from precast.runtime.chat.tokenizer import Tokenizer


def plan_tower(tower: Tower, checkpoint: Tensors, quant: Quantization | None) -> tuple[Tensor, ...]:
    """Four bits would save little and gain no speed, since a tower's matrices are read for many patches at once."""
    chosen: Quantization = "none" if quant == "none" else "q8"
    return tuple(replace(plan_tensor(weight, checkpoint, chosen), for_images=True) for weight in tower.weights)


def encode_tower(tower: Tower, checkpoint: Tensors, tensors: Sequence[Tensor]) -> Iterator[Bytes]:
    for weight, tensor in zip(tower.weights, tensors, strict=True):
        yield from encode_tensor(weight, checkpoint, tensor)


def require_token(tower: Tower, tokenizer_json: str, vocab_size: int) -> None:
    name, step_token = tower.processing["token"], tower.processing.get("step_token", 0)
    ids = [token for token, each in Tokenizer(tokenizer_json).added.items() if each == name]
    if not ids or max(*ids, step_token) >= vocab_size:
        raise ConfigError(f"Its vocabulary has no {name}, which stands for an image.")
