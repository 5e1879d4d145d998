"""A mixture of experts: planning a step's choices, multiplying by the chosen ones only, and mixing the results.

A product is summed as in `products.py`, so it does not depend on the other tokens of its expert. The host never learns
which experts were chosen: it launches as many blocks as there could be runs, and the spare ones return at once.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from tvm import tirx

from precast.compiler.formats import Packing
from precast.compiler.kernels.builder import Expr, PrimFunc, pieces, quotient, remainder, size, smaller
from precast.compiler.kernels.gpu import activations
from precast.compiler.kernels.gpu.builder import Builder, Pointer
from precast.compiler.kernels.gpu.instructions import Instructions
from precast.compiler.kernels.gpu.primitives import WARP, equal, fma, integer, real, select, wide
from precast.compiler.kernels.gpu.products import TILE_TOKENS, BlockShape, Panel, Products
from precast.compiler.kernels.layouts import ExpertTensors, Plan
from precast.models.ops import Experts, plan_width, slot_width

RUN_CHOICES = 32
WARPS = 8
_SEVERAL = BlockShape("split", TILE_TOKENS + 1, 2, RUN_CHOICES, bytes_ahead=1200)
"""A token chooses an expert at most once, so a run is never longer than the step."""


def _first_run(choices: Expr, expert: Expr) -> Expr:
    """Number an expert's first run from the choices of all earlier experts, with no count for each of them.

    Both bounds leave every expert room for its runs, and so does the smaller. Spare runs are empty.
    """
    return smaller(choices, quotient(choices, RUN_CHOICES) + expert)


def plan_experts(experts: int, chosen: int) -> PrimFunc:
    """A block gathers the choices of one expert, in order. Each of its threads searches a stretch of them."""
    builder, tokens, threads = Builder(), size("tokens"), WARP * WARPS
    choices, total = builder.tensor("choices", (tokens, chosen), "int32"), integer(tokens) * chosen
    plan = Plan(builder.tensor("plan", (tokens, plan_width(chosen)), "int32"), total)
    with builder.launch(experts, warps=WARPS) as thread:
        expert, first = thread.x, builder.let(thread.index * pieces(total, threads))
        stretch = builder.let(smaller(total - first, pieces(total, threads)))
        earlier, own = builder.register(integer(0)), builder.register(integer(0))
        with builder.loop(stretch) as at:
            choice = choices.integer(first + at)
            earlier.value += integer(choice < expert)
            own.value += integer(equal(choice, expert))
        counts = builder.shared(threads, "int32")
        counts[thread.index] = own.value
        start, count = (thread.across_block(each.value, tirx.Add) for each in (earlier, own))
        with builder.when(own.value > 0):
            place = builder.register(start)
            with builder.loop(thread.index) as other:
                place.value += counts[other]
            with builder.loop(stretch) as at, builder.when(equal(choices.integer(first + at), expert)):
                (plan.order + 4 * place.value).store(first + at)
                place.value += 1
        first_run = builder.let(_first_run(start, expert))
        with thread.share(_first_run(start + count, expert + 1) - first_run) as turn:
            run, done = builder.let(first_run + turn), builder.let(smaller(turn * RUN_CHOICES, count))
            (plan.run_experts + 4 * run).store(expert)
            (plan.run_starts + 4 * run).store(start + done)
            (plan.run_lengths + 4 * run).store(smaller(count - done, RUN_CHOICES))
    return builder.finish()


def experts(instructions: Instructions, packings: Sequence[Packing], op: Experts) -> PrimFunc:
    return _Generator(instructions, packings, op).generate()


class _Generator(Products):
    def __init__(self, instructions: Instructions, packings: Sequence[Packing], op: Experts) -> None:
        super().__init__(instructions, packings, op.epilogue)
        builder, tokens = self.builder, size("tokens")
        self.op, self.tokens, self.width = op, integer(tokens), slot_width(self.packing.rows)
        self.input_bytes = activations.row_bytes(op.input_width)
        self.inputs = builder.tensor("inputs", (tokens, self.input_bytes), "uint8")
        self.plan = Plan(builder.tensor("plan", (tokens, plan_width(op.chosen)), "int32"), self.tokens * op.chosen)
        self.tensors = ExpertTensors(builder, packings, op)
        self.outputs = builder.tensor("outputs", (tokens, op.chosen * self.width), "float32")

    def generate(self) -> PrimFunc:
        self.by_size(self.tokens, self.shapes(_SEVERAL, RUN_CHOICES), self.launch)
        return self.builder.finish()

    def launch(self, shape: BlockShape) -> None:
        builder, op, plan = self.builder, self.op, self.plan
        runs, panels = _first_run(self.tokens * op.chosen, op.count), -(-self.width // shape.rows)
        with (
            builder.launch(runs, panels, warps=shape.warps, resident_blocks=shape.resident_blocks) as thread,
            builder.when(plan.run_lengths.integer(thread.x) > 0),
        ):
            start, count = plan.run_starts.integer(thread.x), plan.run_lengths.integer(thread.x)
            expert = plan.run_experts.integer(thread.x)
            matrices = [(matrix + wide(expert) * wide(self.packing.size)).pin() for matrix in self.tensors.weights]
            # Only a plain block can be shorter than a run.
            with builder.loop(count) if shape.method == "plain" else nullcontext(0) as done:
                order = (plan.order + 4 * (start + done)).pin()
                panel = Panel(
                    matrices,
                    integer(self.width),
                    builder.let(thread.y * shape.tiles),
                    builder.let(smaller(count, shape.tokens)),
                    lambda place: self.operand(order.integer(place)),
                    lambda place, row, totals: self.finish(expert, order.integer(place), row, totals),
                )
                self.multiply(thread, shape, panel)
                if shape.method == "plain":
                    builder.barrier()

    def token_row(self, choice: Expr) -> Pointer:
        return self.inputs.at(quotient(choice, self.op.chosen) * self.input_bytes)

    def operand(self, choice: Expr) -> Pointer:
        slot = 0 if self.op.shared_input else remainder(choice, self.op.chosen)
        return self.token_row(choice).at(2 * self.op.input_slot * slot)

    def finish(self, expert: Expr, choice: Expr, row: Expr, totals: list[Expr]) -> None:
        """Rows that pad a matrix are zeros, so the rest of a slot is zeros, or what the epilogue makes of them."""
        scale = (self.token_row(choice) + activations.scale_offset(self.op.input_width)).real()
        values = [self.builder.let(total * scale) for total in totals]
        rows = self.packing.rows
        for layer, biases in enumerate(self.tensors.biases):
            values[layer] += select(row < rows, biases.real(expert * rows + smaller(row, rows - 1)), real(0))
        (self.outputs + 4 * (choice * self.width + row)).store(self.result(values))


def mix(width: int, chosen: int) -> PrimFunc:
    builder, tokens, stride = Builder(), size("tokens"), slot_width(width)
    inputs = builder.tensor("inputs", (tokens, chosen * stride), "float32")
    shares = builder.tensor("shares", (tokens, chosen), "float32")
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.launch(tokens, warps=WARPS) as thread, thread.share(width) as column:
        total = real(0)
        for choice in (thread.x * chosen + slot for slot in range(chosen)):
            total = builder.let(fma(inputs.real(choice * stride + column), shares.real(choice), total))
        (outputs + 4 * (thread.x * width + column)).store(total)
    return builder.finish()
