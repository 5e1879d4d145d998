"""The functions that a compiled library exports, as the rest of the runtime sees them."""

from collections.abc import Sequence, Sized
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


class Program(Protocol):
    """A library with its weights and its pools. Nothing here checks an index: that is the executor's job.

    Calls come from one thread at a time. An array that a function returns is valid until its next call.
    """

    @property
    def pools(self) -> Sequence[Sized]:
        """For each cache group, [pages, page_bytes]. On a CPU, a page costs memory only once it is written."""

    def step(
        self,
        tokens: Ints,
        positions: Ints,
        query_starts: Ints,
        kv_lengths: Ints,
        output_rows: Ints,
        indices: Sequence[tuple[Ints, Ints]],
    ) -> Any:
        """Run T tokens of S sequences, and return the hidden states [R, width] of R >= 1 of them, to be sliced.

        `indices` holds `slots[T]` and `page_table[S, P]` for each paged cache group. A slot is
        `page * page_tokens + position % page_tokens`, and a table is padded with page 0.

        For a recurrent group it holds `state_in[S]` and `state_out[S]`: the rows of the pool with each sequence's state
        before and after its tokens. Row 0 reads as zeros, and is scratch to write. A sequence may write the row that
        it reads, but none that another reads or writes.
        """

    def head(self, hidden: Any) -> Any:
        """Return logits [R, vocab_size] for at most `Limits.head_rows` hidden states. `logits.py` reads them."""

    def exp(self, values: Floats) -> Floats:
        """Return e to the power of up to `vocab_size` values <= 0, with the same bits on any processor.

        Values below -87, -inf included, give 0.
        """

    def copy_pages(self, group: int, sources: Ints, destinations: Ints) -> None:
        """Copy cached positions from slots to slots. No slot may be among both."""

    def rotate_keys(self, group: int, slots: Ints, distance: int) -> None:
        """Make the keys in some slots as they would be `distance` positions later, or earlier if it is negative."""


class HostProgram(Program, Protocol):
    """A program on the CPU, whose hidden states and logits are writable arrays."""

    def log_softmax(self, logits: Floats) -> Floats:
        """Normalize at most `Limits.head_rows` rows of logits."""

    def top_k(self, values: Floats, k: int) -> Ints:
        """Return the ids [R, k] of the largest finite values of each row, best first, ties by id.

        `k` is from 1 to `Limits.top_k`, and at most `vocab_size`.
        """
