"""Whether a model would compile, and the disk and memory that it would take, with none of its weights downloaded."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import msgspec

from precast.compiler.checkpoints import is_gguf, is_hub_id, locate
from precast.compiler.checkpoints.base import StoredTensor
from precast.compiler.checkpoints.encoders import (
    EncoderCheckpoint,
    describe_encoder,
    encoder_file,
    find_encoder,
    has_weights,
    is_encoder,
)
from precast.compiler.checkpoints.gguf.checkpoint import GGUFCheckpoint
from precast.compiler.checkpoints.gguf.hub import find_gguf
from precast.compiler.checkpoints.gguf.names import list_names
from precast.compiler.checkpoints.quantized.matrices import FP8_AS
from precast.compiler.checkpoints.quantized.schemes import FP8, Scheme, read_scheme
from precast.compiler.checkpoints.repository import LocalFolder, Repository, optional_json, read_json
from precast.compiler.checkpoints.sentence import SentenceFiles
from precast.compiler.checkpoints.snapshots import save_branch
from precast.compiler.checkpoints.transformers import Description, TransformersCheckpoint, refuse_other_things
from precast.compiler.formats import BITS, FLOAT_TYPES, packed_size
from precast.compiler.graph.encoding import CPU_CONTEXT
from precast.compiler.graph.tracing import cache_groups, limits
from precast.compiler.options import DEFAULT_KV_DTYPE
from precast.compiler.progress import SILENT
from precast.compiler.weights.tensors import choose_format
from precast.compiler.weights.views import find_views
from precast.models.encoders import define_encoder
from precast.models.families import define
from precast.models.layers.decoder import Decoder
from precast.models.layers.encoder import Encoder
from precast.models.ops import Weight
from precast.models.recipe import RECIPE
from precast.runtime.bundle.manifest import Quantization
from precast.runtime.cache.groups import managers_for
from precast.runtime.cache.memories import WORKING_BYTES
from precast.runtime.cache.sizing import DEFAULT_CACHE_TOKENS

SHORT_CONTEXT = 4096
LIBRARY_BYTES = 1_000_000
TOKENIZER_BYTES_A_TOKEN = 80
"""About what tokenizer.json takes: SmolLM2's has 43, and SmolLM3's 134."""


class Size(msgspec.Struct):
    quant: Quantization
    weight_bytes: int
    disk_bytes: int
    memory_bytes: dict[int, int]
    """By the tokens in the cache, as the memory fit counts it on a CPU."""


class Estimate(msgspec.Struct):
    name: str
    notes: list[str]
    family: str | None = None
    parameters: int = 0
    context: int = 0
    stored_as: str | None = None
    checkpoint_bytes: int = 0
    sizes: list[Size] = []
    """Empty where only the weights' own file could tell."""


def estimate(source: str, revision: str | None = None) -> Estimate:
    """Raise the `CompileError` that a compile would, if its cause is known by now."""
    with ExitStack() as afterwards:
        if is_hub_id(source):
            afterwards.callback(save_branch(source.partition(":")[0], revision))
        return _estimate(source, revision)


def _estimate(source: str, revision: str | None) -> Estimate:
    if is_hub_id(source) and is_gguf(source):
        files = list_names(find_gguf(source, revision, SILENT)[1])
        return Estimate(source, [f"Its config is inside {files}. With no --quant, a bundle is about as large as that."])
    path = Path(source)
    if path.suffix.lower() == ".json" and path.is_file():
        # A config that is named alone may have nothing to do with its neighbours, unless it has its usual name.
        folder = LocalFolder(path.parent)
        if path.name != "config.json":
            folder.files, folder.name, folder.location = (), path.stem, source
        return _from_config(folder, read_json(path))
    found = locate(source, revision, SILENT)
    if isinstance(found, Path) and is_gguf(found):
        return _from_gguf(GGUFCheckpoint(found))
    # A folder may hold no more than a config so far. On the hub, what is missing will stay so.
    if isinstance(found, LocalFolder) and not has_weights(found):
        refuse_other_things(found)
        return _from_config(found, optional_json(found, "config.json"))
    if encoder := encoder_file(found) if isinstance(found, Path) else find_encoder(found):
        if isinstance(encoder, EncoderCheckpoint):
            dtype = _declared_type(encoder.config, "float32")
            return _from_declared(encoder.name, encoder.notes, encoder.config, encoder.model, encoder.scheme, dtype)
        encoder.refuse_decoder_config()
        return Estimate(encoder.repository.name, [f"It is a text encoder, whose operators are inside {encoder.file}."])
    assert not isinstance(found, Path)
    refuse_other_things(found)
    checkpoint = TransformersCheckpoint(found)
    return msgspec.structs.replace(_from_config(found, checkpoint.config), notes=checkpoint.notes)


