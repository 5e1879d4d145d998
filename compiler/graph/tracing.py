"""Tracing a model into the functions that a library exports. `runtime/device/program.py` says what each does."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from msgspec.structs import replace
from tvm import relax, tirx

from precast.compiler.graph.passes.adapt import ADAPTED
from precast.compiler.graph.passes.place import HOST_PARAMETERS, HOST_WEIGHTS
from precast.compiler.graph.placement import ON_A_CPU, Placement, cache_layers
from precast.compiler.kernels.gpu.logits import summary_size
from precast.compiler.kernels.layouts import PAGE_TOKENS, PageLayout, state_bytes
from precast.compiler.kernels.sampling import scratch_words
from precast.models import ops
from precast.models.layers.caches import Group, Media, PagedPool, Pages, State, StatePool, Step
from precast.models.layers.decoder import Decoder
from precast.models.ops import Tensor, formulas, tensor_type
from precast.models.rope import Rope
from precast.models.towers.tower import Tower
from precast.runtime.bundle.manifest import ON_CPU, CacheGroup, KVType, Limits, Split

_NO_ROPE = Rope(frequencies=(0.0,), context=0)
"""Keys with no RoPE are the same at any position."""


def limits(model: Decoder, tower: Tower | None = None, placement: Placement = ON_A_CPU) -> Limits:
    """A step has room for an image that cannot be cut, beside a token of every other sequence."""
    sequences, on_gpu = 128, placement.on_gpu
    # A long step pays on a GPU. With layers on a CPU, it would only keep other requests waiting.
    ample = 2048 if on_gpu and placement.split == Split() else 512
    return Limits(
        context=model.config.context,
        step_tokens=max(ample, tower.use.most_tokens + sequences if tower else 0),
        step_sequences=sequences,
        head_rows=sequences if on_gpu else 32,
        top_k=64,
    )


def cache_groups(model: Decoder, kv_dtype: KVType, placement: Placement = ON_A_CPU) -> tuple[CacheGroup, ...]:
    layers = cache_layers(model) if placement.on_gpu else {}
    return tuple(
        replace(_describe(group, kv_dtype), owners=tuple(layers[each] for each in group.caches if layers))
        for group, _ in placement.groups(model)
    )


def _describe(group: Group, kv_dtype: KVType) -> CacheGroup:
    contents, layers = group.contents, len(group.caches)
    if isinstance(contents, State):
        slot_bytes = layers * sum(state_bytes(*shape) for _, shape in contents.shapes)
        return CacheGroup("recurrent", layers, "f32", PAGE_TOKENS, slot_bytes, can_shift=False)
    return CacheGroup(
        "window" if contents.window else "latent" if contents.latent else "full",
        layers,
        kv_dtype,
        PAGE_TOKENS,
        _page_layout(contents, layers, kv_dtype).page_bytes,
        # Most of what a moved run needs of a window's pages has been freed.
        can_shift=contents.window is None,
        window=contents.window,
    )


def _page_layout(pages: Pages, layers: int, kv_dtype: KVType) -> PageLayout:
    return PageLayout(kv_dtype, layers, pages.heads, pages.head_size, pages.latent)


class Signature:
    """The parameters of one function, with upper bounds on their sizes so that its memory can be planned."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.bounds: dict[str, int] = {}
        self.attributes: dict[str, Any] = {}

    def size(self, name: str, bound: int | None = None) -> Any:
        if bound is not None:
            self.bounds[name] = bound
        return tirx.Var(name, "int64")

    def tensor(self, name: str, shape: Sequence[Any], dtype: str = "int32") -> Tensor:
        self.parameters.append(relax.Var(name, tensor_type(shape, dtype)))
        return self.parameters[-1]

    def pool(self, number: int, page_bytes: int) -> Tensor:
        return self.tensor(f"pool{number}", (self.size(f"pages{number}"), page_bytes), "uint8")

    def sequences(self, tokens: Any) -> Step:
        return Step(
            self.tensor("positions", (tokens,)),
            self.tensor("query_starts", (self.size("starts"),)),
            self.tensor("kv_lengths", (self.size("sequences"),)),
        )

    def add_pools(self, step: Step, model: Decoder, kv_dtype: KVType, placement: Placement = ON_A_CPU) -> None:
        """Add the parameters of each cache group, and give them to the step."""
        tokens, sequences = step.positions.ty.shape[0], step.kv_lengths.ty.shape[0]
        for number, (group, _) in enumerate(placement.groups(model)):
            data, layers = self.pool(number, _describe(group, kv_dtype).page_bytes), len(group.caches)
            if isinstance(group.contents, State):
                slots = (self.tensor(f"state_{way}{number}", (sequences,)) for way in ("in", "out"))
                states = StatePool(layers, data, *slots)
                step.states |= {cache: (states, place) for place, cache in enumerate(group.caches)}
            else:
                paged = PagedPool(
                    _page_layout(group.contents, layers, kv_dtype),
                    group.contents.window,
                    data,
                    self.tensor(f"slots{number}", (tokens,)),
                    self.tensor(f"page_table{number}", (sequences, self.size(f"table_width{number}"))),
                )
                step.paged |= {cache: (paged, place) for place, cache in enumerate(group.caches)}

    def add_adapters(self, matrices: Sequence[str], tokens: Any, rows: Any) -> None:
        """Add the parameters with which the pass `add_adapters` will adapt some matrices."""
        self.attributes[ADAPTED] = list(matrices)
        self.tensor("adapters", (tokens,))
        self.tensor("output_adapters", (rows,))
        self.tensor("adapter_pool", (self.size("adapter_bytes"),), "uint8")

    def add_media(self, step: Step, tower: Tower, width: int) -> None:
        """Add the parameters through which a decoder of some width takes images, and give them to the step."""
        tokens, use = step.positions.ty.shape[0], tower.use
        step.media = Media(
            use,
            self.tensor("media", (self.size("media_count"), len(tower.outputs) * width), "float32"),
            self.tensor("media_rows", (tokens,)),
            self.tensor("coordinates", (tokens, 3)) if use.sections else None,
        )
        step.visible = self.tensor("visible", (tokens,)) if use.two_way else None

    def add_cpu_part(self, model: Decoder, placement: Placement) -> None:
        """Give every input but the pools a copy on the CPU, and tell the pass `place_on_devices` what else is there."""
        if weights := placement.cpu_weights(model):
            inputs = [each for each in self.parameters if not str(each.name).startswith("pool")]
            self.parameters += (copies := [relax.Var(f"{ON_CPU}{each.name}", each.ty) for each in inputs])
            pools = [f"pool{number}" for number, (_, on_cpu) in enumerate(placement.groups(model)) if on_cpu]
            self.attributes |= {HOST_PARAMETERS: [*(str(each.name) for each in copies), *pools], HOST_WEIGHTS: weights}

    def trace(self, name: str, body: Callable[[], Tensor]) -> Any:
        builder = relax.BlockBuilder()
        attributes = {"tir_var_upper_bound": self.bounds, "relax.memory_plan_dynamic_func_output": True}
        with builder.function(name, self.parameters, attributes | self.attributes):
            builder.emit_func_output(body())
        return builder.get()


