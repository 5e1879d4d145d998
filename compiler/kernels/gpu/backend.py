"""The back end for CUDA and Metal."""

from precast.compiler.kernels.backend import Backend
from precast.compiler.kernels.gpu.activations import row_bytes
from precast.compiler.kernels.gpu.instructions import INSTRUCTIONS


def gpu_backend(device: str) -> Backend:
    return Backend("precast.compiler.kernels.gpu", lambda _, width: row_bytes(width), INSTRUCTIONS[device], on_gpu=True)
