"""The back end for CPUs."""

from precast.compiler.kernels.backend import Backend
from precast.compiler.kernels.cpu.activations import operand_bytes
from precast.compiler.kernels.cpu.instructions import InstructionSet


def cpu_backend(instructions: InstructionSet) -> Backend:
    return Backend("precast.compiler.kernels.cpu", operand_bytes, instructions)