def trace_step(
    model: Decoder,
    kv_dtype: KVType,
    adapted: Sequence[str] = (),
    tower: Tower | None = None,
    placement: Placement = ON_A_CPU,
) -> Any:
    signature, bounds = Signature(), limits(model, tower, placement)
    count = signature.size("tokens", bounds.step_tokens)
    tokens = signature.tensor("token_ids", (count,))
    step = signature.sequences(count)
    rows = signature.tensor("output_rows", (signature.size("rows", bounds.step_tokens),))
    if tower:
        signature.add_media(step, tower, model.config.hidden_size)
    if adapted:
        signature.add_adapters(adapted, count, rows.ty.shape[0])
    signature.add_pools(step, model, kv_dtype, placement)
    signature.add_cpu_part(model, placement)
    return signature.trace("step", lambda: ops.take_rows(model.forward(tokens, step), rows))


def trace_embedding(model: Decoder) -> Any:
    signature = Signature()
    tokens = signature.tensor("token_ids", (signature.size("tokens", limits(model).step_tokens),))
    return signature.trace("embedding", lambda: relax.Tuple(model.embed(tokens)))


def trace_block(model: Decoder, widths: Sequence[int], kv_dtype: KVType) -> Any:
    """Trace a model's only block, as calibration runs it. `widths` are those of its hidden states and any input."""
    signature, (block,) = Signature(), model.blocks
    count = signature.size("tokens", limits(model).step_tokens)
    hidden, *inputs = (signature.tensor(f"input{at}", (count, width), "float32") for at, width in enumerate(widths))
    step = signature.sequences(count)
    step.layer_input = next(iter(inputs), None)
    signature.add_pools(step, model, kv_dtype)
    return signature.trace("block", lambda: block(hidden, step))


