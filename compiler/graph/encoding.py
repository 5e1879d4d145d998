"""Tracing an encoder into its one function. `runtime/device/encoder.py` says what that does."""

from collections.abc import Callable
from typing import Any

from precast.compiler.graph.tracing import Signature
from precast.models.ops import Tensor
from precast.runtime.bundle.manifest import Limits

FUNCTIONS: dict[str, tuple[str, ...]] = {"encode": ("token_ids", "token_types", "starts", "pool_starts")}

CPU_CONTEXT, GPU_CONTEXT = 32768, 8192
"""A step holds a whole input, and a GPU takes the memory of the largest step when it loads."""


def limits(context: int, device: str) -> Limits:
    context = min(context, CPU_CONTEXT if device == "cpu" else GPU_CONTEXT)
    tokens = max(context, 512) if device == "cpu" else GPU_CONTEXT
    return Limits(context=context, step_tokens=tokens, step_sequences=tokens // 4, head_rows=0, top_k=0)


def trace_encoder(forward: Callable[..., Tensor], bounds: Limits) -> Any:
    signature = Signature()
    tokens, most = signature.size("tokens", bounds.step_tokens), bounds.step_sequences
    sizes = tokens, tokens, signature.size("edges", most + 1), signature.size("sequences", most)
    inputs = [signature.tensor(name, (size,)) for name, size in zip(FUNCTIONS["encode"], sizes, strict=True)]
    return signature.trace("encode", lambda: forward(*inputs))
