"""Where each of a decoder's weights and caches lives."""

from dataclasses import dataclass, field

from precast.compiler.formats import order_name, rotation_name
from precast.models.layers.caches import Cache, Group
from precast.models.layers.decoder import Decoder, find_parts
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Split


def weight_layers(model: Decoder) -> dict[str, int]:
    """Return the layer of each weight. What comes before the first goes with that, and the head's are left out."""
    layers = {weight: number for number, block in enumerate(model.blocks) for weight in find_parts(Weight, block)}
    layers |= dict.fromkeys(find_parts(Weight, [model.embedding, model.layer_inputs]), 0)
    names = {weight.name: layer for weight, layer in layers.items() if weight.name != model.output.name}
    return names | {vector(name): layer for name, layer in names.items() for vector in (order_name, rotation_name)}


def cache_layers(model: Decoder) -> dict[Cache, int]:
    """Return the first layer that declares each cache."""
    last_first = reversed(list(enumerate(model.blocks)))
    return {cache: number for number, block in last_first for cache in find_parts(Cache, block)}


@dataclass(frozen=True)
class Placement:
    on_gpu: bool = False
    split: Split = field(default_factory=Split)

    def groups(self, model: Decoder) -> list[tuple[Group, bool]]:
        """List the cache groups, and whether a split leaves each on the CPU. One on both sides is cut in two."""
        layers = cache_layers(model)
        return [
            (Group(group.contents, caches), on_cpu)
            for group in model.groups
            for on_cpu in (False, True)
            if (caches := tuple(each for each in group.caches if (layers[each] < self.split.cpu_layers) == on_cpu))
        ]

    def cpu_weights(self, model: Decoder) -> list[str]:
        """Name the weights that a GPU's functions read on the CPU."""
        tables = {weight.name for weight in model.parts(Weight) if weight.role == "table"}
        layers = weight_layers(model).items() if self.on_gpu else ()
        return [name for name, layer in layers if self.split.leaves(name, layer, on_disk=name in tables)]


ON_A_CPU = Placement()
