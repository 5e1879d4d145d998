"""What the kernels of a mixture of experts agree on, for any device.

Choice `token * chosen + slot` is one expert of one token. A plan lists a step's choices expert by expert, in runs.
"""

from dataclasses import dataclass
from typing import Any

from precast.compiler.kernels.builder import Expr
from precast.compiler.weights.quantization.formats import Packing
from precast.models.ops import slot_width


@dataclass(frozen=True)
class Experts:
    """`count` matrices of one packing, end to end.

    The kernel takes the activations, the plan and the matrices, and writes a slot for each choice. If `gated`, it
    takes a second set of matrices, and the two products meet in `gate`.
    """

    matrix: Packing
    count: int
    chosen: int
    shared_input: bool
    """Whether a token's experts all read its row, or each its own slot of it."""
    gated: bool = False
    gate: str = "swiglu"

    @property
    def input_slot(self) -> int:
        return self.matrix.columns if self.shared_input else slot_width(self.matrix.columns)

    @property
    def input_width(self) -> int:
        return self.input_slot * (1 if self.shared_input else self.chosen)


class Plan:
    """Pointers to the arrays of int32 in a plan for some number of choices."""

    def __init__(self, start: Any, choices: Expr) -> None:
        self.runs = start
        """One value: how many runs there are."""
        self.order, self.run_experts, self.run_starts, self.run_lengths = (
            start + 4 * (1 + array * choices) for array in range(4)
        )
