"""A model's files, wherever they are kept."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

import webencodings

from precast.compiler.checkpoints.snapshots import model_of_snapshot
from precast.runtime.errors import CompileError

TEMPLATES = "additional_chat_templates"
LFS_POINTER = b"version https://git-lfs"

FOREIGN_WEIGHTS = {
    (".bin", ".pt", ".pth", ".ckpt"): (
        "has only pickled weights, which can run code when they are read. "
        "Load the model with transformers, if you trust it, and write safetensors with save_pretrained()."
    ),
}


class Repository(Protocol):
    name: str
    """What the model is called."""
    location: str
    """How a message refers to it."""
    files: Collection[str]

    def fetch(self, file: str) -> Path:
        """Return where one of `files` is on disk."""


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.location = str(path)
        self.name = _model_name(path.resolve())
        self.files: Collection[str] = {file.name for file in path.iterdir()} | {
            f"{TEMPLATES}/{file.name}" for file in path.glob(f"{TEMPLATES}/*.jinja")
        }

    def fetch(self, file: str) -> Path:
        path = self._path / file
        if path.is_symlink() and not path.exists():
            raise CompileError(f"{path} is a link to {path.readlink()}, which is missing. Download the model again.")
        return path


def holds(repository: Repository, file: str) -> bool:
    """Unlike `files`, which lists little but the top of a local folder, this finds a file in any subfolder."""
    return file in repository.files or (isinstance(repository, LocalFolder) and repository.fetch(file).is_file())


def optional_json(repository: Repository, file: str) -> dict[str, Any]:
    return read_json(repository.fetch(file)) if holds(repository, file) else {}


def refusal(repository: Repository, problem: str) -> CompileError:
    return CompileError(f"{repository.location} {problem}")


def _model_name(folder: Path) -> str:
    return model_of_snapshot(folder) or folder.name.encode(errors="replace").decode()


def describe_foreign_weights(files: Collection[str]) -> str | None:
    """Finish a sentence about a source whose weights are in a format that cannot be read."""
    for suffixes, reason in FOREIGN_WEIGHTS.items():
        if any(file.lower().endswith(suffixes) and file != "training_args.bin" for file in files):
            return reason
    return None


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise CompileError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs install && git lfs pull` in its folder."
        )


def read_text(path: Path) -> str:
    """Read a file as an editor may have saved it: with a byte order mark, or with CRLF."""
    try:
        text = webencodings.decode(path.read_bytes(), "utf-8", "strict")[0].replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CompileError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8, or fetch it again.") from None
    refuse_lfs_pointer(path, text[: len(LFS_POINTER)].encode())
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
        # An escape can spell half of a surrogate pair, which could not be written out again.
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise CompileError(f"{path} is not valid JSON ({error}). Correct it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise CompileError(f"{path} does not hold a JSON object. Correct it, or fetch it again.")
    return value
