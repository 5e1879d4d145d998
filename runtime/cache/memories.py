"""What some models ask of each memory: their device's, and under a split the CPU's too."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from msgspec.structs import replace

from precast.runtime.bundle.manifest import Manifest, Split
from precast.runtime.cache.groups import KINDS

WORKING_BYTES = 100_000_000
"""Set aside for activations, logits and requests."""
GPU_WORKING_BYTES = 250_000_000
"""On a GPU, for inputs, kernels and graphs, beside the workspace that a bundle records."""


@dataclass(frozen=True, slots=True)
class Demand:
    weight_bytes: int
    working_bytes: int
    cache_share: Fraction
    """Of the kind of cache that has the most of its layers in this memory."""

    def with_cache(self, cache_bytes: int) -> int:
        return self.weight_bytes + self.working_bytes + int(cache_bytes * self.cache_share)

    def room_for_cache(self, memory: int) -> int:
        """Return the largest cache, both of its sides counted, whose part here fits."""
        left = memory - self.with_cache(0)
        return left if left < 0 else int(left / self.cache_share) if self.cache_share else 2**62


def demands(manifests: list[Manifest]) -> tuple[Demand, Demand | None]:
    """Return the demand on the device, and any on the CPU beside a GPU."""
    weight_bytes = sum(manifest.resident_bytes for manifest in manifests)
    if manifests[0].target.device == "cpu":
        return Demand(weight_bytes, WORKING_BYTES, Fraction(1)), None
    whole, left = Counter[object](), Counter[object]()
    for decoder in (manifest.decoder for manifest in manifests):
        for group in decoder.cache_groups:
            whole[KINDS[group.kind], group.window] += group.page_bytes
            left[KINDS[group.kind], group.window] += group.page_bytes * decoder.split.layers_left(group) // group.layers
    shares = [Fraction(left[kind], size) for kind, size in whole.items()]
    working_bytes = sum(GPU_WORKING_BYTES + manifest.decoder.workspace_bytes for manifest in manifests)
    host_bytes = sum(manifest.host_bytes for manifest in manifests)
    host = Demand(host_bytes, WORKING_BYTES, max(shares)) if host_bytes else None
    return Demand(weight_bytes, working_bytes, 1 - min(shares)), host


def other_splits(manifest: Manifest) -> Iterator[Manifest]:
    """Yield a GPU's model as each split would have it, from the likely fastest to the slowest."""
    decoder = manifest.decoder
    # Experts are most of the weights and little of the work, so they leave first.
    for cpu_layers in range(decoder.layers + 1):
        split = Split(cpu_layers, cpu_experts=bool(decoder.chosen_experts))
        if split not in (Split(), decoder.split):
            yield replace(manifest, components=replace(manifest.components, decoder=replace(decoder, split=split)))
