"""The bundles that are compiled on demand. Finding one takes no network and no heavy import.

An entry is a bundle named for its source and options, and a record beside it of what the source and the compiler
were when it was made. A stale bundle is replaced, so the cache holds one for each way of asking.
"""

import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
from msgspec.structs import replace

from precast.compiler.checkpoints import encoder_root, is_gguf, is_hub_id, is_onnx_file
from precast.compiler.checkpoints.gguf.names import model_name, part_names, projector_beside
from precast.compiler.checkpoints.snapshots import downloaded_commit
from precast.compiler.options import DEFAULT_QUANT, choose_calibration, read_size
from precast.compiler.progress import SILENT, Progress
from precast.runtime.bundle import storage
from precast.runtime.bundle.bundle import Bundle, chosen_variant
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import MANIFEST, KVType, Quantization
from precast.runtime.bundle.writing import locked, remove_abandoned
from precast.runtime.errors import BundleError, CompileError
from precast.runtime.host import processor

FOLDER_VARIABLE = "PRECAST_CACHE"
ENTRY_NAME = re.compile(r"[\w.-]+-[0-9a-f]{10}", re.ASCII)
SUFFIXES = (".json", ".jinja", ".safetensors")
_MODULE_FILES = ("*/config.json", "[0-9]*_*/model.safetensors")


class Origin(msgspec.Struct, frozen=True):
    source: str
    revision: str | None
    calibration: str
    state: str | None
    """A commit of the hub, or a digest of its files' sizes and times."""
    compiler: str
    adapter: str | None = None
    adapter_state: str | None = None
    adapters: dict[str, tuple[str, str | None]] = {}
    """The location and state of each that requests may choose."""
    mmproj_state: str | None = None


