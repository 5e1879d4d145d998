"""The bundles that `run` and `serve` compile for themselves. Finding one takes no network and no heavy import.

An entry is a bundle named for its source and options, and a record beside it of what the source and the compiler
were when it was made. A stale bundle is replaced, so the cache holds one for each way of asking.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import platformdirs
from msgspec.structs import replace

from precast.compiler.checkpoints import encoder_root, is_gguf, is_hub_id, is_onnx_file
from precast.compiler.checkpoints.gguf.names import model_name, part_names
from precast.compiler.checkpoints.snapshots import downloaded_commit
from precast.compiler.options import DEFAULT_KV_DTYPE, DEFAULT_QUANT, choose_calibration
from precast.compiler.progress import SILENT, Progress
from precast.runtime.bundle import storage
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import KVType, Quantization
from precast.runtime.bundle.writing import locked, remove_abandoned
from precast.runtime.errors import BundleError, CompileError
from precast.runtime.host import processor

FOLDER_VARIABLE = "PRECAST_CACHE"
ENTRY_NAME = re.compile(r"[\w.-]+-[0-9a-f]{10}", re.ASCII)
SUFFIXES = (".json", ".jinja", ".safetensors")


class Origin(msgspec.Struct, frozen=True):
    source: str
    revision: str | None
    calibration: str
    state: str | None
    """A commit of the hub, or a digest of its files' sizes and times."""
    compiler: str
    adapter: str | None = None
    adapter_state: str | None = None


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
        self.record.touch()
        try:
            with locked(self.record, wait=False) as free:
                if not free:
                    progress.say("Waiting for another process, which is compiling the same model")
            with locked(self.record):
                yield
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


def cached_bundle(
    source: str | os.PathLike[str],
    build: Callable[[Path], object],
    *,
    quant: Quantization | None = None,
    kv_dtype: KVType | None = None,
    revision: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    long_context: bool = False,
    target: str = "native",
    root: Path | None = None,
    progress: Progress = SILENT,
) -> Path:
    """Return the bundle of a source, calling `build` with its path first if it is missing or stale."""
    # These keep the weights that they hold, and a GGUF file may not have been downloaded yet.
    weights = quant or ("rebuilt" if storage.is_bundle(source) else "gguf" if is_gguf(source) else None)
    chosen = choose_calibration(quant, calibration)
    text = f"text {_digest(chosen.read_bytes()):.12}" if isinstance(chosen, Path) else chosen
    on_hub = is_hub_id(source)
    location, adapter = _location(source), None if lora is None else _location(lora)
    # Machines of several kinds may share one home folder.
    machine = processor.system(), processor.architecture(), sorted(processor.features())
    # In the hub's cache, a GGUF file is a link to one that is named for its hash.
    name = model_name(Path(source if is_gguf(source) else location).name)
    label = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:60] or "model"

    def place(weights: str) -> Entry:
        choices = [location, revision, weights, kv_dtype or DEFAULT_KV_DTYPE, text, target, machine]
        choices += [adapter, "long context" if long_context else None]
        return Entry((root or folder()) / f"{label}-{weights}-{_digest(json.dumps(choices).encode()):.10}")

    # The default depends on the model's components, which may not be known until it has been compiled.
    defaults = (place(default).default_quant for default in DEFAULT_QUANT.values())
    entry = place(weights or next(filter(None, defaults), DEFAULT_QUANT["decoder"]))

    def look() -> Origin:
        adapter_state = None if lora is None else _state(lora, None)
        return Origin(
            location, revision, text, _state(source, revision), compiler_fingerprint(), adapter, adapter_state
        )

    def is_current() -> bool:
        recorded, present = entry.origin, look()
        if recorded is None or recorded.compiler != present.compiler:
            return False
        # A download that has been deleted to save space does not make its bundle stale.
        states = ((source, present.state, recorded.state), (lora, present.adapter_state, recorded.adapter_state))
        same = all(now == then or (now is None and is_hub_id(part)) for part, now, then in states if part is not None)
        return same and _is_sound(entry, target)

    if is_current():
        return entry.path
    try:
        with entry.held(progress):
            if not is_current():
                before = look()
                entry.record.write_bytes(b"")
                if not _is_sound(entry, target):
                    shutil.rmtree(entry.path, ignore_errors=True)
                build(entry.path)
                # A download is known only afterwards, and a folder may have been changed during the compile.
                origin = look() if on_hub else before
                adapter_state = (look() if lora is not None and is_hub_id(lora) else before).adapter_state
                entry.record.write_bytes(msgspec.json.encode(replace(origin, adapter_state=adapter_state)))
                if (final := place(weights or entry.default_quant or DEFAULT_QUANT["decoder"])) != entry:
                    entry.move_to(final)
                    return final.path
    except OSError as error:
        raise CompileError(
            f"Cannot write to the cache in {entry.path.parent}: {error.strerror}. "
            f"Make room there, or set {FOLDER_VARIABLE} to another folder."
        ) from None
    return entry.path


def compiler_fingerprint() -> str:
    """A digest of the code that decides what a bundle holds. A version number would miss an edited checkout."""
    package = Path(__file__).parent.parent
    files = [file for part in ("compiler", "models") for file in (package / part).rglob("*.*")]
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
        elif source.is_dir():
            paths = [file for file in source.iterdir() if file.suffix in SUFFIXES]
        else:
            paths = [source.with_name(name) for name in part_names(source.name)]
        files = {str(file.resolve()): file.stat() for file in paths if file.exists()}
        state = {name: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files.items()}
        return _digest(json.dumps(state, sort_keys=True).encode())
    return None


def _encoder_files(root: Path) -> list[Path]:
    """External data may have any name, so only what is plainly something else is left out."""
    found = (file for pattern in ("*", "onnx/*", "*/config.json") for file in root.glob(pattern))
    return [file for file in found if file.is_file() and file.suffix not in (".log", ".md", ".out", ".py", ".txt")]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
