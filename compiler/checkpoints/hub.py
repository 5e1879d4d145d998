"""Models on the Hugging Face hub, downloaded a file at a time into the hub's own cache."""

import warnings
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from precast.compiler.checkpoints.repository import LocalFolder, Repository
from precast.compiler.checkpoints.snapshots import downloaded_snapshot
from precast.compiler.progress import Progress
from precast.runtime.errors import CompileError

PATIENCE_SECONDS = 15
CONFIG = "config.json"
MAKE_ROOM = "Make room there, or set HF_HOME to another folder."

# The base of the errors of whichever HTTP library the client uses, which is not ours to import.
FAILURES = (errors.HTTPError, errors.XetDownloadError, OSError)  # type: ignore[attr-defined]


def open_repository(name: str, revision: str | None, progress: Progress) -> Repository:
    """Ask the hub for the current commit. Where it does not answer, an earlier download serves."""
    try:
        info = _ask(name, revision)
    except FAILURES as error:
        snapshot = downloaded_snapshot(name, revision)
        if snapshot is None or isinstance(error, errors.RevisionNotFoundError):
            raise _explain(error, name, revision) from None
        progress.say(f"The hub cannot be reached, so the copy of {name} that was downloaded earlier is used")
        folder = LocalFolder(snapshot)
        folder.files = {file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")}
        folder.location = f"The hub cannot be reached, and what was downloaded of {name} earlier"
        return folder
    repository = HubRepository(name, revision, {file.rfilename for file in info.siblings or ()}, progress)
    repository.gguf_architecture = (info.gguf or {}).get("architecture")
    return repository


def latest_commit(name: str, revision: str | None) -> str | None:
    if constants.HF_HUB_OFFLINE:
        raise CompileError(f"The hub cannot be asked about {name}, because HF_HUB_OFFLINE is set. Unset it.")
    try:
        return _ask(name, revision).sha
    except FAILURES as error:
        raise _explain(error, name, revision) from None


def _ask(name: str, revision: str | None) -> huggingface_hub.ModelInfo:
    try:
        return huggingface_hub.model_info(name, revision=revision, timeout=PATIENCE_SECONDS)
    except errors.HFValidationError as error:
        raise CompileError(f"'{name}' is neither a folder nor a Hugging Face id. {error}") from None


class HubRepository:
    gguf_architecture: str | None = None
    """What the hub has read in the header of one of its GGUF files."""

    def __init__(self, name: str, revision: str | None, files: Collection[str], progress: Progress) -> None:
        self.name = self.location = name
        self.files = files
        self._revision = revision
        self._progress = progress
        if CONFIG in files:
            self.fetch(CONFIG)

    def fetch(self, file: str) -> Path:
        is_large = file.lower().endswith((".safetensors", ".gguf", ".onnx", ".onnx_data"))
        if is_large and huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._revision) is None:
            self._progress.say(f"Downloading {file} of {self.name}")
        try:
            bars = nullcontext() if is_large and self._progress.shown else disable_progress_bars()
            with bars, warnings.catch_warnings():
                # The client would only warn, and download until the disk is full.
                warnings.filterwarnings("error", "Not enough free disk space", UserWarning)
                path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))
        except UserWarning as error:
            raise CompileError(f"Cannot save {file} of {self.name}. {error} {MAKE_ROOM}") from None
        except FAILURES as error:
            raise _explain(error, self.name, self._revision) from None
        # The rest comes from the same commit, even if the branch moves meanwhile.
        self._revision = path.parents[file.count("/")].name
        return path


def _explain(error: BaseException, name: str, revision: str | None) -> CompileError:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return CompileError(
            f"{name} is a gated model. Accept its terms at https://huggingface.co/{name}, "
            "then sign in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CompileError(f"{name} has no revision '{revision}'. Give one of its branches, tags or commits.")
    if status in (401, 403, 404):
        return CompileError(
            f"There is no folder named '{name}', and the Hugging Face hub has no such model for you (HTTP {status}). "
            "Check the spelling. For a private model, sign in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return CompileError(f"{name} has not been downloaded, and HF_HUB_OFFLINE is set. Unset it, or give a folder.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return CompileError(f"Cannot save {name} in {constants.HF_HUB_CACHE}: {error.strerror}. {MAKE_ROOM}")
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return CompileError(
        f"Cannot download {name} from {constants.ENDPOINT} ({cause}). "
        "Check the network and try again, or give a folder that holds the model."
    )
