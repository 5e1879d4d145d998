"""Writing a bundle beside its destination, and renaming it into place only when it is whole."""

import ctypes
import errno
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from precast.runtime.bundle import storage
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import MANIFEST, File
from precast.runtime.errors import BundleError

PREFIX = ".precast-partial-"
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def pack(bundle: Path, output: Path) -> None:
    """Write a bundle as one file. It is verified first, so that damage is not shipped."""
    contents = Contents(bundle)
    require_replaceable(output, packed=True)
    contents.verify()
    try:
        with staging_folder(output) as staging:
            write_file(staging / "packed", storage.archive_pieces(contents.files))
            publish(staging / "packed", output)
    except OSError as error:
        raise BundleError(describe_os_error(error, output)) from None


def _bundle_files(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, RecursionError):
        match json.loads((folder / MANIFEST).read_bytes()):
            case {"format_version": _, "abi_version": _, "files": dict(files)}:
                return {MANIFEST, *(name for name in files if not (folder / name).is_dir())}
    return set()


class Kind(NamedTuple):
    """A kind of folder that is written whole."""

    name: str
    files: Callable[[Path], set[str]]
    """Lists what belongs to a folder, if that is of this kind."""


BUNDLE = Kind("a bundle", _bundle_files)


def require_replaceable(output: Path, packed: bool, kind: Kind = BUNDLE) -> None:
    """Only an empty folder, or an output of the same form with nothing else in it, may be overwritten."""
    if not output.exists():
        return
    if packed:
        problem = None if output.is_file() and storage.is_bundle(output) else "exists and is not a packed bundle"
    elif not output.is_dir():
        problem = "exists and is not a folder"
    elif output.resolve().is_mount() or output.samefile("."):
        problem = "is a mount point or the current folder, which cannot be replaced whole"
    else:
        others = {file.name for file in output.iterdir()} - kind.files(output) - {".DS_Store"}
        problem = f"holds {min(others)}, which is not part of {kind.name}" if others else None
    if problem:
        raise BundleError(f"{output} {problem}, so it is left as it is. Choose another output.")


@contextmanager
def staging_folder(output: Path) -> Iterator[Path]:
    """Yield an empty folder on the output's file system, and remove it afterwards."""
    parent = output.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    try:
        with locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Clear what a killed writer or a power cut left. A folder in use is locked, or so new that it is still empty."""
    for folder in parent.glob(PREFIX + "*"):
        with suppress(OSError):
            if any(folder.iterdir()):
                with locked(folder, wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Yield whether an advisory lock on a file or folder is held. Some file systems have no locks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        held = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> File:
    digest = sha256()
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            digest.update(piece)
        file.flush()
        os.fsync(file.fileno())
        return File(file.tell(), digest.hexdigest())


def publish(staged: Path, output: Path, kind: Kind = BUNDLE) -> None:
    """Move a file or folder from a staging folder into place. What it replaces goes with the staging folder."""
    destination = output.resolve()
    with locked(destination.parent):
        require_replaceable(output, staged.is_file(), kind)
        if not destination.is_dir():
            staged.replace(destination)
        elif not _exchange(staged, destination):
            replaced = destination.rename(staged.with_name("replaced"))
            try:
                staged.rename(destination)
            except BaseException:
                replaced.rename(destination)
                raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def describe_os_error(error: OSError, output: Path) -> str:
    cause = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Cannot write {output}: {cause}. Free some space there, or choose another place."
    if error.filename is None or PREFIX in str(error.filename):
        return f"Cannot write {output}: {cause}. Choose a place that you can write to."
    return f"Cannot use {error.filename}: {cause}. Check the path and its permissions."
