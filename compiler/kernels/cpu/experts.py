"""A mixture of experts: multiplying by the chosen ones only, and mixing the results.

Each choice of a token has a slot of its own in the token's row, and a product is summed as in `linear.py`, so it
does not depend on the other tokens of its expert. The slots are mixed in order, the likeliest expert first.
"""

from collections.abc import Sequence

from precast.compiler.formats import Packing
from precast.compiler.kernels.builder import Expr, PrimFunc, quotient, remainder, size, smaller
from precast.compiler.kernels.cpu import activations, functions
from precast.compiler.kernels.cpu.builder import Builder, Pointer, index
from precast.compiler.kernels.cpu.instructions import InstructionSet
from precast.compiler.kernels.cpu.linear import BLOCK_TOKENS, Tiles
from precast.compiler.kernels.cpu.primitives import FLOATS, LANES, constant, first_lanes, fma, select, vector
from precast.compiler.kernels.layouts import ExpertTensors, Plan
from precast.models.ops import Experts, plan_width, slot_width


def plan_experts(experts: int, chosen: int) -> PrimFunc:
    """A counting sort, which is too little work to share among threads."""
    builder, tokens = Builder(), size("tokens")
    choices = builder.tensor("choices", (tokens, chosen), "int32")
    plan = Plan(builder.tensor("plan", (tokens, plan_width(chosen)), "int32"), tokens * chosen)
    places = builder.stack(4 * experts)

    def put(array: Pointer, position: Expr, value: Expr) -> None:
        (array + 4 * position).store(index(value).astype("int32"))

    with builder.loop(experts) as expert:
        put(places, expert, 0)
    with builder.loop(tokens * chosen) as choice:
        put(places, choices.integer(choice), places.integer(choices.integer(choice)) + 1)
    filled, runs = builder.register(index(0)), builder.register(index(0))
    with builder.loop(experts) as expert:
        first, count = filled.value, places.integer(expert)
        with builder.loop(quotient(count + BLOCK_TOKENS - 1, BLOCK_TOKENS)) as run:
            put(plan.run_experts, runs.value, expert)
            put(plan.run_starts, runs.value, first + run * BLOCK_TOKENS)
            put(plan.run_lengths, runs.value, smaller(count - run * BLOCK_TOKENS, BLOCK_TOKENS))
            runs.value += 1
        put(places, expert, first)
        filled.value = first + count
    put(plan.runs, 0, runs.value)
    with builder.loop(tokens * chosen) as choice:
        expert = choices.integer(choice)
        put(plan.order, places.integer(expert), choice)
        put(places, expert, places.integer(expert) + 1)
    return builder.finish()


def experts(instructions: InstructionSet, packings: Sequence[Packing], op: Experts) -> PrimFunc:
    """A task is a few panels of one expert, and one run of the choices that fell on it."""
    builder, tokens, packing = Builder(), size("tokens"), packings[0]
    if packing.quantized:
        input_bytes = activations.row_bytes(op.input_slot)
        inputs = builder.tensor("inputs", (tokens, activations.row_bytes(op.input_width)), "uint8")
    else:
        input_bytes = 4 * op.input_slot
        inputs = builder.tensor("inputs", (tokens, op.input_width), "float32")
    plan = Plan(builder.tensor("plan", (tokens, plan_width(op.chosen)), "int32"), tokens * op.chosen)
    tensors = ExpertTensors(builder, packings, op)
    width = slot_width(packing.rows)
    outputs = builder.tensor("outputs", (tokens, op.chosen * width), "float32")

    tiles = Tiles(builder, instructions, packing)
    panels, runs, matrices = width // tiles.panel_rows, plan.runs.integer(0), tensors.weights
    tasks = tiles.count_tasks(panels, len(matrices), tokens * op.chosen <= runs * tiles.tile_tokens, runs)
    with builder.parallel(runs * tasks) as task:
        run, own = builder.let(quotient(task, tasks)), builder.let(remainder(task, tasks))
        order, count = builder.pin(plan.order + 4 * plan.run_starts.integer(run)), plan.run_lengths.integer(run)
        expert = plan.run_experts.integer(run)

        def row(at: Expr) -> Pointer:
            return inputs.at(quotient(order.integer(at), op.chosen if op.shared_input else 1) * input_bytes)

        def find(number: Expr, layer: Expr) -> Pointer:
            return builder.choose(layer, matrices).at(expert * packing.size + number * tiles.panel_bytes)

        with tiles.multiply(panels, len(matrices), own, tasks, find, row, count) as (number, sums):
            biases = [
                _panel_of(each + 4 * packing.rows * expert, packing.rows, number, tiles.panel_rows)
                for each in tensors.biases
            ]
            # Rows that pad a matrix are zeros, so the rest of a slot is zeros, or what the epilogue makes of them.
            with builder.loop(count) as at:
                floats = vector("float32", tiles.panel_rows)
                values = [(layer + 4 * tiles.panel_rows * at).load(floats) for layer in sums]
                if biases:
                    values = [builder.let(value + bias) for value, bias in zip(values, biases, strict=True)]
                result = functions.evaluate(builder, op.epilogue.formula, values) if op.epilogue else values[0]
                (outputs + 4 * (order.integer(at) * width + number * tiles.panel_rows)).store(result)
    return builder.finish()


def _panel_of(bias: Pointer, rows: int, number: Expr, panel_rows: int) -> Expr:
    """Load a panel's part of one expert's bias, with zeros where the next expert's begins."""
    builder, floats = bias.builder, vector("float32", panel_rows)
    if rows == slot_width(rows):
        return (bias + 4 * panel_rows * number).load(floats)
    padded = builder.stack(4 * panel_rows)
    with builder.loop(panel_rows) as lane:
        row = builder.let(number * panel_rows + lane)
        (padded + 4 * lane).store(select(row < rows, (bias + 4 * smaller(row, rows - 1)).load("float32"), 0.0))
    return padded.load(floats)


def mix(width: int, chosen: int) -> PrimFunc:
    builder, tokens, stride = Builder(), size("tokens"), slot_width(width)
    inputs = builder.tensor("inputs", (tokens, chosen * stride), "float32")
    shares = builder.tensor("shares", (tokens, chosen), "float32")
    outputs = builder.tensor("outputs", (tokens, width), "float32")
    with builder.parallel_rows(tokens) as token:
        for start, count in builder.chunks(width, LANES):
            total = builder.register(constant(0))
            with builder.loop(chosen) as slot:
                choice = builder.let(token * chosen + slot)
                values = (inputs + 4 * (choice * stride + start)).load(FLOATS)
                total.value = fma(values, (shares + 4 * choice).load("float32"), total.value)
            (outputs + 4 * (token * width + start)).store(first_lanes(total.value, count))
    return builder.finish()
