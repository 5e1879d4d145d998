"""What all vision towers share.

A tower turns the patches of one tile into features, which take the place of some tokens' embeddings. It is cut into
stages, each of which can run on any few patches at a time, so that other requests never wait long. A stage leaves the
next one's keys and values in pages, where the decoder's own attention kernel reads them.

The patches of one token lie together, so that merging them is no more than reading their rows as one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from precast.models import ops
from precast.models.config import IMAGES, ConfigFields
from precast.models.layers.basic import Linear
from precast.models.layers.caches import Cache, MediaUse, Pages, Step
from precast.models.layers.decoder import Layer, Residual, find_parts
from precast.models.ops import Activation, Tensor, Weight
from precast.models.rope import Rope

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu": "gelu"}
_MOST_LAYERS, _LAST_FILTER = 256, 5


@dataclass(frozen=True)
class Patches:
    values: Tensor
    table_rows: Tensor
    table_shares: Tensor
    """Both are [patches, taps]: a position's embedding is a weighted sum of rows of a table."""

    def positions(self, table: Weight) -> Tensor:
        taps = ops.width_of(self.table_rows)
        rows = ops.elementwise(
            lambda x, share: x * (share * taps), ops.embed(self.table_rows, table), self.table_shares
        )
        return ops.mean_of_streams(rows, taps)


@dataclass(frozen=True)
class PatchEmbedding:
    projection: Function
    table: Weight

    def __call__(self, patches: Patches) -> Tensor:
        return ops.add(self.projection(patches.values), patches.positions(self.table))


class Chain:
    """Functions of one row, one after another."""

    def __init__(self, *functions: Function) -> None:
        self.functions = functions

    def __call__(self, x: Tensor, step: Step | None = None) -> Tensor:
        for function in self.functions:
            x = function(x)
        return x


@dataclass(frozen=True, kw_only=True)
class TowerAttention:
    """Every patch sees all of its tile. Layers take turns with two caches: one is read while the next is written."""

    queries: Function
    keys: Function
    values: Function
    output: Function
    pages: Pages
    scale: float
    layer: int

    @property
    def cache(self) -> Cache:
        return Cache(self.layer % 2, self.pages)

    def store(self, x: Tensor, step: Step) -> None:
        keys, values = self.keys(x), self.values(x)
        step.append(self.cache, step.rotate(keys, self.pages.rope, self.pages.head_size), values)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        queries = step.rotate(self.queries(x), self.pages.rope, self.pages.head_size)
        return self.output(step.attend(self.cache, queries, self.scale))


@dataclass(frozen=True)
class TowerBlock:
    norm: Function
    attention: TowerAttention
    post_norm: Function | None
    mlp: Residual

    def store(self, x: Tensor, step: Step) -> None:
        self.attention.store(self.norm(x), step)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.mlp(Residual(self.norm, self.attention, self.post_norm)(x, step), step)


@dataclass(frozen=True, kw_only=True)
class Tower:
    width: int
    embedding: Callable[[Patches], Tensor]
    """Stage 0."""
    stages: Sequence[Layer]
    """The others."""
    outputs: Sequence[tuple[int, Function]]
    """For each part of a token's features, a stage and what is made of its patches' rows after it.

    The first part is the token's embedding. Each further one is added after the next of the decoder's blocks.
    """
    use: MediaUse
    processing: Mapping[str, Any]
    """The fields of the manifest's `ImageProcessing`."""

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(find_parts(Weight, [self.embedding, self.stages, self.outputs])))


def patch_projection(name: str, stored_shape: tuple[int, ...], inputs: int, bias: bool = True) -> Linear:
    """A convolution whose stride is its size. Like a table of positions, it is never quantized."""
    width = stored_shape[0]
    matrix = Weight(f"{name}.weight", (width, inputs), "router", stored_shape=stored_shape)
    return Linear(matrix, Weight(f"{name}.bias", (width,), "vector") if bias else None)


def activation(vision: ConfigFields, field: str) -> Function:
    chosen = _ACTIVATIONS[vision.choice(field, _ACTIVATIONS, "gelu_pytorch_tanh")]
    return lambda x: ops.activate(x, chosen)


def read_layers(vision: ConfigFields, field: str) -> range:
    if (count := vision.count(field)) > _MOST_LAYERS:
        raise vision.refuse(field, f"at most {_MOST_LAYERS}")
    return range(count)


def read_head_size(vision: ConfigFields, heads_field: str) -> int:
    size, rest = divmod(vision.count("hidden_size"), vision.count(heads_field))
    if rest:
        raise vision.refuse(heads_field, "a divisor of hidden_size")
    return size


def axial_rope(vision: ConfigFields, head_size: int, base: float, axes: tuple[int, int]) -> Rope:
    """RoPE in which the first half of the pairs follow one of a patch's row (0) and column (1), the rest the other."""
    parameters, quarter = vision.section("rope_parameters"), head_size // 4
    parameters.choice("rope_type", ("axial", "default"), "axial")
    if head_size % 4:
        raise vision.refuse("hidden_size", f"heads whose size is a multiple of 4, not {head_size}")
    frequencies = tuple(parameters.number("rope_theta", base) ** (-pair / quarter) for pair in range(quarter))
    return replace(Rope(2 * frequencies, 0), axes=tuple(axis for axis in axes for _ in range(quarter)))


def text_fields(fields: ConfigFields) -> ConfigFields:
    return fields.section("text_config") or fields


def read_pixels(fields: ConfigFields, resample: int, normalize: bool = True) -> dict[str, Any]:
    """Read how an image processor resizes and scales, given the defaults of its class."""
    processor = fields.section(IMAGES)
    if not processor.flag("do_resize", True):
        raise processor.refuse("do_resize", "true")
    if (resample := processor.count("resample", resample, least=0)) > _LAST_FILTER:
        raise processor.refuse("resample", "the number of one of Pillow's filters")
    normalizes = processor.flag("do_normalize", normalize)
    if normalizes and "image_mean" not in processor:
        raise processor.refuse("image_mean", "a list of 3 numbers")
    return {
        "resample": resample,
        "rescale": processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1.0,
        "mean": processor.per_layer("image_mean", 3) if normalizes else [0.0] * 3,
        "deviation": processor.numbers("image_std", 3) if normalizes else [1.0] * 3,
    }


def require_same(processor: ConfigFields, name: str, value: int) -> None:
    if processor.count(name, value) != value:
        raise processor.refuse(name, f"{value}, as in vision_config")
