"""What every back end's kernels agree on: cache pages, recurrent states, routing plans and a matmul's parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, cast

from precast.compiler.formats import GROUP, LINE, Packing, round_up
from precast.compiler.kernels.builder import Address, BaseBuilder, Expr, quotient, remainder, size, smaller
from precast.models.ops import Budget, Experts, Linear, PageShape, StateArray

PAGE_TOKENS = 16
KEYS, VALUES = 0, 1

_ELEMENTS = {
    "f32": ("float32", 4),
    "f16": ("float16", 2),
    "bf16": ("bfloat16", 2),
    "q8": ("int8", 1),
    "q12": ("int16", 2),
}


@dataclass(frozen=True)
class PageLayout(PageShape):
    """The layout of a cache page.

    A page is an array [layer][KV head] of slabs, and a slab holds one head of 16 positions:

        keys[dimension][16 positions], so that a vector spans the positions
        values[16 positions][dimension]
        for q8, key scales and value scales, each float32[group of 32 dimensions][16 positions]

    q12 has keys of 16 bits and values of 8, with one scale for a head's key and one for its value. The two terms of a
    sum that follow each other lie side by side: keys[pair of dimensions][16 positions][2], and
    values[8 pairs of positions][dimension][2].

    Dimensions are padded with zeros to a multiple of 16. A latent slab has no values or value scales, since the last
    dimensions of its keys serve as values.
    """

    def element(self, side: int = KEYS) -> str:
        return self._element(side)[0]

    def element_bytes(self, side: int = KEYS) -> int:
        return self._element(side)[1]

    def _element(self, side: int) -> tuple[str, int]:
        return _ELEMENTS["q8" if self.paired and side == VALUES else self.dtype]

    @property
    def padded_size(self) -> int:
        return round_up(self.head_size, 16)

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def sides(self) -> int:
        """Keys and values, or keys alone."""
        return 1 if self.latent else 2

    def side_bytes(self, side: int) -> int:
        return PAGE_TOKENS * self.padded_size * self.element_bytes(side)

    def start_of(self, side: int) -> int:
        """Where in a slab its keys or its values start. The scales follow the last side."""
        return sum(map(self.side_bytes, range(side)))

    @property
    def scale_groups(self) -> int:
        return round_up(self.head_size, GROUP) // GROUP if self.dtype == "q8" else int(self.paired)

    @property
    def paired(self) -> bool:
        return self.dtype == "q12"

    @property
    def slab_bytes(self) -> int:
        return self.start_of(self.sides) + self.sides * 4 * PAGE_TOKENS * self.scale_groups

    @property
    def page_bytes(self) -> int:
        # An odd number of lines, or one head's slabs would all fall in the same few sets of a processor's cache.
        return self.layers * self.heads * self.slab_bytes | LINE


@dataclass(frozen=True)
class BaseSlab(Generic[Address]):
    """One head of one layer in one page. A `slot` is a position within the page, and a `side` is KEYS or VALUES."""

    layout: PageLayout
    start: Address

    def element(self, side: int, slot: Expr, dimension: Expr) -> Address:
        layout = self.layout
        outer, inner, width = (dimension, slot, PAGE_TOKENS) if side == KEYS else (slot, dimension, layout.padded_size)
        at = 2 * ((outer >> 1) * width + inner) + (outer & 1) if layout.paired else outer * width + inner
        return cast(Address, self.start + (layout.start_of(side) + at * layout.element_bytes(side)))

    def scale(self, side: int, slot: Expr, dimension: Expr) -> Address:
        layout, group = self.layout, side * self.layout.scale_groups
        group += 0 if layout.paired else quotient(dimension, GROUP)
        return cast(Address, self.start + (layout.start_of(layout.sides) + 4 * (group * PAGE_TOKENS + slot)))


def place_among_picks(position: Expr, budget: Budget) -> Expr:
    """Where the positions end that a token attends to under a budget, if they are numbered with no gaps."""
    return smaller(position, budget.blocks * budget.block_size - 1 + remainder(position + 1, budget.block_size))


def state_bytes(count: int, *extents: int) -> int:
    """The size of one float32 array of a recurrent state. All its dimensions but the first are padded."""
    return 4 * count * math.prod(round_up(extent, 16) for extent in extents)


@dataclass(frozen=True)
class StateLayout(StateArray):
    """Where an array lies in a slot, which holds one sequence's recurrent state.

    A slot is an array of layers, and a layer holds its arrays in the order that it declares them. A convolution's last
    inputs lie oldest first, and a head's matrix in the order that a back end likes.
    """

    @property
    def entry_bytes(self) -> int:
        """The step along the array's first dimension."""
        return state_bytes(1, *self.shape[1:])

    @property
    def offset(self) -> int:
        return sum(state_bytes(*shape) for shape in self.shapes[: self.place])

    @property
    def layer_bytes(self) -> int:
        return sum(state_bytes(*shape) for shape in self.shapes)

    @property
    def slot_bytes(self) -> int:
        return self.layers * self.layer_bytes


LAYOUTS: dict[type, type] = {PageShape: PageLayout, StateArray: StateLayout}
"""What a kernel gets for the shape that an op states as its `layout`."""


class Plan:
    """Pointers to the arrays of int32 in a plan, which lists a step's choices expert by expert, in runs.

    Choice `token * chosen + slot` is one expert of one token.
    """

    def __init__(self, start: Any, choices: Expr) -> None:
        self.runs = start
        """One value: how many runs there are. A GPU leaves it unset, and makes its spare runs empty."""
        self.order, self.run_experts, self.run_starts, self.run_lengths = (
            start + 4 * (1 + array * choices) for array in range(4)
        )


class LinearTensors(Generic[Address]):
    """The parameters of a `Linear` that follow its input."""

    def __init__(self, builder: BaseBuilder[Address], tokens: Expr, packings: Sequence[Packing], op: Linear) -> None:
        self.layers = len(packings) if op.epilogue else 1
        """The matrices that meet in one output."""
        self.weights: list[Address] = []
        self.biases: list[Address] = []
        for packing in packings:
            self.weights.append(builder.tensor("weights", (packing.size,), "uint8"))
            if op.bias:
                self.biases.append(builder.vector("bias", packing.rows))
        others = op.epilogue.operands[self.layers :] if op.epilogue else ()
        self.operands = [builder.operand(tokens, operand) for operand in others]
        self.widths = [packing.rows for packing in packings[:: self.layers]]
        self.outputs = [builder.tensor("outputs", (tokens, width), "float32") for width in self.widths]


class ExpertTensors(Generic[Address]):
    """The parameters of an `Experts` that follow its plan."""

    def __init__(self, builder: BaseBuilder[Address], packings: Sequence[Packing], op: Experts) -> None:
        self.weights: list[Address] = []
        self.biases: list[Address] = []
        for packing in packings:
            self.weights.append(builder.tensor("weights", (op.count * packing.size,), "uint8"))
            if op.bias:
                self.biases.append(builder.vector("biases", op.count * packing.rows))


class SequenceTensors(Generic[Address]):
    """The parameters of an attention kernel that follow its pool."""

    def __init__(self, builder: BaseBuilder[Address]) -> None:
        self.count, self.table_width = size("sequences"), size("table_width")
        self.starts = builder.tensor("query_starts", (size("starts"),), "int32")
        self.lengths = builder.tensor("kv_lengths", (self.count,), "int32")
        self.table = builder.tensor("page_table", (self.count, self.table_width), "int32")
        self.layer = builder.scalar("layer")
