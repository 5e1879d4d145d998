"""The most accurate weights of a given size, in two walks through the model.

The first measures each matrix's effect. It rounds a block's matrices to 3 bits, and carries the hidden states that
they give for a short probe through the rest of the unquantized model, to a KL divergence. That is shared among the
block's matrices by how far each one alone moves its output. The second walk rounds every matrix to its chosen format.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.formats import BF16, F32, FITTED, packed_size, rotation_name
from precast.compiler.weights.allocation import DISTORTION
from precast.compiler.weights.quantization.encode import Bytes, Floats, encode_matrix, encode_vector
from precast.compiler.weights.quantization.fitted import Rounding, choose_rotation
from precast.compiler.weights.stages import Block, Head, Inputs, Stage, State, Walk, first_states
from precast.compiler.weights.tensors import encode_tensor, plan_tensor, size_in
from precast.models.layers.decoder import Decoder
from precast.models.ops import Weight
from precast.runtime.bundle.manifest import Tensor, TensorFormat

PROBE_FORMAT = FITTED[1]
PROBE_TOKENS = 384
MEASURING_TOKENS = 1536
"""As many as the first walk rounds by. The probe is other text, or its errors would look too small."""

Roundings = Callable[[int], Rounding]
"""By the number of an expert."""
Trial = tuple[State, dict[Weight, float]]
"""The probe with some matrices rounded, and the share that each has in its error."""


def is_fitted(weight: Weight) -> bool:
    return weight.role in ("matrix", "vocabulary", "table")


def _for_inputs(inputs: Inputs, rotation: Floats | None) -> Roundings:
    sums, counts = inputs.squares
    return lru_cache(1)(lambda expert: Rounding(inputs.rows(expert), sums[expert] / counts[expert], rotation))


def _for_lookups(weight: Weight) -> Roundings:
    columns = weight.shape[-1]
    return lru_cache(1)(lambda _: Rounding(np.zeros((0, columns), np.float32), np.ones(columns), None))


def _add_rows(values: NDArray[Any]) -> NDArray[np.float64]:
    """Add in an order that no processor changes: NumPy's own sum may follow the width of its vectors."""
    total: NDArray[np.float64] = sum(values, np.zeros(values.shape[1:]))
    return total


def _sensitivities(reference: State, trials: Iterable[Trial]) -> dict[Weight, float]:
    """The states are predictions. A tied embedding is in two trials."""
    (logprobs, chances), totals = reference.values, defaultdict[Weight, float](float)
    for state, shares in trials:
        divergence = math.fsum(_add_rows(chances * (logprobs - state.values[0]))) / len(logprobs)
        for weight, share in shares.items():
            totals[weight] += share * max(divergence, 1e-9) / DISTORTION[PROBE_FORMAT]
    return dict(totals)


def _distance(first: State, second: State) -> float:
    """The squared change in the hidden states, each token's as a share of its own size."""
    reference, other = first.values[0].T.astype(np.float64), second.values[0].T
    return math.fsum(_add_rows(np.square(other - reference)) / (_add_rows(np.square(reference)) + 1e-30))


