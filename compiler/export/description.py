"""What the library's C is told of a model, and the file of weights that goes with it."""

import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import groupby
from operator import attrgetter

from precast.compiler.export.spelling import array, literal
from precast.compiler.export.text.compile import compile_text
from precast.compiler.export.text.tables import refuse
from precast.compiler.export.variants import program_symbol
from precast.compiler.networks import OnnxNetwork
from precast.compiler.sources import BundleSource
from precast.compiler.targets import Variant
from precast.runtime.bundle.files import ALIGNMENT, Contents, weights_header
from precast.runtime.bundle.manifest import SAMPLING_DEFAULTS, WEIGHTS, Tensor, TensorFormat
from precast.runtime.cache.groups import KINDS
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError
from precast.runtime.request import FALLBACK_TEMPERATURE, Sampling

FILE_FORMAT = "1"
"""Of the file of weights, whose header `c/weights.c` reads."""


class Description:
    """Making one refuses whatever an export cannot reproduce."""

    def __init__(self, contents: Contents, tokens_only: bool) -> None:
        self._source = source = BundleSource(contents, text_only=True)
        self._manifest = manifest = contents.manifest
        self.network, self.tensors = source.network, source.plan()
        if isinstance(self.network, OnnxNetwork):
            raise CompileError("It is an ONNX graph, which needs TVM's runtime. Export the model's safetensors.")
        if manifest.adapters:
            raise CompileError("It has adapters to choose among. Export the model with --lora, which merges one.")
        if manifest.components.text_encoder and manifest.text_encoder.scores:
            raise CompileError("It is a reranker, and an export takes no pairs of texts. Serve it with the wheel.")
        self._components = self.network.describe("cpu")
        self._vocabulary = min(Tokenizer(source.tokenizer_json).size, manifest.main.vocab_size)
        tables = b"" if tokens_only else self._text_tables()
        tables += bytes(-len(tables) % ALIGNMENT)
        # Plain ASCII, since the library compares it with the JSON as that is spelled.
        name = re.sub(r"[^\w./:+ -]", "?", f"{manifest.name:.80} at {manifest.quantization:.30}", flags=re.ASCII)
        digest = blake2b(manifest.files[WEIGHTS].sha256.encode() + tables, digest_size=8).hexdigest()
        self._label = f"{name} (export {digest})"
        entries = [Tensor("precast.text", (len(tables),), TensorFormat("int", 8), len(tables))] if tables else []
        self._header = weights_header([*entries, *self.tensors], {"precast_export": FILE_FORMAT, "model": self._label})
        self._head = self._header + tables
        self.file_bytes = len(self._head) + sum(tensor.size for tensor in self.tensors)

    def functions(self) -> dict[str, tuple[str, ...]]:
        """Name the inputs that the library's C gives each function, in its order."""
        if self._components.text_encoder:
            return {"encode": ("token_ids", "token_types", "starts", "pool_starts")}
        step = ["token_ids", "positions", "query_starts", "kv_lengths", "output_rows"]
        for number, group in enumerate(self._components.main.cache_groups):
            step += [f"{name}{number}" for name in ("pool", *KINDS[group.kind].inputs)]
        return {"step": tuple(step), "head": ("inputs",), "log_softmax": ("inputs",), "sample": ("logits", "orders")}

    def weights(self) -> Iterator[bytes | memoryview]:
        yield self._head
        yield from self._source.encode(self.tensors)

    def source(self, variants: Sequence[Variant]) -> str:
        """Return the C that defines `pc_export`."""
        manifest, main, encoder = self._manifest, self._components.main, self._components.text_encoder
        symbols = [program_symbol(variant.name) for variant in variants]
        listed = [
            (variant.name, array("char *const", [*variant.features, 0]), f"&{symbol}".encode())
            for variant, symbol in zip(variants, symbols, strict=True)
        ]
        groups = [(group.kind == "recurrent", group.page_bytes, group.window or 0) for group in main.cache_groups]
        suppressed = [token for token in manifest.text.suppress_tokens if token < self._vocabulary]
        chosen = manifest.text.sampling_defaults or {"temperature": FALLBACK_TEMPERATURE}
        fields = {
            "name": manifest.name,
            "quantization": manifest.quantization,
            "label": self._label,
            **_counted("variant", "pc_variant", listed),
            "tables_start": len(self._header),
            "tensors_start": len(self._head),
            "file_bytes": self.file_bytes,
            "digest": b"0x" + blake2b(self._head, digest_size=8).digest()[::-1].hex().encode(),
            "file_format": FILE_FORMAT,
            **_counted("extent", "pc_extent", list(self._extents())),
            "context": main.limits.context,
            "step_tokens": main.limits.step_tokens,
            "page_tokens": main.cache_groups[0].page_tokens if groups else 0,
            "dimensions": encoder.dimensions if encoder else 0,
            "vocabulary": self._vocabulary,
            **_counted("group", "pc_group", groups),
            **_counted("stop_token", "int32_t", manifest.text.stop_tokens),
            **_counted("suppressed_token", "int32_t", suppressed),
            "sampling": {name: chosen.get(name, getattr(Sampling(), name)) for name in SAMPLING_DEFAULTS},
        }
        programs = f"extern const pc_program {', '.join(symbols)};"
        return f'#include "program.h"\n{programs}\nconst pc_description pc_export = {literal(fields)};\n'

    def _text_tables(self) -> bytes:
        source, encoder = self._source, self._components.text_encoder
        if encoder and encoder.text.chat:
            refuse("an embedder that reads its texts through a chat template")
        if encoder:
            return compile_text(source.tokenizer_json, None, source.text, lowercase=encoder.lowercase)
        return compile_text(source.tokenizer_json, source.chat_template, source.text)

    def _extents(self) -> Iterator[tuple[int, int, bool]]:
        start = 0
        for on_disk, run in groupby(self.tensors, attrgetter("on_disk")):
            size = sum(tensor.size for tensor in run)
            yield start, size, on_disk
            start += size


def _counted(name: str, kind: str, elements: Sequence[object]) -> dict[str, object]:
    return {f"{name}s": array(kind, elements) if elements else 0, f"{name}_count": len(elements)}
