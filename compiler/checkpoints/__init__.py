"""Readers of the file formats that models come in, behind one interface."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from precast.compiler.checkpoints.base import Checkpoint
from precast.compiler.checkpoints.gguf.names import is_gguf_file
from precast.compiler.progress import SILENT, Progress
from precast.runtime.errors import CompileError

if TYPE_CHECKING:
    from precast.compiler.checkpoints.encoders import EncoderRepository
    from precast.compiler.checkpoints.repository import Repository

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
TAGGED_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*:\w[\w./+-]*", re.ASCII)
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".onnx", ".bin", ".pt", ".pth", ".precast")


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """A file or folder of that name comes first, and a `Path` is never an id."""
    if not isinstance(source, str) or os.path.lexists(source):
        return False
    return bool(TAGGED_HUB_ID.fullmatch(source) or (HUB_ID.fullmatch(source) and not source.endswith(WEIGHT_SUFFIXES)))


def is_gguf(source: str | os.PathLike[str]) -> bool:
    """Whether a source is a GGUF file, on disk or picked on the hub as in `org/repo:Q4_K_M`."""
    return ":" in str(source) if is_hub_id(source) else is_gguf_file(source)


def is_onnx_file(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def encoder_root(file: Path) -> Path:
    """An ONNX file's tokenizer and settings lie beside it, or one folder up if it is in `onnx/`."""
    folder = file.absolute().parent
    return folder.parent if folder.name == "onnx" and (folder.parent / "tokenizer.json").exists() else folder


def open_checkpoint(
    source: str | os.PathLike[str], revision: str | None = None, progress: Progress = SILENT
) -> "Checkpoint | EncoderRepository":
    """Open a Hugging Face id, a folder or a file. Safetensors are downloaded only once `tensors` is first read."""
    from precast.compiler.checkpoints.encoders import encoder_file, find_encoder
    from precast.compiler.checkpoints.transformers import TransformersCheckpoint

    if is_hub_id(source) and is_gguf(source):
        from precast.compiler.checkpoints.gguf.hub import download_gguf

        return download_gguf(str(source), revision, progress)
    if not isinstance(found := locate(source, revision, progress), Path):
        return find_encoder(found) or TransformersCheckpoint(found)
    if is_gguf_file(found):
        from precast.compiler.checkpoints.gguf.checkpoint import GGUFCheckpoint

        return GGUFCheckpoint(found)
    return encoder_file(found)


def locate(source: str | os.PathLike[str], revision: str | None, progress: Progress) -> "Repository | Path":
    """Return a repository on the hub or on disk, or else a GGUF or ONNX file."""
    from precast.compiler.checkpoints.repository import LocalFolder, describe_foreign_weights

    if is_hub_id(source):
        from precast.compiler.checkpoints.hub import open_repository

        return open_repository(str(source), revision, progress)
    path = Path(source)
    if not os.path.lexists(source):
        raise CompileError(
            f"There is no file or folder named '{source}'. Give a Hugging Face id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct, a folder of safetensors, a GGUF or ONNX file, or a bundle."
        )
    if revision is not None:
        raise CompileError(f"--revision applies to a Hugging Face id, and {source} is on disk. Leave it out.")
    if is_gguf_file(path) or is_onnx_file(path):
        return path
    if not path.is_dir():
        reason = describe_foreign_weights([path.name])
        raise CompileError(f"{source} {reason or 'is not a model. Give the folder with config.json and the weights.'}")
    return LocalFolder(path)
