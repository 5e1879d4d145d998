"""Telling the user which of a file's quantized weights a bundle does not keep exactly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from precast.compiler.checkpoints.gguf.blocks import EXACT_FORMATS
from precast.compiler.checkpoints.gguf.checkpoint import GGUFCheckpoint
from precast.compiler.formats import BITS
from precast.runtime.bundle.manifest import Tensor
from precast.runtime.host.resources import format_bytes


def describe_conversions(checkpoint: GGUFCheckpoint, tensors: Sequence[Tensor], asked: bool) -> Iterator[str]:
    """Yield lines that name each converted type, with the change in size. `asked` says that --quant is the cause."""

    def change(group: Sequence[Tensor]) -> str:
        before = sum(checkpoint.stored_size(tensor.name) for tensor in group)
        after = sum(tensor.size for tensor in group)
        return f"from {format_bytes(before)} to {format_bytes(after)} ({after / before - 1:+.0%})"

    converted: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        stored = checkpoint.tensors[tensor.name]
        if stored.format and not stored.keeps_codes(tensor.format):
            converted[stored.dtype, BITS[tensor.format]].append(tensor)
    if not converted:
        return
    for (kind, bits), group in sorted(converted.items()):
        count = f"{len(group)} {kind} tensor{'s' * (len(group) > 1)}"
        yield f"Converting {count} to {bits}-bit weights, {change(group)}"
    remedy = (
        "Leave out --quant to keep the file's own" if asked else f"These are kept exactly: {', '.join(EXACT_FORMATS)}"
    )
    yield f"In all, the weights go {change(tensors)}, and the converted ones are rounded a second time. {remedy}."
