"""Tracing a vision tower into a function for each stage and each output. `runtime/engine/tower.py` calls them."""

from typing import Any

import msgspec
import tvm
from tvm import relax

from precast.compiler.graph.tracing import Signature
from precast.compiler.kernels.layouts import PAGE_TOKENS, PageLayout
from precast.models.layers.caches import PagedPool, Step
from precast.models.ops import Tensor
from precast.models.towers.tower import Patches, Tower, TowerBlock
from precast.runtime.bundle.images import ImageEncoder, ImageProcessing
from precast.runtime.bundle.manifest import KVType

STEP_PATCHES = 512
PREFIX = "image_"
"""Of the names of its functions."""


def describe_tower(tower: Tower, kv_dtype: KVType, functions: dict[str, tuple[str, ...]]) -> ImageEncoder:
    layout = _layout(tower, kv_dtype)
    return ImageEncoder(
        processing=msgspec.convert(tower.processing, ImageProcessing),
        hidden_size=tower.width,
        functions=functions,
        stages=1 + len(tower.stages),
        outputs=tuple(stage for stage, _ in tower.outputs),
        page_tokens=PAGE_TOKENS,
        page_bytes=layout.page_bytes if layout else 1,
        step_patches=STEP_PATCHES,
        uncut_tokens=tower.use.most_tokens,
    )


def trace_tower(tower: Tower, kv_dtype: KVType) -> Any:
    module, processing = tvm.IRModule(), msgspec.convert(tower.processing, ImageProcessing)
    for number in range(1 + len(tower.stages)):
        module.update(_trace_stage(tower, number, processing, _layout(tower, kv_dtype)))
    for number in range(len(tower.outputs)):
        module.update(_trace_output(tower, number, tower.width * processing.merge**2))
    return module


def _layout(tower: Tower, kv_dtype: KVType) -> PageLayout | None:
    """The pages last only as long as one tile is encoded, so there is nothing to gain by 8 bits."""
    pages = next((stage.attention.pages for stage in tower.stages if isinstance(stage, TowerBlock)), None)
    return PageLayout("f16" if kv_dtype == "q8" else kv_dtype, 2, pages.heads, pages.head_size) if pages else None


def _trace_stage(tower: Tower, number: int, processing: ImageProcessing, layout: PageLayout | None) -> Any:
    """A stage returns its rows, and then the pool if it has stored the next stage's keys and values there."""
    signature, (stage, following) = Signature(), [None, *tower.stages, None][number : number + 2]
    count = signature.size("patches", STEP_PATCHES)
    hidden = signature.tensor("hidden", (count, tower.width if stage else processing.patch_values), "float32")
    taps = [
        signature.tensor(f"table_{name}", (count, processing.taps), dtype)
        for name, dtype in (() if stage else (("rows", "int32"), ("shares", "float32")))
    ]
    step, blocks = Step(None, None, None), [each for each in (stage, following) if isinstance(each, TowerBlock)]
    if blocks and layout:
        step.positions = signature.tensor("coordinates", (count, 2))
        data = signature.tensor("pool", (signature.size("pages"), layout.page_bytes), "uint8")
        table = signature.tensor("page_table", (1, signature.size("table_width")))
        pool = PagedPool(layout, None, data, signature.tensor("slots", (count,)), table)
        step.paged = {block.attention.cache: (pool, block.attention.cache.layer) for block in blocks}
    if isinstance(stage, TowerBlock):
        step.query_starts, step.kv_lengths = (
            signature.tensor("query_starts", (2,)),
            signature.tensor("kv_lengths", (1,)),
        )
        step.visible = signature.tensor("visible", (count,))

    def body() -> Tensor:
        rows = stage(hidden, step) if stage else tower.embedding(Patches(hidden, *taps))
        if not isinstance(following, TowerBlock):
            return rows
        following.store(rows, step)
        return relax.Tuple([rows, pool.data])

    return signature.trace(f"{PREFIX}stage{number}", body)


def _trace_output(tower: Tower, number: int, width: int) -> Any:
    signature = Signature()
    rows = signature.tensor("hidden", (signature.size("tokens", STEP_PATCHES), width), "float32")
    return signature.trace(f"{PREFIX}output{number}", lambda: tower.outputs[number][1](rows))
