"""The frequencies of rotary position embedding, and the ways of stretching them to a longer context."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from precast.models.config import LONG_CONTEXT, ConfigError, ConfigFields

_ORIGINAL = "original_max_position_embeddings"
MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of dimensions. Dimensions past the pairs are not rotated."""
    context: int
    """The positions that these frequencies are meant for."""
    magnitude: float = 1.0
    """Multiplies the rotated dimensions."""
    longer_context: int | None = None
    """What the model's other set of frequencies would give, if it has one."""
    axes: tuple[int, ...] = ()
    """Where a position has several coordinates: the one that turns each pair."""


@dataclass(frozen=True)
class _Unscaled:
    """What a scaling starts from."""

    base: float
    frequencies: Sequence[float]
    model: ConfigFields

    @property
    def context(self) -> int:
        return self.model.count("max_position_embeddings")

    def original_context(self, parameters: ConfigFields) -> int:
        return self.model.count(_ORIGINAL, parameters.count(_ORIGINAL, self.context))

    def divided(self, parameters: ConfigFields, name: str) -> tuple[float, ...]:
        factors = parameters.numbers(name, len(self.frequencies))
        return tuple(frequency / factor for frequency, factor in zip(self.frequencies, factors, strict=True))

    def blended(self, factor: float, kept: Sequence[float]) -> tuple[float, ...]:
        """Keep a share of each frequency, from 0 to 1, and slow down the rest of it."""
        shares = (min(max(share, 0.0), 1.0) for share in kept)
        pairs = zip(self.frequencies, shares, strict=True)
        return tuple(share * frequency + (1 - share) * (frequency / factor) for frequency, share in pairs)


def _default(plain: _Unscaled, _parameters: ConfigFields) -> Rope:
    return Rope(tuple(plain.frequencies), plain.context)


def _linear(plain: _Unscaled, parameters: ConfigFields) -> Rope:
    return Rope(tuple(frequency / parameters.number("factor") for frequency in plain.frequencies), plain.context)


def _proportional(plain: _Unscaled, parameters: ConfigFields) -> Rope:
    """A share of the pairs keep the frequencies that they have in a whole head, and the others stand still."""
    holder = parameters if "partial_rotary_factor" in parameters else plain.model
    pairs = int(holder.number("partial_rotary_factor", 1.0) * len(plain.frequencies))
    turning = (frequency / parameters.number("factor", 1.0) for frequency in plain.frequencies[:pairs])
    return Rope((*turning, *(0.0 for _ in plain.frequencies[pairs:])), plain.context)


def _factors(plain: _Unscaled, parameters: ConfigFields) -> Rope:
    """A divisor for each pair, which is how a GGUF file states Llama 3's scaling."""
    return Rope(plain.divided(parameters, "factors"), plain.context)


def _llama3(plain: _Unscaled, parameters: ConfigFields) -> Rope:
    """Slow down the pairs that rotate few times in the original context, leave the fast ones, and blend between."""
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    if high <= low:
        raise parameters.refuse("high_freq_factor", "more than low_freq_factor")
    turns = [plain.original_context(parameters) * frequency / (2 * math.pi) for frequency in plain.frequencies]
    kept = [(count - low) / (high - low) for count in turns]
    return Rope(plain.blended(parameters.number("factor"), kept), plain.context)


def _yarn(plain: _Unscaled, parameters: ConfigFields) -> Rope:
    """Blend as Llama 3 does, but evenly over the pairs, and sharpen the attention to make up for it."""
    original, pairs = plain.original_context(parameters), len(plain.frequencies)
    factor = parameters.number("factor", plain.context / original)

    def pair_that_rotates(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(plain.base)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = (
        pair_that_rotates(parameters.number("beta_fast", 32)),
        pair_that_rotates(parameters.number("beta_slow", 1)),
    )
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = [1 - (pair - first) / (last - first or 0.001) for pair in range(pairs)]
    weights = [parameters.number(name, 0, zero=True) for name in ("mscale", "mscale_all_dim")]
    magnitude = growth(weights[0]) / growth(weights[1]) if all(weights) else growth(1)
    # `attn_factor` multiplies the gain in YaRN's own code and in vLLM, where transformers ignores it with a warning.
    # DeepSeek-R1-0528-Qwen3-8B has 0.87825, which is 1 / (1 + 0.1 ln 4), and so means a gain of 1.
    magnitude *= parameters.number("attn_factor", 1.0)
    # Qwen's instructions add the scaling to a config and leave its max_position_embeddings as it was.
    context = max(plain.context, min(round(original * factor), 2**31 - 1))
    return Rope(plain.blended(factor, kept), context, parameters.number("attention_factor", magnitude))


def _longrope(plain: _Unscaled, parameters: ConfigFields) -> Rope:
    """transformers changes factors once a batch grows long. Here the compile chooses, so no neighbour has a say."""
    original = plain.original_context(parameters)
    factor = parameters.number("factor", plain.context / original)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    magnitude = parameters.number("attention_factor", magnitude)
    short, long = plain.divided(parameters, "short_factor"), plain.divided(parameters, "long_factor")
    if plain.model.flag(LONG_CONTEXT, False):
        return Rope(long, plain.context, magnitude)
    return Rope(short, min(original, plain.context), magnitude, plain.context if plain.context > original else None)


_SCALINGS: dict[str, Callable[[_Unscaled, ConfigFields], Rope]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "factors": _factors,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_parameters(fields: ConfigFields) -> ConfigFields:
    """Accept `rope_parameters`, or the older `rope_scaling`."""
    return fields.section("rope_scaling") or fields.section("rope_parameters")


def type_field(parameters: ConfigFields) -> str:
    return "type" if "type" in parameters and "rope_type" not in parameters else "rope_type"


def read_rope(
    fields: ConfigFields, parameters: ConfigFields, head_size: int, base: float, partial: bool = False
) -> Rope:
    """`base` serves where the parameters state none. With `partial`, RoPE may cover only the start of a head."""
    for name in ("full_attention", "sliding_attention", "mrope_section", "short_mscale", "long_mscale"):
        if name in parameters:
            raise parameters.refuse(name, "a config without it")
    if head_size > MAX_HEAD_SIZE:
        raise ConfigError(f"The model's heads have a size of {head_size:,}, and precast takes up to {MAX_HEAD_SIZE:,}.")
    scale = _SCALINGS[parameters.choice(type_field(parameters), _SCALINGS, "default")]
    holder = parameters if "partial_rotary_factor" in parameters else fields
    share = 1.0 if scale is _proportional else holder.number("partial_rotary_factor", 1.0)
    size = int(head_size * share)
    if share != 1 and not (partial and 0 < size <= head_size and size % 2 == 0):
        raise holder.refuse("partial_rotary_factor", "a share of a head that is an even size" if partial else "1")
    base = parameters.number("rope_theta", base)
    if base <= 1:
        raise (parameters if "rope_theta" in parameters else fields).refuse("rope_theta", "a number above 1")
    if fields.flag(LONG_CONTEXT, False) and scale is not _longrope:
        raise ConfigError("--long-context is for a model with LongRoPE, and this one has its whole context without it.")
    return scale(_Unscaled(base, [base ** (-pair / size) for pair in range(0, size, 2)], fields), parameters)
