"""The hash of n-grams, which is the same integer arithmetic on every device."""

from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from precast.compiler.kernels.builder import Expr, remainder
from precast.models.ops import HashNgrams


def _long(number: int) -> Expr:
    return tirx.IntImm("int64", number)


def hashed_rows(op: HashNgrams, marks: Sequence[Expr], let: Callable[[Expr], Expr]) -> Iterator[Expr]:
    """Yield each head's row, as int32. Any marks give rows of the table."""
    own, *earlier = (let(mark.astype("int32").astype("int64") - 1) for mark in marks)
    mixed, later, heads, first = let(own * _long(op.multipliers[0])), None, len(op.sizes) // len(earlier), 0
    for age, token in enumerate(earlier):
        hidden = token < 0 if later is None else tirx.any(token < 0, tirx.EQ(later, _long(op.boundary)))
        later = let(tirx.Select(hidden, _long(op.boundary), token))
        mixed = let((mixed ^ (later * _long(op.multipliers[age + 1]))) & _long(2**63 - 1))
        for size in op.sizes[age * heads : (age + 1) * heads]:
            yield (remainder(mixed, _long(size)) + _long(first)).astype("int32")
            first += size
