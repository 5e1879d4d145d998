"""Rounding a matrix so that its products with some inputs change least. Any host writes the same bytes.

Each column is first scaled by the fourth root of its mean squared input, and each 32 columns are mixed by a Hadamard
matrix, which leaves weights that are nearly normal. The inputs get the inverse when the model runs. Columns are then
rounded in order, and the later ones make up for the errors of the earlier as far as their inputs are correlated.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Codes
from precast.compiler.codegen.jit import host_variant, load_kernels
from precast.compiler.formats import FITTED, GROUP, TILE_ROWS, round_up
from precast.compiler.kernels.cpu.cholesky import cholesky
from precast.compiler.kernels.cpu.feedback_search import PITCH, SPAN, feedback_search
from precast.compiler.kernels.cpu.rotation import rotate_columns
from precast.compiler.weights.quantization.encode import Bytes, Floats, as_tiles, encode_matrix, encode_vector
from precast.compiler.weights.quantization.packing import pack
from precast.runtime.bundle.manifest import TensorFormat

PRIOR_TOKENS = 600
"""Imagined inputs with no correlations, which are added to the real ones so that rounding is not fitted to chance."""
_GRAM_ROWS = 2048

Doubles = NDArray[np.float64]


def _floored(squares: Doubles) -> Doubles:
    """A column that the text has left unused may matter later."""
    return squares + max(float(np.median(squares)) / 100, squares.max() * 1e-12, 1e-30)


def choose_rotation(squares: Doubles) -> Floats:
    """Return the factors of the inputs, given their mean squares. Their signs are arbitrary, to break up patterns."""
    squares = _floored(squares)
    signs = np.frombuffer(hashlib.shake_128().digest(len(squares)), np.uint8) % 2 * 2.0 - 1
    return np.asarray(signs * np.sqrt(np.sqrt(np.median(squares) / squares)), np.float32)


class Rounding:
    """How to round the rows of the matrices that read some `inputs`, whose columns have some mean `squares`."""

    def __init__(self, inputs: Floats, squares: Doubles, rotation: Floats | None) -> None:
        self._rotation, columns = rotation, round_up(len(squares), GROUP)
        self._feedback, self._costs = np.zeros((columns, PITCH), np.float32), np.zeros(columns, np.float32)
        prior = PRIOR_TOKENS * _floored(squares)
        for first in range(0, columns, SPAN):
            span = slice(first, first + SPAN)
            hessian = _gram(inputs[:, span]) + np.diag(prior[span])
            matrix = (hessian / prior.max()).astype(np.float32)
            if rotation is not None:
                matrix = _rotate(_rotate(matrix, rotation[span]).T, rotation[span])
            shares, self._costs[span] = _factorize(matrix)
            self._feedback[span, : len(shares)] = shares

    def encode(self, rows: Floats, format: TensorFormat) -> Bytes:
        if format not in FITTED:
            return encode_matrix(self._rotated(rows), format)
        _, codes, levels, factors = self._search(rows, format)
        return pack(Codes(format, _as_rows(codes), [_as_rows(levels)], [_as_rows(factors).view(np.float16)]))

    def errors(self, rows: Floats, format: TensorFormat) -> Floats:
        """Return the rows less what `encode` makes of them, in the checkpoint's own basis."""
        errors = _as_rows(self._search(rows, format)[0])[: len(rows), : rows.shape[1]]
        if self._rotation is None:
            return errors
        return _rotate(errors, np.ones_like(self._rotation)) * self._rotation

    def _rotated(self, rows: Floats) -> Floats:
        return rows if self._rotation is None else _rotate(rows, np.reciprocal(self._rotation))

    def _search(self, rows: Floats, format: TensorFormat) -> tuple[NDArray[Any], ...]:
        tiles = as_tiles(self._rotated(rows))
        codes, levels = np.empty(tiles.shape, np.uint8), np.empty((*tiles.shape[:2], TILE_ROWS), np.int8)
        factors = np.empty((len(tiles), TILE_ROWS), np.uint16)
        _kernel(_search_kernel, format)(tiles, self._feedback, self._costs, codes, levels, factors)
        return tiles, codes, levels, factors


def _as_rows(tiles: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(tiles.reshape(len(tiles), -1, TILE_ROWS).swapaxes(1, 2)).reshape(
        len(tiles) * TILE_ROWS, -1
    )


def _gram(inputs: Floats) -> Doubles:
    """Multiply whole numbers of 19 bits, whose sums are exact in whatever order the host's BLAS takes them."""
    largest = np.maximum(inputs.max(axis=0, initial=0), -inputs.min(axis=0, initial=0))
    units, total = np.ldexp(1.0, np.frexp(largest)[1] - 19), np.zeros((len(largest), len(largest)))
    for first in range(0, len(inputs), _GRAM_ROWS):
        whole = inputs[first : first + _GRAM_ROWS] * (1 / units)
        total += np.rint(whole, out=whole).T @ whole
    return np.asarray(total * units * units[:, None])


def _factorize(hessian: Floats) -> tuple[Floats, Floats]:
    """Return A' and D, where H = (1 + A) D (1 + A)' and A is strictly upper triangular. H is padded to whole groups."""
    order = round_up(len(hessian), GROUP)
    padded = np.eye(order, order + 16, dtype=np.float32) * hessian.diagonal().min()
    padded[order - len(hessian) :, order - len(hessian) : order] = hessian[::-1, ::-1]
    _kernel(cholesky)(padded)
    roots = padded.diagonal()
    return (np.triu(padded[:, :order], 1) / roots[:, None])[::-1, ::-1], np.square(roots[::-1])


def _rotate(rows: Floats, factors: Floats) -> Floats:
    rotated, columns = np.empty(rows.shape, np.float32), len(factors)
    _kernel(rotate_columns, 1, columns, columns)(np.ascontiguousarray(rows), encode_vector(factors), rotated)
    return rotated


def _search_kernel(format: TensorFormat) -> Any:
    return feedback_search(host_variant().instructions, format)


@cache
def _kernel(generate: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    return load_kernels({"main": generate(*arguments)}).kernel("main")
