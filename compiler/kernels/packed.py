"""What the back ends share of the kernels over packed sequences: their parameters."""

from typing import Generic

from precast.compiler.kernels.builder import Address, BaseBuilder, Expr, size
from precast.models.ops import CachelessAttention, Pool


class AttentionTensors(Generic[Address]):
    """Declares the parameters of `CachelessAttention`."""

    def __init__(self, builder: BaseBuilder[Address], op: CachelessAttention) -> None:
        self.tokens = tokens = size("tokens")
        self.width, self.kv_width = op.heads * op.head_size, op.kv_heads * op.head_size
        self.queries = builder.tensor("queries", (tokens, self.width), "float32")
        self.keys = builder.tensor("keys", (tokens, self.kv_width), "float32")
        self.values = builder.tensor("values", (tokens, self.kv_width), "float32")
        self.starts, self.sequences = declare_starts(builder)
        if op.relative:
            self.table = builder.vector("table", op.relative[0])
            self.buckets = builder.tensor("buckets", (2 * op.relative[1] + 1,), "int32")
        shapes = [
            [extent if differs else 1 for extent, differs in zip((op.heads, tokens, tokens), varies, strict=True)]
            for varies in op.biases
        ]
        self.biases = [builder.tensor("bias", shape, "float32") for shape in shapes]
        self.outputs = builder.tensor("outputs", (tokens, self.width), "float32")


class NumberingTensors(Generic[Address]):
    def __init__(self, builder: BaseBuilder[Address]) -> None:
        tokens = size("tokens")
        self.ids = builder.tensor("ids", (tokens,), "int32")
        self.starts, self.sequences = declare_starts(builder)
        self.positions = builder.tensor("positions", (tokens,), "int32")


class PoolTensors(Generic[Address]):
    def __init__(self, builder: BaseBuilder[Address], op: Pool) -> None:
        self.inputs = builder.tensor("inputs", (size("tokens"), op.width), "float32")
        self.starts, self.sequences = declare_starts(builder)[0], size("sequences")
        self.firsts = builder.tensor("firsts", (self.sequences,), "int32")
        self.outputs = builder.tensor("outputs", (self.sequences, op.width * len(op.modes)), "float32")


def declare_starts(builder: BaseBuilder[Address]) -> tuple[Address, Expr]:
    """Return the starts, and the number of sequences."""
    edges = size("edges")
    return builder.tensor("starts", (edges,), "int32"), edges - 1
