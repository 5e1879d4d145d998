"""A bundle's files, checked against its manifest. Whether they run on this machine is `Bundle`'s question."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from precast.runtime.bundle import storage
from precast.runtime.bundle.manifest import (
    ADAPTERS,
    CHAT_TEMPLATE,
    FORMAT_VERSION,
    MANIFEST,
    SAMPLING_DEFAULTS,
    TOKENIZER,
    WEIGHTS,
    Manifest,
    Tensor,
    checksum,
)
from precast.runtime.bundle.migration import migrate
from precast.runtime.errors import BundleError, RequestError
from precast.runtime.request import Sampling

ALIGNMENT = 64
"""Of every tensor in memory. Kernels assume it."""

MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)


def weights_header(tensors: Sequence[Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The start of the weights file, padded so that the tensors after it are aligned."""
    text = msgspec.json.encode(({"__metadata__": metadata} if metadata else {}) | _weights_index(tensors))
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _weights_index(tensors: Sequence[Tensor]) -> dict[str, Any]:
    index, offset = {}, 0
    for tensor in tensors:
        index[tensor.name] = {"dtype": "U8", "shape": [tensor.size], "data_offsets": [offset, offset + tensor.size]}
        offset += tensor.size
    return index


class Contents:
    """Every file is mapped at once, so a bundle that is replaced afterwards does not change under its reader."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.files: dict[str, memoryview] = {}
        try:
            read = storage.open_reader(self.path)
            self._take(MANIFEST, read)
            self._document = self._read_document()
            self.manifest = self._read_manifest(read)
            for name, file in self.manifest.files.items():
                storage.require_plain_name(self.path, name)
                self._take(name, read, file.size)
        except OSError as error:
            raise BundleError(f"Cannot read {error.filename or self.path}: {error.strerror}.") from None

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Compare some files, or all, with their hashes, and the manifest with its own checksum."""
        found, recorded = checksum(self._document), self._document.get("checksum")
        if found != recorded:
            self._refuse(f"its {MANIFEST} has changed since the compile (checksum {found:.12}, not {recorded!s:.12})")
        for name in self.manifest.files if names is None else names:
            found, recorded = hashlib.sha256(self.files[name]).hexdigest(), self.manifest.files[name].sha256
            if found != recorded:
                self._refuse(f"the SHA-256 of {name} is {found}, and the manifest says {recorded!r}")

    def require_weights(
        self, quant: str | None, revision: str | None, calibration: object, lora: object = None, size: object = None
    ) -> None:
        """Refuse the choices that only the bundle's checkpoint could honour."""
        held = self.manifest.quantization
        asked = {"--quant": None if quant == held else quant, "--revision": revision, "--calibration": calibration}
        asked |= {"--lora": lora, "--max-size": size}
        if flags := [flag for flag, value in asked.items() if value is not None]:
            raise BundleError(
                f"{self.path} is a bundle, whose {held} weights are fixed. "
                f"Leave out {' and '.join(flags)}, or give the model that it was made from."
            )

    def text(self, name: str) -> str:
        try:
            return str(self.files[name], "utf-8")
        except UnicodeDecodeError:
            self._refuse(f"{name} is not UTF-8 text")

    def chat_template(self) -> str | None:
        return self.text(CHAT_TEMPLATE) if CHAT_TEMPLATE in self.files else None

    def tensor_bytes(self) -> memoryview:
        """The tensors of the manifest, end to end."""
        data, tensors = self.files[WEIGHTS], self.manifest.tensors
        start = 8 + int.from_bytes(data[:8], "little")
        try:
            index = msgspec.json.decode(data[8:start])
        except MALFORMED:
            index = None
        if (
            index != _weights_index(tensors)
            or len(data) != start + sum(tensor.size for tensor in tensors)
            or any(size % ALIGNMENT for size in (start, *(tensor.size for tensor in tensors)))
        ):
            self._refuse(f"the header of {WEIGHTS} does not list the manifest's tensors, aligned to {ALIGNMENT} bytes")
        return data[start:]

    def _take(self, name: str, read: storage.Reader, size: int | None = None) -> None:
        data = read(name)
        if data is None and name == MANIFEST:
            raise BundleError(
                f"{self.path} is not a bundle, or is truncated: it has no {MANIFEST}. "
                "Copy it again, or make one with `precast compile SOURCE -o BUNDLE`."
            )
        if data is None:
            self._refuse(f"{name} is missing")
        if size is not None and len(data) != size:
            problem = "is truncated" if len(data) < size else "has changed"
            self._refuse(f"{name} {problem}: it has {len(data):,} bytes, and the manifest says {size:,}")
        self.files[name] = data

    def _read_document(self) -> dict[str, Any]:
        try:
            document = msgspec.json.decode(self.files[MANIFEST], type=dict[str, Any])
        except MALFORMED as error:
            self._refuse(f"its {MANIFEST} cannot be read ({error})")
        # Comes before the other fields, whose meaning a newer format may have changed.
        version = document.get("format_version")
        if type(version) is not int or version < 1:
            self._refuse(f"its {MANIFEST} has no valid format_version")
        if version > FORMAT_VERSION:
            raise BundleError(
                f"{self.path} has bundle format {version}, and this release reads up to format {FORMAT_VERSION}. "
                "Upgrade precast, or compile the model again with this release."
            )
        return document

    def _read_manifest(self, read: storage.Reader) -> Manifest:
        try:
            manifest = msgspec.convert(migrate(self._document, read), Manifest)
        except MALFORMED as error:
            self._refuse(f"its {MANIFEST} is not valid ({error})")
        adapters = [ADAPTERS] if manifest.adapters else []
        for name in (WEIGHTS, TOKENIZER, *adapters, *(library.file for library in manifest.target.libraries)):
            storage.require_plain_name(self.path, name)
            if name not in manifest.files:
                self._refuse(f"its {MANIFEST} does not list {name}")
        tokens = manifest.text.stop_tokens + manifest.text.suppress_tokens
        tokens += manifest.probe.tokens if manifest.probe else ()
        vocab_size = manifest.main.vocab_size
        if outside := [token for token in tokens if not 0 <= token < vocab_size]:
            self._refuse(f"its {MANIFEST} names token {outside[0]}, outside a vocabulary of {vocab_size}")
        defaults: dict[str, Any] = manifest.text.sampling_defaults
        if unknown := defaults.keys() - set(SAMPLING_DEFAULTS):
            self._refuse(f"its {MANIFEST} has the unknown sampling default {min(unknown)!r}")
        try:
            Sampling(**defaults)
        except RequestError as error:
            self._refuse(f"its {MANIFEST} has a sampling default out of range ({error})")
        return manifest

    def _refuse(self, problem: str) -> NoReturn:
        raise BundleError(f"{self.path} is damaged: {problem}. Copy it again, or compile the model again.") from None
