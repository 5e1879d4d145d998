"""The front ends of the common build. Each traces one component to ops, and describes it for the manifest.

A network is plain data, so that it can be handed to the processes that build libraries.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, cast

import msgspec
from msgspec.structs import replace

from precast.compiler.options import DEFAULT_KV_DTYPE
from precast.models.recipe import RECIPE, Normalize, Recipe
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import (
    GRAPH,
    Components,
    Decoder,
    EncoderText,
    KVType,
    Pooling,
    Split,
    Tensor,
    TextEncoder,
)
from precast.runtime.errors import BundleError, CompileError

if TYPE_CHECKING:
    from precast.compiler.graph.placement import Placement
    from precast.models.layers.decoder import Decoder as DecoderModel
    from precast.models.layers.encoder import Encoder as EncoderModel
    from precast.models.towers.tower import Tower


class DecoderNetwork(msgspec.Struct, frozen=True, tag=True):
    """A family of `models/`, as its config describes it."""

    config: dict[str, Any]
    kv_dtype: KVType = DEFAULT_KV_DTYPE
    adapted: tuple[str, ...] = ()
    """The matrices that some adapter changes."""
    split: Split = Split()
    """Only a GPU heeds it."""

    def with_cache(self, kv_dtype: KVType) -> "DecoderNetwork":
        return replace(self, kv_dtype=kv_dtype)

    def with_split(self, gpu_layers: int | None, cpu_experts: bool) -> "DecoderNetwork":
        model = self.define()
        if cpu_experts and not model.chosen_experts:
            raise CompileError("It has no experts. Leave out --cpu-experts, and give --gpu-layers if it is too large.")
        return replace(self, split=Split.asked(len(model.blocks), gpu_layers, cpu_experts))

    def placement(self, device: str) -> "Placement":
        from precast.compiler.graph.placement import ON_A_CPU, Placement

        return ON_A_CPU if device == "cpu" else Placement(on_gpu=True, split=self.split)

    def with_layers(self, tensors: tuple[Tensor, ...], device: str) -> tuple[Tensor, ...]:
        """Give each tensor the layer by which a split places it."""
        from precast.compiler.graph.placement import weight_layers

        layers = {} if device == "cpu" else weight_layers(self.define())
        return tuple(replace(tensor, layer=layers.get(tensor.name)) for tensor in tensors)

    def define(self) -> "DecoderModel":
        from precast.models.families import define

        return define(self.config)

    def tower(self) -> "Tower | None":
        from precast.models.towers import define_tower

        return define_tower(self.config, self.define())

    def trace(self, device: str) -> Any:
        from precast.compiler.graph.towers import trace_tower
        from precast.compiler.graph.tracing import trace

        tower = self.tower()
        module = trace(self.define(), self.kv_dtype, self.placement(device), self.adapted, tower)
        if tower:
            module.update(trace_tower(tower, self.kv_dtype))
        return module

    def describe(self, device: str) -> Components:
        from precast.compiler.graph.towers import PREFIX, describe_tower
        from precast.compiler.graph.tracing import cache_groups, limits

        model, tower, placement = self.define(), self.tower(), self.placement(device)
        functions = {
            str(name.name_hint): tuple(str(each.name) for each in function.params)
            for name, function in self.trace(device).functions_items()
        }
        for_images = {name: functions.pop(name) for name in list(functions) if name.startswith(PREFIX)}
        decoder = Decoder(
            vocab_size=model.config.vocab_size,
            hidden_size=model.config.hidden_size,
            limits=limits(model, tower, placement),
            functions=functions,
            cache_groups=cache_groups(model, self.kv_dtype, placement),
            chosen_experts=model.chosen_experts,
            layers=len(model.blocks),
            split=placement.split,
        )
        return Components(
            decoder=decoder, image_encoder=describe_tower(tower, self.kv_dtype, for_images) if tower else None
        )

    def notes(self) -> list[str]:
        model, notes = self.define(), []
        if longer := model.config.rope.longer_context:
            notes.append(f"The context is {model.config.context:,} tokens. --long-context makes it {longer:,}.")
        if skipped := model.skipped_layers:
            notes.append(f"Skipping the layers for multi-token prediction ({skipped}). No answer depends on them.")
        return notes

    def files(self) -> dict[str, bytes]:
        return {}


class _Encoder(msgspec.Struct, frozen=True):
    def with_cache(self, kv_dtype: KVType) -> NoReturn:
        raise CompileError("The model is an encoder, which has no KV cache. Leave out --kv-dtype.")

    def notes(self) -> list[str]:
        return []

    def files(self) -> dict[str, bytes]:
        """What a bundle keeps beside its config, for its libraries to be rebuilt from."""
        return {}


class EncoderNetwork(_Encoder, frozen=True, tag=True):
    """An encoder of `models/`, as its config and the recipe there describe it."""

    config: dict[str, Any]
    text: EncoderText
    lowercase: bool

    def define(self) -> "EncoderModel":
        from precast.models.encoders import define_encoder

        return define_encoder(self.config)

    def trace(self, device: str) -> Any:
        from precast.compiler.graph.encoding import limits, trace_encoder

        model = self.define()
        return trace_encoder(model.forward, limits(model.body.context, device))

    def describe(self, device: str) -> Components:
        from precast.compiler.graph.encoding import FUNCTIONS, limits

        # Tracing finds the layers that cannot run in an encoder.
        self.trace(device)
        model, recipe = self.define(), Recipe.of(self.config)
        encoder = TextEncoder(
            vocab_size=model.body.vocab_size,
            hidden_size=model.body.hidden_size,
            limits=limits(model.body.context, device),
            functions=FUNCTIONS,
            pooling=cast(tuple[Pooling, ...], model.pooling),
            normalize=recipe.modules[-1:] == (Normalize(),),
            lowercase=self.lowercase,
            output_size=model.dimensions,
            scores=recipe.score is not None,
            token_types=model.body.token_types,
            text=self.text,
        )
        return Components(text_encoder=encoder)


class OnnxNetwork(_Encoder, frozen=True, tag=True):
    """A text encoder's ONNX graph, without the weights that our kernels read."""

    graph: bytes
    encoder: TextEncoder

    def trace(self, device: str) -> Any:
        from precast.compiler.checkpoints.onnx.lower import trace_graph
        from precast.compiler.graph.encoding import limits, trace_encoder

        imported, forward = self._imported()
        bounds = limits(self.encoder.limits.context, device)
        return trace_encoder(forward, bounds) if forward else trace_graph(imported, self.encoder)

    def describe(self, device: str) -> Components:
        from precast.compiler.graph.encoding import FUNCTIONS, limits

        bounds = self.encoder.limits
        if self._imported()[1]:
            bounds = limits(bounds.context, device)
        elif device != "cpu":
            raise CompileError(
                "Its ONNX graph has operators with no GPU kernels. Give a CPU as --target, or its safetensors."
            )
        return Components(text_encoder=replace(self.encoder, functions=FUNCTIONS, limits=bounds))

    def _imported(self) -> tuple[Any, Callable[..., Any] | None]:
        """Return the graph of one sequence, and the forward pass of many if it has one."""
        import onnx

        from precast.compiler.checkpoints.onnx.frontend import import_graph
        from precast.compiler.checkpoints.onnx.packing import packed_forward

        model = onnx.load_model_from_string(self.graph)
        imported = import_graph(model, self.encoder.limits.context)
        return imported, packed_forward(model, imported, self.encoder)

    def files(self) -> dict[str, bytes]:
        return {GRAPH: self.graph}


Network = DecoderNetwork | EncoderNetwork | OnnxNetwork


def network_of(contents: Contents) -> Network:
    """Return the network that a bundle was built from."""
    manifest = contents.manifest
    if manifest.components.text_encoder is None:
        return DecoderNetwork(manifest.config, manifest.main.kv_dtype or DEFAULT_KV_DTYPE, split=manifest.decoder.split)
    if RECIPE in manifest.config and GRAPH not in contents.files:
        return EncoderNetwork(manifest.config, manifest.text_encoder.text, manifest.text_encoder.lowercase)
    if GRAPH not in contents.files:
        raise BundleError(f"{contents.path} is damaged: it has no {GRAPH}. Copy it again, or compile the model again.")
    return OnnxNetwork(bytes(contents.files[GRAPH]), manifest.text_encoder)
