"""A model's address on the Hugging Face hub, as it is copied from a browser or written for Ollama."""

import os
import re
from typing import TypeVar
from urllib.parse import unquote

from precast.runtime.errors import CompileError

Source = TypeVar("Source", bound=str | os.PathLike[str])

_HOST = re.compile(r"hf://|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_PATH = re.compile(
    r"(?P<id>\w[\w.-]*(/\w[\w.-]*)?)"
    r"(:(?P<tag>.+)|/(tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/]+)(/(?P<file>.+))?)?",
    re.ASCII,
)
_NOT_MODELS = ("datasets/", "spaces/", "collections/", "papers/")


def is_hub_url(source: str | os.PathLike[str]) -> bool:
    """A file or folder of that name comes first."""
    return isinstance(source, str) and bool(_HOST.match(source)) and not os.path.lexists(source)


def read_hub_url(source: Source, revision: str | None = None) -> tuple[Source | str, str | None]:
    """Return the id and the revision that a URL names. Any other source is returned as it is."""
    if not is_hub_url(source):
        return source, revision
    path = re.split("[?#]", _HOST.sub("", str(source), count=1))[0].strip("/")
    if not (parts := _PATH.fullmatch(path)) or path.startswith(_NOT_MODELS):
        raise CompileError(f"{source} is not the address of a model. Give one such as hf.co/org/repo.")
    named = parts["revision"] and unquote(parts["revision"])
    # Every link to a file has `main` in it, and must share a cached bundle with the plain id.
    if named not in (None, "main"):
        if revision not in (None, named):
            raise CompileError(f"{source} names the revision '{named}'. Leave out --revision.")
        revision = named
    file = unquote(parts["file"] or "")
    is_gguf = file.lower().endswith(".gguf")
    if file and not is_gguf and not re.fullmatch(r"config\.json|model[\d.of-]*\.safetensors", file):
        raise CompileError(f"{source} names {file}. Give the address of the whole model, or of a GGUF file.")
    tag = file if is_gguf else parts["tag"]
    return parts["id"] + ("" if tag in (None, "latest") else f":{tag}"), revision
