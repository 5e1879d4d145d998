"""The back end for CPUs."""

from precast.compiler.kernels.backend import Backend
from precast.compiler.kernels.cpu import (
    activations,
    attention,
    bandwidth,
    delta,
    embedding,
    encoder,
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
from precast.compiler.kernels.cpu.instructions import InstructionSet

_MODULES = (
    attention,
    bandwidth,
    delta,
    embedding,
    encoder,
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


def cpu_backend(instructions: InstructionSet) -> Backend:
    return Backend(_MODULES, activations.operand_bytes, instructions)