@dataclass(frozen=True)
class Entry:
    path: Path

    @property
    def origin(self) -> Origin | None:
        try:
            return msgspec.json.decode(self.record.read_bytes(), type=Origin)
        except (OSError, msgspec.DecodeError):
            return None

    @property
    def origins(self) -> list[Origin]:
        """Its origin, and then that of the entry whose weights it was built around, if it was."""
        if (origin := self.origin) is None:
            return []
        inner = Entry(Path(origin.source))
        below = inner.origin if inner.path.parent == self.path.parent.resolve() else None
        return [origin, below] if below else [origin]

    @property
    def record(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    @property
    def default_quant(self) -> Quantization | None:
        """The weights that its source gets where none are asked for, or None if there is no bundle to tell."""
        try:
            return DEFAULT_QUANT[Contents(self.path).manifest.components.main_name]
        except BundleError:
            return None

    @contextmanager
    def held(self, progress: Progress = SILENT) -> Iterator[None]:
        """Wait for any other process that is compiling this entry."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            self.record.touch()
            with ExitStack() as stack:
                try:
                    before = self.record.stat()
                    with locked(self.record, wait=False) as free:
                        if not free:
                            progress.say("Waiting for another process, which is compiling the same model")
                    stack.enter_context(locked(self.record))
                    # A holder that leaves no bundle removes the record, and with it the lock that others wait for.
                    if not os.path.samestat(before, self.record.stat()):
                        continue
                except FileNotFoundError:
                    continue
                try:
                    yield
                    return
                finally:
                    if not self.path.exists():
                        self.record.unlink(missing_ok=True)

    def move_to(self, other: "Entry") -> None:
        with other.held():
            shutil.rmtree(other.path, ignore_errors=True)
            self.path.rename(other.path)
            other.record.write_bytes(self.record.read_bytes())

    def remove(self) -> None:
        with self.held():
            shutil.rmtree(self.path)


def folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).expanduser()
    return platformdirs.user_cache_path("precast")


def entries() -> list[Entry]:
    """The folder may be shared with other things, so only what has our name and record counts."""
    remove_abandoned(folder())
    found = (Entry(path) for path in sorted(folder().glob("*")) if ENTRY_NAME.fullmatch(path.name))
    return [entry for entry in found if entry.path.is_dir() and entry.record.is_file()]


@dataclass(frozen=True)
class Recipe:
    """A source and the options that it is compiled with, which together name an entry."""

    source: str | os.PathLike[str]
    _: KW_ONLY
    quant: Quantization | None = None
    max_size: int | str | None = None
    kv_dtype: KVType | None = None
    revision: str | None = None
    calibration: str | os.PathLike[str] | None = None
    lora: str | os.PathLike[str] | None = None
    adapters: Mapping[str, str] | None = None
    long_context: bool = False
    mmproj: str | os.PathLike[str] | None = None
    text_only: bool = False
    target: str = "native"
    gpu_layers: int | None = None
    cpu_experts: bool = False
    root: Path | None = None
    commit: str | None = None
    """The source's latest on the hub, which then counts in place of the one that was last downloaded."""

    def find(self) -> Path | None:
        """Return the bundle, unless it is missing or stale."""
        entry, present = self.entry(), self.origin()
        recorded = entry.origin
        if recorded is None or recorded.compiler != present.compiler:
            return None
        # A download that has been deleted to save space does not make its bundle stale.
        states = (
            (self.source, present.state, recorded.state),
            (self.lora, present.adapter_state, recorded.adapter_state),
            (self.mmproj and Path(self.mmproj), present.mmproj_state, recorded.mmproj_state),
            *(
                (source, present.adapters[name][1], recorded.adapters.get(name, ("", ""))[1])
                for name, source in (self.adapters or {}).items()
            ),
        )
        same = all(now == then or (now is None and is_hub_id(part)) for part, now, then in states if part is not None)
        return entry.path if same and _is_sound(entry, self.target) else None

    def entry(self, default_quant: Quantization | None = None) -> Entry:
        if (size := read_size(self.max_size)) is not None:
            return self._place(f"{size / 1e6:.15g}MB")
        # These keep the weights that they hold, and a GGUF file may not have been downloaded yet.
        own = "rebuilt" if storage.is_bundle(self.source) else "gguf" if is_gguf(self.source) else None
        # The default depends on the model's components, which may not be known until it has been compiled.
        defaults = filter(None, (self._place(default).default_quant for default in DEFAULT_QUANT.values()))
        return self._place(self.quant or own or default_quant or next(defaults, DEFAULT_QUANT["decoder"]))

    def origin(self) -> Origin:
        """Describe the source and the compiler as they are now."""
        source, revision, lora = self.source, self.revision, self.lora
        adapter: tuple[str | None, str | None] = (None, None) if lora is None else (_location(lora), _state(lora, None))
        named = {name: (_location(each), _state(each, None)) for name, each in (self.adapters or {}).items()}
        state = self.commit or _state(source, revision)
        tower = _disk_state(Path(self.mmproj)) if self.mmproj else None
        origin = Origin(_location(source), revision, self._text, state, compiler_fingerprint(), *adapter)
        return replace(origin, adapters=named, mmproj_state=tower)

    @functools.cached_property
    def _text(self) -> str:
        chosen = choose_calibration(self.quant, self.calibration, self.max_size is not None)
        return f"text {_digest(chosen.read_bytes()):.12}" if isinstance(chosen, Path) else chosen

    def _place(self, weights: str) -> Entry:
        location, adapter = _location(self.source), None if self.lora is None else _location(self.lora)
        # Machines of several kinds may share one home folder.
        machine = processor.system(), processor.architecture(), sorted(processor.features())
        choices: list[object] = [
            location,
            self.revision,
            weights,
            # Stored entries have "f16" for the default, which is not always that.
            {None: "f16", "f16": "only f16"}.get(self.kv_dtype, self.kv_dtype),
            self._text,
            self.target,
        ]
        choices += [machine, adapter, "long context" if self.long_context else None]
        choices += filter(None, [chosen_variant()])
        choices += ["text only"] * self.text_only + ([_location(Path(self.mmproj))] if self.mmproj else [])
        choices += [[self.gpu_layers, self.cpu_experts]] * (self.gpu_layers is not None or self.cpu_experts)
        choices += sorted((name, _location(each)) for name, each in (self.adapters or {}).items())
        # In the hub's cache, a GGUF file is a link to one that is named for its hash.
        name = model_name(Path(self.source if is_gguf(self.source) else location).name)
        label = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:60] or "model"
        return Entry((self.root or folder()) / f"{label}-{weights}-{_digest(json.dumps(choices).encode()):.10}")


