"""All of a model's weights, in the order of a bundle."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.formats import F32, Q4, order_name, packed_size
from precast.compiler.graph.passes.graph import graphs
from precast.compiler.graph.tracing import trace_head, trace_step
from precast.compiler.weights.calibration import measure_importance
from precast.compiler.weights.quantization.encode import Bytes, Floats, encode_matrix, encode_vector
from precast.compiler.weights.tensors import encode_tensor, plan_tensor
from precast.compiler.weights.views import find_views
from precast.models.layers.decoder import Decoder
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Quantization, Tensor


def model_weights(model: Decoder) -> list[Weight]:
    """In order of first use."""
    modules = (trace_step(model, "f16"), trace_head(model))
    return list(dict.fromkeys(w for module in modules for graph in graphs(module).values() for w in graph.weights()))


def plan_tensors(model: Decoder, checkpoint: Checkpoint, quant: Quantization) -> tuple[Tensor, ...]:
    """The model's weights, and after them the order of each matrix whose columns act-order has sorted."""
    tensors, orders = [], []
    for weight in model_weights(model):
        # Experts share their input, and an embedding has none.
        reorders = len(weight.shape) == 2 and weight.role != "vocabulary"
        tensors.append(tensor := plan_tensor(weight, checkpoint, quant, reorders))
        stored = find_views(weight, checkpoint)[0].stored if reorders else None
        if stored and stored.read_order and stored.keeps_codes(tensor.format, reorders):
            orders.append(Tensor(order_name(weight.name), weight.shape[1:], F32, packed_size(weight.shape[1:], F32)))
    return (*tensors, *orders)


def _calibrated(importance: Floats, expert: int, rows: Floats) -> Bytes:
    return encode_matrix(rows, Q4, np.atleast_2d(importance)[expert])


def encode_tensors(
    model: Decoder, checkpoint: Checkpoint, tensors: Sequence[Tensor], calibration: Sequence[int] | None
) -> Iterator[Bytes]:
    """Yield pieces that, one after another, are the tensors in order."""
    measurements = measure_importance(model, checkpoint, calibration) if calibration else None
    measured: dict[str, Floats] = {}
    weights, names = model_weights(model), {tensor.name for tensor in tensors}
    for weight, tensor in zip(weights, tensors[: len(weights)], strict=True):
        while measurements and tensor.format == Q4 and tensor.name not in measured:
            measured.update([next(measurements)])
        importance = measured.pop(tensor.name, None)
        encoder = partial(_calibrated, importance) if importance is not None and tensor.format == Q4 else None
        yield from encode_tensor(weight, checkpoint, tensor, encoder, order_name(weight.name) in names)
    for weight in weights:
        if order_name(weight.name) in names and (read_order := find_views(weight, checkpoint)[0].stored.read_order):
            yield encode_vector(read_order())