def trace_prediction(model: Decoder, width: int) -> Any:
    """Trace from the last block's hidden states to logprobs and probabilities, as calibration compares them."""
    signature = Signature()
    hidden = signature.tensor("hidden", (signature.size("tokens", limits(model).step_tokens), width), "float32")

    def predict() -> Tensor:
        logprobs = ops.log_softmax(model.head(model.norm(hidden) if model.norm else hidden))
        return relax.Tuple([logprobs, ops.elementwise(formulas.exp, logprobs)])

    return signature.trace("prediction", predict)


def _trace_rows(bounds: Limits, name: str, width: int, body: Callable[[Tensor], Tensor]) -> Any:
    signature = Signature()
    rows = signature.tensor("inputs", (signature.size("rows", bounds.head_rows), width), "float32")
    return signature.trace(name, lambda: body(rows))


def trace_head(model: Decoder, placement: Placement = ON_A_CPU) -> Any:
    return _trace_rows(limits(model, None, placement), "head", model.config.hidden_size, model.head)


def _trace_sample(model: Decoder, placement: Placement) -> Any:
    vocabulary, signature, rows = model.config.vocab_size, Signature(), limits(model, None, placement).head_rows
    logits = signature.tensor("logits", (signature.size("rows", rows), vocabulary), "float32")
    orders, teams = signature.tensor("orders", (signature.size("words"),)), min(rows, 128 if placement.on_gpu else 8)
    return signature.trace("sample", lambda: ops.sample(logits, orders, teams, scratch_words(vocabulary)))


def _trace_logprobs(model: Decoder) -> list[Any]:
    vocabulary = model.config.vocab_size
    return [
        _trace_rows(limits(model), "log_softmax", vocabulary, ops.log_softmax),
        _trace_rows(limits(model), "top_k", vocabulary, lambda values: ops.top_k(values, limits(model).top_k)),
    ]


def _trace_summarize(model: Decoder, placement: Placement) -> Any:
    signature, bounds = Signature(), limits(model, None, placement)
    rows = signature.size("rows", bounds.head_rows)
    logits = signature.tensor("logits", (rows, model.config.vocab_size), "float32")
    wanted, size = signature.tensor("wanted", (2,)), summary_size(bounds.top_k)
    return signature.trace("summarize", lambda: ops.summarize(logits, wanted, bounds.top_k, size))


def _trace_edit(signature: Signature, on_cpu: bool, name: str, body: Callable[[], Tensor]) -> Any:
    """Trace a function of one pool, which runs wherever that is."""
    if on_cpu:
        signature.attributes[HOST_PARAMETERS] = [str(each.name) for each in signature.parameters]
    return signature.trace(name, body)


def _trace_copy_pages(number: int, layout: PageLayout, on_cpu: bool) -> Any:
    signature = Signature()
    pool, count = signature.pool(number, layout.page_bytes), signature.size("slots")
    sources, destinations = signature.tensor("sources", (count,)), signature.tensor("destinations", (count,))
    return _trace_edit(
        signature, on_cpu, f"copy_pages{number}", lambda: ops.copy_pages(pool, sources, destinations, pages=layout)
    )


def _trace_rotate_keys(number: int, layout: PageLayout, rope: Rope, on_cpu: bool) -> Any:
    signature = Signature()
    pool = signature.pool(number, layout.page_bytes)
    slots, distance = signature.tensor("slot_ids", (signature.size("slots"),)), signature.tensor("distance", (1,))
    return _trace_edit(
        signature, on_cpu, f"rotate_keys{number}", lambda: ops.rotate_keys(pool, slots, distance, rope, pages=layout)
    )


def trace(
    model: Decoder,
    kv_dtype: KVType,
    placement: Placement = ON_A_CPU,
    adapted: Sequence[str] = (),
    tower: Tower | None = None,
) -> Any:
    """`tower` only gives `step` its inputs for images. `towers.py` traces its own functions."""
    module = tvm.IRModule()
    logprobs = [_trace_summarize(model, placement)] if placement.on_gpu else _trace_logprobs(model)
    for part in (
        trace_step(model, kv_dtype, adapted, tower, placement),
        trace_head(model, placement),
        _trace_sample(model, placement),
        *logprobs,
    ):
        module.update(part)
    for number, (group, on_cpu) in enumerate(placement.groups(model)):
        if isinstance(group.contents, Pages):
            layout = _page_layout(group.contents, len(group.caches), kv_dtype)
            module.update(_trace_copy_pages(number, layout, on_cpu))
            module.update(_trace_rotate_keys(number, layout, group.contents.rope or _NO_ROPE, on_cpu))
    return module