def _from_config(repository: Repository, config: dict[str, Any]) -> Estimate:
    if is_encoder(repository, config):
        config, encoder, _ = describe_encoder(repository, SentenceFiles(repository), config)
        scheme, dtype = read_scheme(repository, config), _declared_type(config, "float32")
        return _from_declared(repository.name, [], config, encoder, scheme, dtype)
    description = Description(repository, config)
    model, dtype = description.survey.model, _declared_type(config, "bfloat16")
    return _from_declared(repository.name, description.notes, config, model, description.scheme, dtype)


def _declared_type(config: dict[str, Any], default: str) -> str:
    holders = (config, config["text_config"] if isinstance(config.get("text_config"), dict) else {})
    declared = (holder.get(name) for holder in holders for name in ("dtype", "torch_dtype"))
    return next((str(each) for each in declared if each in FLOAT_TYPES.values()), default)


def _from_declared(
    name: str, notes: list[str], config: dict[str, Any], model: Decoder | Encoder, scheme: Scheme | None, dtype: str
) -> Estimate:
    stored, size = {}, 0.0
    for weight in model.parts(Weight):
        stored[weight], bits = _declared(weight, scheme, dtype)
        size += math.prod(weight.shape) * bits / 8
    found = Estimate(name, notes, stored_as=scheme.name if scheme else dtype)
    return _with_sizes(found, config, model, stored.__getitem__, round(size))


def _declared(weight: Weight, scheme: Scheme | None, dtype: str) -> tuple[StoredTensor, float]:
    """Return a weight as the config says that it is stored, and about how many bits each value has there."""
    module = weight.name.partition("[")[0].removesuffix(".weight").replace("*", "0")
    format = scheme.format_of(module, weight.role == "matrix") if scheme and weight.role != "vector" else None
    if format is None:
        return StoredTensor(weight.shape, dtype), 32 if dtype == "float32" else 16
    if format == FP8:
        return StoredTensor(weight.shape, FP8_AS), 8
    bits = BITS[format] + (0.5 if format.group_size == 16 else 0.25)
    if weight.transposed:
        return StoredTensor(weight.shape, "float32"), bits
    return StoredTensor(weight.shape, "codes", format, stays=True), bits


def _from_gguf(file: GGUFCheckpoint) -> Estimate:
    found = Estimate(file.name, [], stored_as=f"GGUF, {file.quantization or 'floats'}")
    size = sum(map(file.stored_size, file.tensors))
    model = (define_encoder if RECIPE in file.config else define)(file.config)
    return _with_sizes(found, file.config, model, lambda each: find_views(each, file)[0].stored, size)


def _with_sizes(
    found: Estimate,
    config: dict[str, Any],
    model: Decoder | Encoder,
    stored: Callable[[Weight], StoredTensor],
    size: int,
) -> Estimate:
    weights = {weight: stored(weight) for weight in model.parts(Weight)}
    if isinstance(model, Encoder):
        context, vocabulary = min(model.body.context, CPU_CONTEXT), model.body.vocab_size
        caches = {context: 0}
    else:
        context, vocabulary = model.config.context, model.config.vocab_size
        managers = managers_for(list(cache_groups(model, DEFAULT_KV_DTYPE)), limits(model).step_tokens)
        caches = {
            tokens: sum(each.least_bytes(-(-tokens // each.page_tokens)) for each in managers)
            for tokens in sorted({min(each, context) for each in (SHORT_CONTEXT, DEFAULT_CACHE_TOKENS)})
        }
    sizes = []
    for quant in get_args(Quantization):
        packed = {
            weight: math.prod(weight.shape[:-2]) * packed_size(weight.shape[-2:], choose_format(weight, tensor, quant))
            for weight, tensor in weights.items()
        }
        total, resident = sum(packed.values()), sum(size for weight, size in packed.items() if weight.role != "table")
        disk = total + LIBRARY_BYTES + TOKENIZER_BYTES_A_TOKEN * vocabulary
        sizes.append(
            Size(quant, total, disk, {tokens: resident + WORKING_BYTES + cache for tokens, cache in caches.items()})
        )
    return msgspec.structs.replace(
        found,
        family=config["model_type"],
        parameters=sum(math.prod(weight.shape) for weight in weights),
        context=context,
        checkpoint_bytes=size,
        sizes=sizes,
    )
