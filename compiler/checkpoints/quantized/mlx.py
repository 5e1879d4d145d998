"""What mlx-lm does to a model's tensors as it converts them, quantized or not, and how to undo it."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from precast.compiler.checkpoints.base import Offer, StoredTensor

FAMILIES = re.compile(
    r"llama|mi[sx]tral|(mi|mini)stral3|phi3|smollm3|olmo[23]|granite|gemma[23](_text)?|qwen(2|3|3_5)(_moe)?(_text)?"
)
"""Those for which the following is all that it does."""

_STACK = re.compile(r"(.+)\.switch_mlp\.(gate|up|down)_proj\.weight")
_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}
_OFFSET_NORM = re.compile(r"(\.(input_layer|post_attention_layer|q_|k_)|model\.)norm\.weight$")


def restore(offers: dict[str, Offer], model_type: str) -> dict[str, Offer]:
    # It moves a convolution's axes, which is also how it knows that it has added 1 to Qwen3.5's norms.
    convolutions = (offer.stored.shape for name, offer in offers.items() if name.endswith("conv1d.weight"))
    if model_type.startswith("qwen3_5") and any(len(shape) == 3 and shape[2] == 1 < shape[1] for shape in convolutions):
        offers = offers | {name: _less_one(offer) for name, offer in offers.items() if _OFFSET_NORM.search(name)}
    return dict(each for name, offer in offers.items() for each in _unstacked(name, offer))


def _less_one(offer: Offer) -> Offer:
    return Offer(StoredTensor(offer.stored.shape, "float32"), lambda rows: offer.read(rows).astype(np.float32) - 1)


def _unstacked(name: str, offer: Offer) -> Iterator[tuple[str, Offer]]:
    if not (found := _STACK.fullmatch(name)) or len(offer.stored.shape) != 3:
        yield name, offer
        return
    matrix = _MIXTRAL[found[2]] if found[1].endswith("block_sparse_moe") else f"{found[2]}_proj"
    for number in range(offer.stored.shape[0]):
        yield f"{found[1]}.experts.{number}.{matrix}.weight", _one_of(offer, number)


def _one_of(stack: Offer, number: int) -> Offer:
    codes, (_, height, columns) = stack.stored.read_codes, stack.stored.shape

    def within(part: slice) -> slice:
        rows = range(number * height, (number + 1) * height)[part]
        return slice(rows.start, rows.stop, rows.step)

    stored = replace(stack.stored, shape=(height, columns), read_codes=codes and (lambda rows: codes(within(rows))))
    return Offer(stored, lambda rows: stack.read(slice(number, number + 1))[0, rows])
