"""The back end for CUDA and Metal."""

from precast.compiler.kernels.backend import Backend
from precast.compiler.kernels.gpu import (
    activations,
    attention,
    bandwidth,
    delta,
    embedding,
    experts,
    latent,
    linear,
    logits,
    pages,
    rope,
    routers,
    rows,
    states,
)

_MODULES = (attention, bandwidth, delta, embedding, experts, latent, linear, logits, pages, rope, routers, rows, states)

GPU_BACKEND = Backend(_MODULES, lambda _, width: activations.row_bytes(width), on_gpu=True)
