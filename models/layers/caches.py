"""The caches that layers declare, and `Step`, through which they use them in a forward pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from precast.models import ops
from precast.models.ops import Gains, PageShape, Picks, Tensor, Weight
from precast.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Pages:
    """Paged keys and values, with an entry for each position."""

    heads: int
    head_size: int
    rope: Rope | None
    window: int | None = None
    """The positions that a token attends to, its own included."""
    latent: int = 0
    """In latent attention, how many of a key's last dimensions are also its value."""


@dataclass(frozen=True)
class State:
    """Named float32 arrays that a sequence keeps, whatever its length."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Cache:
    """A declaration, which a layer makes by holding it. Declaring another layer's cache shares it."""

    layer: int
    contents: Pages | State


@dataclass(frozen=True)
class Group:
    """The caches of equal contents, which share a pool."""

    contents: Pages | State
    caches: tuple[Cache, ...]


def group_caches(declared: Iterable[Cache], context: int) -> list[Group]:
    """List the groups: full attention, then sliding windows, then states."""

    def rank(cache: Cache) -> int:
        return 2 if isinstance(cache.contents, State) else bool(cache.contents.window)

    groups: dict[Pages | State, list[Cache]] = {}
    for cache in sorted(dict.fromkeys(declared), key=rank):
        contents = cache.contents
        # A window that the context cannot outgrow hides nothing.
        if isinstance(contents, Pages) and (contents.window or 0) >= context:
            contents = replace(contents, window=None)
        groups.setdefault(contents, []).append(cache)
    return [Group(contents, tuple(caches)) for contents, caches in groups.items()]


@dataclass
class PagedPool:
    """A paged group's tensors in one step."""

    pages: PageShape
    window: int | None
    data: Tensor
    slots: Tensor
    page_table: Tensor


@dataclass(frozen=True)
class StatePool:
    """A recurrent group's tensors in one step, as `ops.StateSlots` describes them."""

    layers: int
    data: Tensor
    state_in: Tensor
    state_out: Tensor


@dataclass(frozen=True, kw_only=True)
class MediaUse:
    """How a decoder treats an image's tokens, beyond taking their embeddings from a tower."""

    sections: tuple[int, ...] = ()
    """For M-RoPE: the pairs that follow time, the row and the column, which take turns while the last two last."""
    two_way: Literal["all", "sliding"] | None = None
    """The layers in which an image's tokens see each other."""
    most_tokens: int = 0
    """Of an image whose tokens do."""

    def spread(self, rope: Rope) -> Rope:
        pairs = range(len(rope.frequencies))
        return replace(rope, axes=tuple(at % 3 if at < 3 * self.sections[at % 3] else 0 for at in pairs))


@dataclass(frozen=True)
class Media:
    """The images of one step. `runtime/device/program.py` describes each tensor."""

    use: MediaUse
    features: Tensor
    rows: Tensor
    coordinates: Tensor | None

    def place(self, x: Tensor, part: int) -> Tensor:
        """Replace the embeddings by part 0 of the features, or add a later part, if there is one."""
        if part * ops.width_of(x) >= ops.width_of(self.features):
            return x
        return ops.place_rows(x, self.features, self.rows, part, add=part > 0)


@dataclass
class Step:
    """What the layers of one forward pass share: the positions of its tokens, and the pools."""

    positions: Tensor
    query_starts: Tensor
    kv_lengths: Tensor
    paged: dict[Cache, tuple[PagedPool, int]] = field(default_factory=dict)
    states: dict[Cache, tuple[StatePool, int]] = field(default_factory=dict)
    """Each cache's pool, and its place among the layers there."""
    layer_input: Tensor = None
    """The running block's share of the decoder's `layer_inputs`."""
    media: Media | None = None
    visible: Tensor | None = None
    """As `ops.attention` takes it."""
    _rotations: dict[tuple[Rope, Gains | None], Tensor] = field(default_factory=dict)
    _head_plan: Tensor | None = None

    def head_plan(self, heads: int) -> Tensor:
        if self._head_plan is None:
            self._head_plan = ops.plan_heads(self.positions, heads)
        return self._head_plan

    def rotate(self, x: Tensor, rope: Rope | None, head_size: int, gains: Gains | None = None) -> Tensor:
        return x if rope is None else ops.rope(x, self.rotations(rope, gains), head_size)

    def rotations(self, rope: Rope, gains: Gains | None = None) -> Tensor:
        if (rope, gains) not in self._rotations:
            if self.media and self.media.coordinates is not None:
                self._rotations[rope, gains] = ops.rotations(self.media.coordinates, self.media.use.spread(rope), gains)
            else:
                self._rotations[rope, gains] = ops.rotations(self.positions, rope, gains)
        return self._rotations[rope, gains]

    def append(self, cache: Cache, keys: Tensor, values: Tensor) -> None:
        pool, layer = self.paged[cache]
        pool.data = ops.append(pool.data, keys, values, pool.slots, pages=pool.pages, layer=layer)

    def attend(
        self,
        cache: Cache,
        queries: Tensor,
        scale: float,
        cap: float | None = None,
        sinks: Weight | None = None,
        picks: Picks | None = None,
    ) -> Tensor:
        """Attend to a cache. The step's own keys are read back from it too, so a chunk's edge changes nothing."""
        pool, layer = self.paged[cache]
        inputs = queries, pool.data, self.query_starts, self.kv_lengths, pool.page_table
        slides = isinstance(cache.contents, Pages) and cache.contents.window
        visible = None if self.media and self.media.use.two_way == "sliding" and not slides else self.visible
        return ops.attention(
            *inputs,
            pages=pool.pages,
            layer=layer,
            scale=scale,
            window=pool.window,
            cap=cap,
            sinks=sinks,
            picks=picks,
            visible=visible,
        )

    def attend_latent(self, cache: Cache, queries: Tensor, keys: Tensor, *, width: int, scale: float) -> Tensor:
        pool, layer = self.paged[cache]
        pool.data = ops.append_latent(pool.data, keys, pool.slots, pages=pool.pages, layer=layer)
        inputs = queries, pool.data, self.query_starts, self.kv_lengths, pool.page_table
        return ops.latent_attention(*inputs, width=width, pages=pool.pages, layer=layer, scale=scale)
