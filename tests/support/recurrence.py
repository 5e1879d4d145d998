"""The ops of latent attention and of recurrent layers in NumPy, in float64, for the kernels of any device.

Each follows its docstring in `models/ops/`, and takes one sequence from its start.
"""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -np.asarray(x, float)))


def silu(x):
    return x * sigmoid(x)


def arrange(inputs, heads, runs):
    tokens = len(inputs[0])
    parts = [
        np.zeros((tokens, heads, count), np.float32)
        if source is None
        else inputs[source].reshape(tokens, heads, -1)[..., first::stride][..., :count]
        for source, count, first, stride in runs
    ]
    return np.concatenate(parts, axis=-1).reshape(tokens, -1)


def route_in_groups(logits, bias, chosen, renormalize, groups, kept, scale):
    """Return choices and shares, the best expert first."""
    scores = (sigmoid(logits) + bias).reshape(len(logits), groups, -1)
    best_two = np.sort(scores)[..., -2:].sum(-1)
    dropped = np.argsort(-best_two, kind="stable")[:, kept:]
    np.put_along_axis(scores, dropped[..., None], -np.inf, axis=1)
    choices = np.argsort(-scores.reshape(logits.shape), kind="stable")[:, :chosen]
    shares = np.take_along_axis(sigmoid(logits), choices, axis=1)
    return choices.astype(np.int32), scale * shares / (shares.sum(1, keepdims=True) if renormalize else 1)


def latent_attention(queries, keys, latent, scale):
    """Queries [tokens, heads * size] are those of the last positions of keys [positions, size]."""
    tokens, keys = len(queries), keys.astype(float)
    scores = queries.reshape(tokens, -1, keys.shape[1]).swapaxes(0, 1) @ keys.T * scale
    scores = np.where(np.tri(tokens, len(keys), len(keys) - tokens, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ keys[:, -latent:]).swapaxes(0, 1).reshape(tokens, -1)


def convolve(inputs, taps, activation="silu", bias=0, dilation=1):
    """Inputs [tokens, channels] and taps [taps, channels], with any parts side by side."""
    padded = np.pad(inputs.astype(float), (((len(taps) - 1) * dilation, 0), (0, 0)))
    total = sum(padded[at * dilation :][: len(inputs)] * tap for at, tap in enumerate(taps)) + bias
    return silu(total) if activation else total


def selective_scan(shape, groups, mixed, time_steps, log_rates, skips):
    heads, state_size, head_size = shape
    state, outputs = np.zeros(shape), []
    for row, time_step in zip(mixed.astype(float), time_steps.astype(float), strict=True):
        x = row[: heads * head_size].reshape(heads, head_size)
        b, c = row[x.size :].reshape(2, groups, state_size).repeat(heads // groups, axis=1)
        state *= np.exp(-np.exp(log_rates.astype(float)) * time_step)[:, None, None]
        state += np.einsum("hn,hp,h->hnp", b, x, time_step)
        outputs.append(np.einsum("hn,hnp->hp", c, state) + skips[:, None] * x)
    return np.reshape(outputs, (len(mixed), -1))


def delta_rule(shape, mixed, strengths, decays, log_rates, decay_bias, floor=None, tiled=False):
    tokens, heads = len(mixed), np.arange(shape.value_heads)
    key_width = shape.key_heads * shape.key_size
    *sides, values = np.split(mixed.astype(float), [key_width, 2 * key_width], axis=1)
    key_heads = heads % shape.key_heads if tiled else heads // (shape.value_heads // shape.key_heads)
    sides = [side.reshape(tokens, shape.key_heads, -1)[:, key_heads] for side in sides]
    queries, keys = (side / np.sqrt((side**2).sum(-1, keepdims=True) + 1e-6) for side in sides)
    values = values.reshape(tokens, len(heads), -1)
    x, rates = (decays.astype(float) + decay_bias).reshape(tokens, len(heads), -1), np.exp(log_rates)[:, None]
    exponents = -rates * np.logaddexp(0, x) if floor is None else floor * sigmoid(rates * x)

    state, outputs = np.zeros((len(heads), shape.key_size, shape.value_size)), []
    for query, key, value, exponent, strength in zip(queries, keys, values, exponents, strengths, strict=True):
        state = state * np.exp(exponent)[..., None]
        change = sigmoid(strength)[:, None] * (value - np.einsum("hk,hkv->hv", key, state))
        state = state + key[..., None] * change[:, None]
        outputs.append(np.einsum("hk,hkv->hv", query, state) / shape.key_size**0.5)
    return np.reshape(outputs, (tokens, -1))
