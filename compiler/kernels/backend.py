"""What lowering needs from a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from precast.compiler.formats import Packing
from precast.compiler.graph.passes.graph import Graph, Op
from precast.compiler.kernels.builder import PrimFunc
from precast.compiler.kernels.cpu.linear import Linear
from precast.compiler.kernels.layouts import Experts, PageLayout, StateLayout
from precast.models.ops import Tensor
from precast.runtime.bundle import manifest

Recipe = tuple[Callable[..., PrimFunc], *tuple[Hashable, ...]]
"""A kernel's generator and its arguments. Equal recipes share a kernel."""


def page_layout(op: Op, layouts: Sequence[PageLayout]) -> PageLayout:
    return PageLayout(**op.attributes["pages"]) if op.attributes.get("pages") else layouts[op.attributes["group"]]


@dataclass(frozen=True)
class Backend(ABC):
    tensors: Sequence[manifest.Tensor]
    layouts: Sequence[PageLayout]

    @abstractmethod
    def recipe(self, graph: Graph, op: Op) -> Recipe: ...

    @abstractmethod
    def operand_bytes(self, format: manifest.TensorFormat, width: int) -> int | None:
        """The size of a row of activations as a matrix of this format takes it, or None for plain float32."""

    def graph_passes(self) -> list[Any]:
        """These run after fusion."""
        return []

    def memory_passes(self) -> list[Any]:
        """These run once memory is planned."""
        return []

    @cached_property
    def formats(self) -> dict[str, manifest.TensorFormat]:
        return {tensor.name: tensor.format for tensor in self.tensors}

    def packing(self, graph: Graph, tensor: Tensor) -> Packing:
        weight = graph.weight(tensor)
        return Packing(self.formats[weight.name], *weight.shape[-2:])

    def state_layout(self, op: Op) -> StateLayout:
        return StateLayout(**op.attributes["state"])

    def linear_shape(self, graph: Graph, op: Op) -> Linear:
        weights = op.inputs[1 : -1 if op.attributes.get("residual") else None]
        matrices = weights[:: 2 if op.attributes["bias"] else 1]
        return Linear(tuple(self.packing(graph, matrix) for matrix in matrices), **op.attributes)

    def experts_shape(self, graph: Graph, op: Op) -> Experts:
        matrices = op.inputs[2]
        return Experts(self.packing(graph, matrices), graph.weight(matrices).shape[0], **op.attributes)
