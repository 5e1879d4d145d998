"""Tracing a model into the functions that a library exports. `runtime/device/program.py` says what each does."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from precast.compiler.kernels.gpu.logits import summary_size
from precast.compiler.kernels.page_layout import PageLayout
from precast.compiler.kernels.state_layout import StateLayout
from precast.models import ops
from precast.models.layers import Decoder
from precast.models.ops import StateSlots, Tensor, tensor_type
from precast.models.step import PagedGroup, Step
from precast.runtime.bundle.manifest import KVType, Limits


def limits(model: Decoder) -> Limits:
    return Limits(context=model.config.context, step_tokens=512, step_sequences=128, head_rows=32, top_k=64)


def page_layouts(model: Decoder, kv_dtype: KVType) -> tuple[PageLayout, ...]:
    return tuple(PageLayout(kv_dtype, each.layers, each.heads, each.head_size, each.latent) for each in model.caches)


def state_layout(model: Decoder) -> StateLayout | None:
    return StateLayout(**vars(model.config.state)) if model.config.state else None


class Signature:
    """The parameters of one function, with upper bounds on their sizes so that its memory can be planned."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.bounds: dict[str, int] = {}

    def size(self, name: str, bound: int | None = None) -> Any:
        if bound is not None:
            self.bounds[name] = bound
        return tirx.Var(name, "int64")

    def tensor(self, name: str, shape: Sequence[Any], dtype: str = "int32") -> Tensor:
        self.parameters.append(relax.Var(name, tensor_type(shape, dtype)))
        return self.parameters[-1]

    def pool(self, layout: PageLayout, group: int) -> Tensor:
        return self.tensor(f"pool{group}", (self.size(f"pages{group}"), layout.page_bytes), "uint8")

    def sequences(self, tokens: Any) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.tensor("positions", (tokens,)),
            self.tensor("query_starts", (self.size("starts"),)),
            self.tensor("kv_lengths", (self.size("sequences"),)),
        )

    def step(self, model: Decoder, layouts: Sequence[PageLayout], sequences: tuple[Tensor, Tensor, Tensor]) -> Step:
        """Add the parameters of each cache group, the recurrent one last."""
        positions, query_starts, kv_lengths = sequences
        count = kv_lengths.ty.shape[0]
        step = Step(*sequences, self._paged_groups(layouts, positions.ty.shape[0], count))
        if layout := state_layout(model):
            group = len(layouts)
            pool = self.tensor(f"pool{group}", (self.size("state_slots"), layout.slot_bytes), "uint8")
            state_in, state_out = self.tensor(f"state_in{group}", (count,)), self.tensor(f"state_out{group}", (count,))
            step.state = StateSlots(layout, pool, query_starts, state_in, state_out)
        return step

    def _paged_groups(self, layouts: Sequence[PageLayout], tokens: Any, sequences: Any) -> list[PagedGroup]:
        return [
            PagedGroup(
                self.pool(layout, group),
                self.tensor(f"slots{group}", (tokens,)),
                self.tensor(f"page_table{group}", (sequences, self.size(f"table_width{group}"))),
            )
            for group, layout in enumerate(layouts)
        ]

    def trace(self, name: str, body: Callable[[], Tensor]) -> Any:
        builder = relax.BlockBuilder()
        attributes = {"tir_var_upper_bound": self.bounds, "relax.memory_plan_dynamic_func_output": True}
        with builder.function(name, self.parameters, attributes):
            builder.emit_func_output(body())
        return builder.get()


def trace_step(model: Decoder, layouts: Sequence[PageLayout]) -> Any:
    signature, bounds = Signature(), limits(model)
    count = signature.size("tokens", bounds.step_tokens)
    tokens = signature.tensor("token_ids", (count,))
    sequences = signature.sequences(count)
    rows = signature.tensor("output_rows", (signature.size("rows", bounds.step_tokens),))
    step = signature.step(model, layouts, sequences)
    return signature.trace("step", lambda: ops.take_rows(model.forward(tokens, step), rows))


def trace_embedding(model: Decoder) -> Any:
    signature = Signature()
    tokens = signature.tensor("token_ids", (signature.size("tokens", limits(model).step_tokens),))
    return signature.trace("embedding", lambda: model.embed(tokens))


def trace_block(model: Decoder, block: Callable[[Tensor, Step], Tensor], layouts: Sequence[PageLayout]) -> Any:
    """Trace one block alone, as calibration runs it."""
    signature = Signature()
    count = signature.size("tokens", limits(model).step_tokens)
    hidden = signature.tensor("hidden", (count, model.config.hidden_size), "float32")
    step = signature.step(model, layouts, signature.sequences(count))
    return signature.trace("block", lambda: block(hidden, step))


def _trace_rows(model: Decoder, name: str, width: int, body: Callable[[Tensor], Tensor]) -> Any:
    signature = Signature()
    rows = signature.tensor("inputs", (signature.size("rows", limits(model).head_rows), width), "float32")
    return signature.trace(name, lambda: body(rows))


def trace_head(model: Decoder) -> Any:
    return _trace_rows(model, "head", model.config.hidden_size, model.head)


def _trace_sampling(model: Decoder) -> list[Any]:
    def top_k(values: Tensor) -> Tensor:
        return ops.emit("top_k", [values], tensor_type((values.ty.shape[0], limits(model).top_k), "int32"))

    vocabulary, signature = model.config.vocab_size, Signature()
    values = signature.tensor("values", (signature.size("count", vocabulary),), "float32")
    return [
        _trace_rows(model, "log_softmax", vocabulary, lambda logits: ops.emit("log_softmax", [logits], logits.ty)),
        _trace_rows(model, "top_k", vocabulary, top_k),
        signature.trace("exp", lambda: ops.emit("exp", [values], values.ty)),
    ]


def _trace_summarize(model: Decoder) -> Any:
    signature, bounds = Signature(), limits(model)
    rows = signature.size("rows", bounds.head_rows)
    inputs = [signature.tensor("logits", (rows, model.config.vocab_size), "float32"), signature.tensor("wanted", (2,))]
    summaries = tensor_type((rows, summary_size(bounds.top_k)), "int32")
    return signature.trace("summarize", lambda: ops.emit("summarize", inputs, summaries, top_k=bounds.top_k))


def _trace_copy_pages(layout: PageLayout, group: int) -> Any:
    signature = Signature()
    pool, count = signature.pool(layout, group), signature.size("slots")
    inputs = [pool, signature.tensor("sources", (count,)), signature.tensor("destinations", (count,))]
    return signature.trace(f"copy_pages{group}", lambda: ops.emit("copy_pages", inputs, pool.ty, group=group))


def _trace_rotate_keys(model: Decoder, layout: PageLayout, group: int) -> Any:
    signature = Signature()
    pool = signature.pool(layout, group)
    slots, distance = signature.tensor("slot_ids", (signature.size("slots"),)), signature.tensor("distance", (1,))
    inputs = [pool, slots, distance, ops.frequencies(model.caches[group].rope)]
    return signature.trace(f"rotate_keys{group}", lambda: ops.emit("rotate_keys", inputs, pool.ty, group=group))


def trace(model: Decoder, layouts: Sequence[PageLayout], on_gpu: bool = False) -> Any:
    module = tvm.IRModule()
    sampling = [_trace_summarize(model)] if on_gpu else _trace_sampling(model)
    for part in (trace_step(model, layouts), trace_head(model), *sampling):
        module.update(part)
    for group, layout in enumerate(layouts):
        module.update(_trace_copy_pages(layout, group))
        module.update(_trace_rotate_keys(model, layout, group))
    return module