def cached_bundle(
    source: str | os.PathLike[str], build: Callable[[Path], object], *, progress: Progress = SILENT, **options: Any
) -> Path:
    """Return the bundle of a `Recipe`, calling `build` with its path first if it is missing or stale."""
    recipe = Recipe(source, **options)
    if found := recipe.find():
        return found
    entry = recipe.entry()
    try:
        with entry.held(progress):
            if found := recipe.find():
                return found
            before = recipe.origin()
            if not _is_sound(entry, recipe.target):
                shutil.rmtree(entry.path, ignore_errors=True)
            # The old record stays meanwhile, so a build that fails or is killed leaves the old bundle in use.
            build(entry.path)
            # A download is known only afterwards, and a folder may have been changed during the compile.
            after = recipe.origin()
            adapter_state = (after if recipe.lora is not None and is_hub_id(recipe.lora) else before).adapter_state
            adapters = {
                name: (after if is_hub_id(each) else before).adapters[name]
                for name, each in (recipe.adapters or {}).items()
            }
            origin = replace(after if is_hub_id(source) else before, adapter_state=adapter_state, adapters=adapters)
            entry.record.write_bytes(msgspec.json.encode(origin))
            if (final := recipe.entry(entry.default_quant)) != entry:
                entry.move_to(final)
            return final.path
    except OSError as error:
        raise CompileError(
            f"Cannot write to the cache in {entry.path.parent}: {error.strerror}. "
            f"Make room there, or set {FOLDER_VARIABLE} to another folder."
        ) from None


def compiler_fingerprint() -> str:
    """A digest of the code that decides what a bundle holds. A version number would miss an edited checkout."""
    package = Path(__file__).parent.parent
    files = {file for part in ("compiler", "models") for file in (package / part).rglob("*.*")}
    files -= set((package / "compiler" / "export").rglob("*.*"))
    digest = hashlib.sha256()
    for file in sorted(files):
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith("."):
            digest.update(bytes(file.relative_to(package)) + b"\0" + file.read_bytes() + b"\0")
    return digest.hexdigest()


def _is_sound(entry: Entry, target: str) -> bool:
    try:
        contents = Contents(entry.path)
        if target == "native":
            Bundle(contents)
    except BundleError:
        return False
    return True


def _location(source: str | os.PathLike[str]) -> str:
    return str(source) if is_hub_id(source) else os.fsencode(Path(source).resolve()).decode(errors="backslashreplace")


def _state(source: str | os.PathLike[str], revision: str | None) -> str | None:
    return (
        downloaded_commit(str(source).partition(":")[0], revision) if is_hub_id(source) else _disk_state(Path(source))
    )


def _disk_state(source: Path) -> str | None:
    # The time of the last change of status moves even when a copy keeps the time of modification.
    with suppress(OSError):
        if is_onnx_file(source):
            paths = _encoder_files(encoder_root(source))
        elif any(source.glob("*.onnx")) or any(source.glob("onnx/*.onnx")):
            paths = _encoder_files(source)
        elif source.is_dir() and storage.is_bundle(source):
            # It has the hashes of the others, and a new link to the weights would count as a change of them.
            paths = [source / MANIFEST]
        elif source.is_dir():
            paths = [file for file in source.iterdir() if file.suffix in SUFFIXES]
            paths += source.glob("additional_chat_templates/*.jinja")
            if (source / "modules.json").exists() or (source / "1_Pooling").exists():
                paths += (file for pattern in _MODULE_FILES for file in source.glob(pattern))
        else:
            paths = [source.with_name(name) for name in part_names(source.name)]
            paths += filter(None, [projector_beside(source)])
        files = {str(file.resolve()): file.stat() for file in paths if file.exists()}
        state = {name: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files.items()}
        return _digest(json.dumps(state, sort_keys=True).encode())
    return None


def _encoder_files(root: Path) -> list[Path]:
    """External data may have any name, so only what is plainly something else is left out."""
    found = (file for pattern in ("*", "onnx/*", *_MODULE_FILES) for file in root.glob(pattern))
    return [file for file in found if file.is_file() and file.suffix not in (".log", ".md", ".out", ".py", ".txt")]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