class Fitting:
    def __init__(self, model: Decoder, checkpoint: Checkpoint, tokens: Sequence[int]) -> None:
        self._model, self._checkpoint, self._tokens = model, checkpoint, tokens
        self._walk = Walk(model, checkpoint, self._as_floats)
        self._head: dict[Weight, Roundings] = {}
        """From the first walk, since a tied head is the first tensor of a bundle."""
        self._judged: list[State] = []
        self._judged_ids: list[list[int]] = []
        self._last: Stage | None = None

    def _as_floats(self, weight: Weight) -> Tensor:
        tensor = plan_tensor(weight, self._checkpoint, "none")
        if tensor.format.encoding != "int" or not is_fitted(weight):
            return tensor
        return replace(tensor, format=BF16, size=size_in(BF16, weight))

    def rotations(self) -> dict[Weight, Tensor]:
        """The vector of each matrix that takes rotated inputs. A lookup could not undo that, so the head does not."""
        vectors: dict[Weight, Tensor] = {}
        for stage in self._walk:
            for readers in stage.graph.matrix_readers().values():
                if matrices := [weight for weight in readers if weight.role == "matrix"]:
                    shape = matrices[0].shape[-1:]
                    vector = Tensor(rotation_name(matrices[0].name), shape, F32, packed_size(shape, F32))
                    vectors |= dict.fromkeys(matrices, vector)
        return vectors

    def _read(
        self, stage: Stage, states: list[State]
    ) -> tuple[list[State], dict[Weight, Roundings], dict[str, Floats]]:
        """Run a stage. Return how to round each of its matrices too, and the vectors of their rotations."""
        states, seen = stage.measure(states)
        roundings = {weight: _for_lookups(weight) for weight in stage.tensors if is_fitted(weight)}
        vectors: dict[str, Floats] = {}
        for readers, inputs in seen.items():
            if matrices := [weight for weight in readers if weight.role == "matrix"]:
                sums, counts = inputs.squares
                vectors[rotation_name(matrices[0].name)] = rotation = choose_rotation(_add_rows(sums) / counts.sum())
                roundings |= dict.fromkeys(matrices, _for_inputs(inputs, rotation))
            roundings |= {weight: _for_inputs(inputs, None) for weight in readers if weight.role == "vocabulary"}
        return states, roundings, vectors

    def measure(self, judged: Sequence[int], advance: Callable[[int], None]) -> dict[Weight, float]:
        """Return the sensitivities for `allocate`. `judged` is a text for `reference`, and `advance` counts stages."""
        model, tokens = self._model, self._tokens
        held_out = min(PROBE_TOKENS, len(tokens) // 4)
        states = first_states(model, tokens[: len(tokens) - held_out][:MEASURING_TOKENS], opening=1)
        probe = first_states(model, [tokens[0], *tokens[-held_out:]], opening=1)[0]
        self._judged = first_states(model, judged, opening=1)
        self._judged_ids = [state.values[0].tolist() for state in self._judged]
        trials: list[Trial] = []
        sensitivities: dict[Weight, float] = {}
        for stage in self._walk:
            states, roundings, _ = self._read(stage, states)
            after = stage.run(probe)
            fresh = self._try(stage, roundings, probe, after)
            carried = chain(((stage.run(state), shares) for state, shares in trials), fresh)
            if isinstance(stage, Head):
                self._head, self._last, sensitivities = roundings, stage, _sensitivities(after, carried)
            else:
                trials, probe, self._judged = list(carried), after, [stage.run(state) for state in self._judged]
            advance(1)
        return sensitivities

    def _try(self, stage: Stage, roundings: Mapping[Weight, Roundings], before: State, after: State) -> Iterator[Trial]:
        """A block has one trial for all its matrices, since each trial costs a run of the rest of the model."""

        def disturb(weight: Weight, expert: int, rows: Floats) -> Bytes:
            errors = roundings[weight](expert).errors(rows, PROBE_FORMAT)
            return encode_matrix(rows - errors, stage.tensors[weight].format)

        rounded = {weight: stage.pack(weight, partial(disturb, weight)) for weight in roundings}
        alone = ((weight, stage.run(before, {weight: packed})) for weight, packed in rounded.items())
        if not isinstance(stage, Block):
            yield from ((state, {weight: 1.0}) for weight, state in alone)
        elif distances := {weight: _distance(after, state) + 1e-30 for weight, state in alone}:
            total = math.fsum(distances.values())
            yield stage.run(before, rounded), {weight: each / total for weight, each in distances.items()}

    def encode(self, weights: Sequence[Weight], tensors: Sequence[Tensor]) -> Iterator[Bytes]:
        """Yield pieces that, one after another, are the tensors: those of the weights, and then the rotations."""
        states, stages = first_states(self._model, self._tokens, opening=1), iter(self._walk)
        ready: dict[Weight, Roundings] = {}
        vectors: dict[str, Floats] = {}

        def encode(roundings: Roundings, format: TensorFormat, expert: int, rows: Floats) -> Bytes:
            return roundings(expert).encode(rows, format)

        for weight, tensor in zip(weights, tensors, strict=False):
            encoder = None
            if is_fitted(weight):
                while weight not in ready and weight not in self._head:
                    states, roundings, rotations = self._read(next(stages), states)
                    ready, vectors = ready | roundings, vectors | rotations
                encoder = partial(encode, self._head.get(weight) or ready.pop(weight), tensor.format)
            yield from encode_tensor(weight, self._checkpoint, tensor, encoder)
        yield from (encode_vector(vectors[tensor.name]) for tensor in tensors[len(weights) :])

    def reference(self) -> Iterator[tuple[list[int], Floats]]:
        """Yield each sequence of the text that `measure` was to judge, and the unquantized model's logprobs."""
        assert self._last is not None
        for ids, state in zip(self._judged_ids, self._judged, strict=True):
            yield ids, self._last.run(state).values[0]
