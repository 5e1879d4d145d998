"""All of a model's weights, in the order of a bundle."""

from collections.abc import Iterator, Sequence

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.formats import Q4
from precast.compiler.graph.passes.graph import graphs
from precast.compiler.graph.tracing import trace_head, trace_step
from precast.compiler.weights.calibration import measure_importance
from precast.compiler.weights.quantization.encode import Bytes, Floats
from precast.compiler.weights.tensors import encode_tensor, plan_tensor
from precast.models.layers.decoder import Decoder
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Quantization, Tensor


def model_weights(model: Decoder) -> list[Weight]:
    """In order of first use."""
    modules = (trace_step(model, "f16"), trace_head(model))
    return list(dict.fromkeys(w for module in modules for graph in graphs(module).values() for w in graph.weights()))


def plan_tensors(model: Decoder, checkpoint: Checkpoint, quant: Quantization) -> tuple[Tensor, ...]:
    return tuple(plan_tensor(weight, checkpoint, quant) for weight in model_weights(model))


def encode_tensors(
    model: Decoder, checkpoint: Checkpoint, tensors: Sequence[Tensor], calibration: Sequence[int] | None
) -> Iterator[Bytes]:
    """Yield pieces that, one after another, are the tensors in order."""
    measurements = measure_importance(model, checkpoint, calibration) if calibration else None
    measured: dict[str, Floats] = {}
    for weight, tensor in zip(model_weights(model), tensors, strict=True):
        while measurements and tensor.format == Q4 and tensor.name not in measured:
            measured.update([next(measurements)])
        yield from encode_tensor(weight, checkpoint, tensor, measured.pop(tensor.name, None))
