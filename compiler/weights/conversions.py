"""Telling the user which of a checkpoint's quantized weights a bundle does not keep exactly."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from precast.compiler.checkpoints.base import Tensors
from precast.compiler.checkpoints.gguf.blocks import EXACT_FORMATS
from precast.compiler.checkpoints.gguf.checkpoint import GGUFCheckpoint
from precast.compiler.formats import BITS, order_name
from precast.compiler.weights.views import find_views
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.host.resources import format_bytes


def describe_lost_codes(checkpoint: Tensors, weights: Sequence[Weight], tensors: Sequence[Tensor]) -> Iterator[str]:
    """Yield a line for each kind of quantized safetensors that is rounded a second time."""
    formats, lost = {tensor.name: tensor.format for tensor in tensors}, Counter[str]()
    for weight in weights:
        format, reorders = formats[weight.name], order_name(weight.name) in formats
        for stored in (view.stored for view in find_views(weight, checkpoint) if view.stored.stays):
            if format.encoding == "int" and not stored.keeps_codes(format, reorders):
                lost[f"{stored.dtype}{' in act-order' * bool(stored.read_order)} to {format.bits} bits"] += 1
    for change, count in lost.items():
        yield f"Converting {count} of the matrices from {change}, which rounds them a second time."


def describe_conversions(
    file: GGUFCheckpoint, merged: Tensors, planned: Iterable[tuple[Weight, Tensor]], asked: bool
) -> Iterator[str]:
    """Yield a line for each converted type. `merged` is the file with any adapter; `asked`, whether --quant is why."""
    sizes: Counter[str] = Counter()
    converted: dict[tuple[str, int], set[str]] = defaultdict(set)
    for weight, tensor in planned:
        views = find_views(weight, merged)
        for name in (view.source for view in views if view.source in file.tensors):
            sizes[name] += tensor.size // len(views)
            if (stored := file.tensors[name]).format and not stored.keeps_codes(tensor.format):
                converted[stored.dtype, BITS[tensor.format]].add(name)

    def change(names: Collection[str]) -> str:
        before, after = sum(map(file.stored_size, names)), sum(sizes[name] for name in names)
        return f"from {format_bytes(before)} to {format_bytes(after)} ({after / before - 1:+.0%})"

    if not converted:
        return
    for (kind, bits), names in sorted(converted.items()):
        yield f"Converting {len(names)} {kind} tensor{'s' * (len(names) > 1)} to {bits}-bit weights, {change(names)}"
    remedy = (
        "Leave out --quant to keep the file's own" if asked else f"These are kept exactly: {', '.join(EXACT_FORMATS)}"
    )
    yield f"In all, the weights go {change(sizes)}, and the converted ones are rounded a second time. {remedy}."
