"""Ops that read packed matrices, and the routing of tokens to experts."""

from dataclasses import dataclass, replace

from precast.models.ops.declaration import Op, Tensor, Weight, rows_of, width_of
from precast.models.ops.rows import Elementwise


class Embed(Op, frozen=True):
    count: int | None = None
    """Where a token has a row of ids: how many."""


def embed(tokens: Tensor, table: Weight) -> Tensor:
    """Look up an id for each token, or a row of ids, whose embeddings then lie side by side."""
    op = Embed(width_of(tokens) if len(tokens.ty.shape) > 1 else None)
    return op([tokens, table], rows_of(tokens, (op.count or 1) * table.shape[1]))


class Linear(Op, frozen=True):
    """It reads its input, then each matrix followed by any bias, and writes an output for each matrix."""

    row_wise = True
    bias: bool = False
    epilogue: Elementwise | None = None
    """Makes one output of all the products, which are its first operands. Its others are the last inputs."""


def linear(x: Tensor, matrix: Weight, bias: Weight | Tensor | None = None) -> Tensor:
    """x @ matrix.T + bias"""
    weights = [matrix] if bias is None else [matrix, bias]
    return Linear(bias is not None)([x, *weights], rows_of(x, matrix.shape[0]))


@dataclass(frozen=True)
class Routing:
    """The experts that each token has chosen."""

    plan: Tensor
    """The choices of all tokens, listed expert by expert."""
    choices: Tensor
    shares: Tensor
    """Both are [tokens, chosen]."""


def slot_width(width: int) -> int:
    """What one expert's output takes of a row. It is padded with zeros, so that no two are quantized together."""
    return -(-width // 32) * 32


def plan_width(chosen: int) -> int:
    return 4 * chosen + 1


class Route(Op, frozen=True):
    row_wise = True
    experts: int
    chosen: int
    renormalize: bool

    def routing(self, logits: Tensor, *weights: Weight) -> Routing:
        types = [rows_of(logits, self.chosen, "int32"), rows_of(logits, self.chosen)]
        choices, shares = self.emit([logits, *weights], types)
        return Routing(_plan(choices, self.experts), choices, shares)


def route(logits: Tensor, chosen: int, renormalize: bool) -> Routing:
    """Choose each token's likeliest experts."""
    return Route(width_of(logits), chosen, renormalize).routing(logits)


class RouteInGroups(Route, frozen=True):
    groups: int
    kept: int
    scale: float


def route_in_groups(
    logits: Tensor, bias: Weight, chosen: int, renormalize: bool, *, groups: int, kept: int, scale: float
) -> Routing:
    """Rank experts by sigmoid(logits) + bias, and choose among the `kept` groups whose best two add up highest.

    Ties go to the lower number. A share is the sigmoid, over the chosen ones' sum if `renormalize`, times `scale`.
    """
    return RouteInGroups(width_of(logits), chosen, renormalize, groups, kept, scale).routing(logits, bias)


class ScaleShares(Op, frozen=True):
    row_wise = True
    experts: int
    chosen: int


def scale_shares(routing: Routing, scales: Weight) -> Routing:
    """Multiply each share by a factor of its expert's own."""
    op = ScaleShares(scales.shape[0], width_of(routing.shares))
    return replace(routing, shares=op([routing.choices, routing.shares, scales], routing.shares.ty))


class ChooseAll(Op, frozen=True):
    chosen: int


def plan_heads(positions: Tensor, heads: int) -> Tensor:
    """Return a plan in which every token chooses 0, 1, 2 and so on, so that `experts` gives each head its matrix."""
    return _plan(ChooseAll(heads)([positions], rows_of(positions, heads, "int32")), heads)


class PlanExperts(Op, frozen=True):
    """A plan's rows are not tokens, but it moves with the `Experts` that read it."""

    row_wise = True
    experts: int
    chosen: int


def _plan(choices: Tensor, experts: int) -> Tensor:
    return PlanExperts(experts, width_of(choices))([choices], rows_of(choices, plan_width(width_of(choices)), "int32"))


class Experts(Op, frozen=True):
    """It reads its input, a plan, and `count` matrices that lie end to end, followed by any biases that do."""

    row_wise = True
    count: int
    columns: int
    chosen: int
    shared_input: bool
    """Whether a token's experts all read its row, or each its own slot of it."""
    epilogue: Elementwise | None = None
    """Has a set of matrices for each operand, and makes one output of their products."""
    bias: bool = False

    @property
    def input_slot(self) -> int:
        return self.columns if self.shared_input else slot_width(self.columns)

    @property
    def input_width(self) -> int:
        return self.input_slot * (1 if self.shared_input else self.chosen)


def experts(
    x: Tensor, plan: Tensor, matrices: Weight, biases: Weight | None = None, shared_input: bool = True
) -> Tensor:
    """Give each chosen expert a slot in the token's row, for its matrix times the row of x, or that slot of it."""
    (count, rows, columns), chosen = matrices.shape, width_of(plan) // 4
    op = Experts(count, columns, chosen, shared_input, bias=biases is not None)
    return op([x, plan, matrices, *([biases] if biases else [])], rows_of(x, chosen * slot_width(rows)))


class Mix(Op, frozen=True):
    row_wise = True
    width: int
    chosen: int


def mix(slots: Tensor, routing: Routing, width: int) -> Tensor:
    """Add up each token's slots, by their shares."""
    return Mix(width, width_of(routing.shares))([slots, routing.shares], rows_of(slots, width))
