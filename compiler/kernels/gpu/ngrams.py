"""From tokens to the rows of a table of n-grams, with a block for each token."""

from precast.compiler.kernels.builder import PrimFunc, size
from precast.compiler.kernels.gpu.builder import Builder
from precast.compiler.kernels.gpu.primitives import equal, real
from precast.compiler.kernels.hashing import hashed_rows
from precast.models.ops import HashNgrams


def mark_tokens(width: int) -> PrimFunc:
    builder, tokens = Builder(), size("tokens")
    ids, outputs = builder.tensor("ids", (tokens,), "int32"), builder.tensor("marks", (tokens, width), "float32")
    with builder.launch(tokens, warps=1) as thread, thread.share(width) as column:
        (outputs + 4 * (thread.x * width + column)).store(real(ids.integer(thread.x) + 1))
    return builder.finish()


def hash_ngrams(op: HashNgrams) -> PrimFunc:
    builder, tokens, length, heads = Builder(), size("tokens"), len(op.multipliers), len(op.sizes)
    marks = builder.tensor("marks", (tokens, length), "float32")
    outputs = builder.tensor("rows", (tokens, heads), "int32")
    with builder.launch(tokens, warps=1) as thread, builder.when(equal(thread.index, 0)):
        own = [marks.real(thread.x * length + age) for age in range(length)]
        for head, row in enumerate(hashed_rows(op, own, builder.let)):
            (outputs + 4 * (thread.x * heads + head)).store(row)
    return builder.finish()
