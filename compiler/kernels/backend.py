"""What lowering needs from a back end, and how it finds an op's kernel."""

import inspect
import pkgutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from msgspec.structs import asdict

from precast.compiler.formats import Packing
from precast.compiler.kernels.builder import PrimFunc
from precast.compiler.kernels.layouts import LAYOUTS
from precast.models.ops import Op
from precast.runtime.bundle.manifest import TensorFormat
from precast.runtime.errors import CompileError

Generator = Callable[..., PrimFunc]

Recipe = tuple[Generator, *tuple[Hashable, ...]]
"""A kernel's generator and its arguments. Equal recipes share a kernel."""


@cache
def _generators(package: str) -> dict[str, Generator]:
    return {
        name: function
        for file in pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
        for name, function in inspect.getmembers(import_module(file.name), inspect.isfunction)
        if function.__annotations__.get("return") is PrimFunc
    }


@dataclass(frozen=True)
class Backend:
    package: str
    """Its generators are the functions in this package's modules that return a `PrimFunc`, each named for its op."""
    operand_bytes: Callable[[TensorFormat, int], int | None]
    """The size of a row of activations, by its width, as a matrix of a format takes it, or None for plain float32."""
    instructions: Hashable = None
    on_gpu: bool = False

    def generator(self, name: str) -> Generator:
        if name not in _generators(self.package):
            raise CompileError(
                f"This model needs the op {name}, which has no {'GPU' if self.on_gpu else 'CPU'} kernel."
            )
        return _generators(self.package)[name]

    def recipe(self, op: Op, packings: tuple[Packing, ...]) -> Recipe:
        """A generator's parameters name what it takes: any of the op's attributes, or the whole `op`, the `packings`
        of the matrices that it reads, and the processor's `instructions`.
        """
        generate = self.generator(op.name)
        offered = asdict(op) | {"op": op, "packings": packings, "instructions": self.instructions}
        if shape := offered.get("layout"):
            offered["layout"] = LAYOUTS[type(shape)](**vars(shape))
        return generate, *(offered[name] for name in inspect.signature(generate).parameters)
