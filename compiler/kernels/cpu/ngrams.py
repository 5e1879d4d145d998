"""From tokens to the rows of a table of n-grams."""

from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.cpu.builder import Builder
from precast.compiler.kernels.hashing import hashed_rows
from precast.models.ops import HashNgrams


def mark_tokens(width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    ids, outputs = builder.tensor("ids", (tokens,), "int32"), builder.tensor("marks", (tokens, width), "float32")
    with builder.loop(tokens) as token, builder.loop(width) as column:
        (outputs + 4 * (token * width + column)).store((ids.integer(token) + 1).astype("float32"))
    return builder.finish()


def hash_ngrams(op: HashNgrams) -> PrimFunc:
    builder, tokens, length, heads = Builder(), size("tokens"), len(op.multipliers), len(op.sizes)
    marks = builder.tensor("marks", (tokens, length), "float32")
    outputs = builder.tensor("rows", (tokens, heads), "int32")
    with builder.loop(tokens) as token:
        own = [(marks + 4 * (token * length + age)).load("float32") for age in range(length)]
        for head, row in enumerate(hashed_rows(op, own, builder.let)):
            (outputs + 4 * (token * heads + head)).store(row)
    return builder.finish()
