"""A bundle that can run on this machine. Whatever can be refused before native code runs is refused here."""

import atexit
import ctypes
import os
import resource
import shlex
import tempfile
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import ABI_VERSION, ADAPTERS, TOKENIZER, WEIGHTS, Library
from precast.runtime.bundle.on_demand import compile_into_cache, has_compiler
from precast.runtime.errors import BundleError, CompileError
from precast.runtime.host import processor
from precast.runtime.host.resources import read_sparsely
from precast.runtime.host.tvm_runtime import runtime_version

VARIANT_VARIABLE = "PRECAST_VARIANT"
OPEN_FILES = Path("/proc/self/fd")

_library_copies: dict[str, Path] = {}
"""By hash, for the life of the process: the loader takes a path that it has seen for the same library."""


class StaleLibraryError(BundleError):
    """A bundle's libraries are for another step ABI or TVM. Its weights are good."""


class Bundle:
    def __init__(self, contents: Contents, variant: str | None = None) -> None:
        self._contents = contents
        self.path = contents.path
        self.manifest = contents.manifest
        self._require_platform()
        self._require_versions()
        self.library = self._choose_library(variant)
        # Hashing the weights would read them all, so that is left to `precast check`. Bad weights crash nothing.
        contents.verify(name for name in self.manifest.files if name != WEIGHTS)
        self.tokenizer_json = contents.text(TOKENIZER)
        self.chat_template = contents.chat_template()
        self._tensor_bytes = np.frombuffer(contents.tensor_bytes(), np.uint8)
        for tensor, weight in zip(self.manifest.tensors, self.weights(), strict=False):
            if tensor.on_disk:
                read_sparsely(weight.ctypes.data, weight.nbytes)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Open a folder or a packed bundle, or raise `BundleError`."""
        return cls.of(Contents(path))

    @classmethod
    def of(cls, contents: Contents) -> Self:
        """Open checked contents, or a copy with new libraries if theirs were built for another release."""
        try:
            return cls(contents, chosen_variant())
        except StaleLibraryError:
            if not has_compiler():
                raise
        try:
            rebuilt = compile_into_cache(contents.path, progress=False)
        except CompileError as error:
            message = f"{contents.path} needs new libraries for this release, and building them failed. {error}"
            raise BundleError(message) from None
        return cls(Contents(rebuilt), chosen_variant())

    def library_path(self) -> Path:
        """Return a private copy of the library, which holds the very bytes that were verified."""
        digest = self.manifest.files[self.library.file].sha256
        if digest not in _library_copies:
            try:
                _library_copies[digest] = _copy_library(self.library.file, self._contents.files[self.library.file])
            except OSError as error:
                raise BundleError(
                    f"Cannot copy the library of {self.path} for loading: {error.strerror}. "
                    "Set TMPDIR to a folder with room in it."
                ) from None
        return _library_copies[digest]

    def weights(self) -> list[NDArray[np.uint8]]:
        """Return flat, read-only, aligned views of one mapping, in the order of `manifest.tensors`."""
        return np.split(self._tensor_bytes, np.cumsum([tensor.size for tensor in self.manifest.tensors[:-1]]))

    def constants(self) -> dict[str, NDArray[np.uint8]]:
        """Return the inputs of `step` that never change, by name."""
        files = self._contents.files
        return {"adapter_pool": np.frombuffer(files[ADAPTERS], np.uint8)} if self.manifest.adapters else {}

    def lock_weights(self) -> None:
        """Read the weights into memory, and keep those that are `resident` there for as long as they are mapped."""
        weights = [each for tensor, each in zip(self.manifest.tensors, self.weights(), strict=True) if tensor.resident]
        libc = ctypes.CDLL(None, use_errno=True)
        if any(libc.mlock(ctypes.c_void_p(each.ctypes.data), ctypes.c_size_t(each.nbytes)) for each in weights):
            limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
            allowed = "no limit" if limit == resource.RLIM_INFINITY else f"a limit of {limit:,} bytes"
            raise BundleError(
                f"Cannot lock {self.manifest.resident_bytes:,} bytes of weights in memory, with {allowed}: "
                f"{os.strerror(ctypes.get_errno())}. Raise `ulimit -l` (LimitMEMLOCK under systemd), "
                "free some memory, or leave out --mlock."
            )

    def _require_platform(self) -> None:
        target = self.manifest.target
        if (target.system, target.architecture) != (processor.system(), processor.architecture()):
            self._refuse(
                f"was compiled for {target.system} on {target.architecture}, "
                f"and this machine is {processor.system()} on {processor.architecture()}"
            )

    def _require_versions(self) -> None:
        abi, tvm = self.manifest.abi_version, self.manifest.tvm_version
        if abi != ABI_VERSION:
            self._refuse(f"has step ABI {abi}, and this release runs step ABI {ABI_VERSION}", StaleLibraryError)
        if tvm != runtime_version():
            self._refuse(f"was compiled by TVM {tvm}, and this runtime is {runtime_version()}", StaleLibraryError)

    def _choose_library(self, variant: str | None) -> Library:
        libraries = self.manifest.target.libraries
        candidates = [library for library in libraries if variant in (None, library.variant)]
        if not candidates:
            held = ", ".join(library.variant for library in libraries) or "none"
            if variant is None:
                self._refuse("holds no library")
            raise BundleError(f"{VARIANT_VARIABLE} is {variant!r}, but the variants of {self.path} are: {held}.")
        for library in candidates:
            if processor.features().issuperset(library.features):
                return library
        plainest = candidates[-1]
        missing = ", ".join(feature for feature in plainest.features if feature not in processor.features())
        problem = f"needs {missing} for its variant {plainest.variant}, which this processor lacks"
        if variant is None:
            self._refuse(problem)
        raise BundleError(f"{self.path} {problem}. Unset {VARIANT_VARIABLE}.")

    def _refuse(self, problem: str, kind: type[BundleError] = BundleError) -> NoReturn:
        """Refuse a bundle whose weights are good, and name the command that makes it run here."""
        targets = {("linux", "x86_64"): "x86-64", ("linux", "aarch64"): "aarch64", ("darwin", "aarch64"): "macos-arm64"}
        target = targets.get((processor.system(), processor.architecture()), "native")
        raise kind(
            f"{self.path} {problem}. Rebuild it wherever the compiler is installed, with no need for its source: "
            f"precast compile {shlex.quote(str(self.path))} --target {target}"
        )


def chosen_variant() -> str | None:
    return os.environ.get(VARIANT_VARIABLE) or None


def _copy_library(name: str, code: memoryview) -> Path:
    if hasattr(os, "memfd_create") and OPEN_FILES.is_dir():
        # A file in memory needs no folder that is both writable and executable, and is never left behind.
        descriptor = os.memfd_create(name)
        path = OPEN_FILES / str(descriptor)
    else:
        descriptor, temporary = tempfile.mkstemp(prefix="precast-", suffix=f"-{name}")
        path = Path(temporary)
        atexit.register(path.unlink, missing_ok=True)
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(code)
    return path
