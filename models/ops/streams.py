"""Ops on a residual of several streams, which lie side by side in a token's row."""

from precast.models.ops.declaration import Op, Tensor, rows_of, width_of


class OnStreams(Op, frozen=True):
    row_wise = True
    streams: int
    width: int
    """That of one stream."""


class MeanOfStreams(OnStreams, frozen=True):
    pass


def mean_of_streams(x: Tensor, streams: int) -> Tensor:
    op = MeanOfStreams(streams, width_of(x) // streams)
    return op([x], rows_of(x, op.width))


class AddToStreams(OnStreams, frozen=True):
    pass


def add_to_streams(x: Tensor, values: Tensor, shares: Tensor) -> Tensor:
    """Add `values` to each stream of x, times that stream's share."""
    return AddToStreams(width_of(shares), width_of(values))([x, values, shares], x.ty)


class DotStreams(OnStreams, frozen=True):
    pass


def dot_streams(first: Tensor, second: Tensor, streams: int) -> Tensor:
    """Return the dot product of each stream of one with the same stream of the other."""
    return DotStreams(streams, width_of(first) // streams)([first, second], rows_of(first, streams))
