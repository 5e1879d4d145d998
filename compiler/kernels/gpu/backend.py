"""The back end for CUDA and Metal."""

from precast.compiler.kernels.backend import Backend
from precast.compiler.kernels.gpu.activations import row_bytes

GPU_BACKEND = Backend("precast.compiler.kernels.gpu", lambda _, width: row_bytes(width), on_gpu=True)
