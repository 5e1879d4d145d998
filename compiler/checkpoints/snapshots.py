"""What the hub's own cache holds, by its documented layout.

The hub's functions would add a third of a second of imports to every start from a cached bundle, and they look only
for a named file, where none is sure to be there.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

_PREFIX = "models--"


def downloaded_commit(name: str, revision: str | None) -> str | None:
    """Return the commit that a branch or tag had when it was last downloaded."""
    try:
        return _ref(name, revision).read_text().strip()
    except (OSError, ValueError):
        return None


def set_downloaded_commit(name: str, revision: str | None, commit: str) -> None:
    """Point a branch or tag at a commit, which a download of that commit by its hash does not do."""
    if _folder(name).is_dir() and downloaded_commit(name, revision) != commit:
        ref = _ref(name, revision)
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)


def save_branch(name: str, revision: str | None) -> Callable[[], None]:
    """Return a function that undoes what downloads have done to a branch or tag, whose moving makes bundles stale."""
    commit = downloaded_commit(name, revision)

    def restore() -> None:
        with suppress(OSError, ValueError):
            if commit:
                set_downloaded_commit(name, revision, commit)
            else:
                _ref(name, revision).unlink()

    return restore


def downloaded_snapshot(name: str, revision: str | None) -> Path | None:
    commit = downloaded_commit(name, revision) or revision
    snapshot = _folder(name) / "snapshots" / (commit or "")
    return snapshot if commit and any(snapshot.glob("*")) else None


def model_of_snapshot(folder: Path) -> str | None:
    """Return the id of the model that a folder is a snapshot of, since the folder is named for its commit."""
    repository = folder.parent.parent.name
    is_snapshot = folder.parent.name == "snapshots" and repository.startswith(_PREFIX)
    return repository.removeprefix(_PREFIX).replace("--", "/") if is_snapshot else None


def _ref(name: str, revision: str | None) -> Path:
    return _folder(name) / "refs" / (revision or "main")


def _folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, _PREFIX + name.replace("/", "--"))
