"""The two forms of a bundle: a folder, and a plain tar file that is mapped where it lies."""

import mmap
import os
import re
import stat
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from precast.runtime.bundle.manifest import MANIFEST, WEIGHTS
from precast.runtime.errors import BundleError
from precast.runtime.host.resources import on_huge_pages

BLOCK = tarfile.BLOCKSIZE
PLAIN_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)

Reader = Callable[[str], memoryview | None]
"""Gives the bytes of a file by name, as many as there are, or None if it is missing."""


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """Whether a path is meant as a bundle, sound or not, rather than as a checkpoint."""
    path = Path(path)
    if os.path.isdir(path):  # noqa: PTH112 (Path's method raises on a name that is too long)
        return any((path / name).exists() for name in (MANIFEST, WEIGHTS)) and not (path / "config.json").exists()
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    with path.open("rb") as file:
        return path.suffix == ".precast" or file.read(len(MANIFEST) + 1) == MANIFEST.encode() + b"\0"


def open_reader(path: Path) -> Reader:
    if path.is_dir():
        return lambda name: _map_member(path, name)
    if not path.exists():
        raise BundleError(f"There is no bundle at {path}. Make one with `precast compile SOURCE -o BUNDLE`.")
    return _list_archive(path).get


def require_plain_name(bundle: Path, name: str) -> None:
    if not PLAIN_NAME.fullmatch(name):
        raise BundleError(
            f"{bundle} names the file {name!r}, but a path may not leave the bundle: only plain file names are "
            "allowed. Get the bundle again from a source that you trust."
        )


def archive_pieces(files: Mapping[str, memoryview]) -> Iterator[bytes | memoryview]:
    """Yield a tar file that depends on nothing but the names and bytes of its members."""
    for name, data in files.items():
        member = tarfile.TarInfo(name)
        member.size = len(data)
        # GNU's format states a size over 8 GB in the header itself, with no extension block.
        yield member.tobuf(tarfile.GNU_FORMAT)
        yield data
        yield bytes(-len(data) % BLOCK)
    yield bytes(2 * BLOCK)


def _map(path: Path) -> memoryview:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise BundleError(f"{path} is not a regular file. Copy the bundle again.")
    if status.st_size == 0:
        return memoryview(b"")
    with path.open("rb") as file:
        return memoryview(on_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def _map_member(folder: Path, name: str) -> memoryview | None:
    path = folder / name
    if not path.exists():
        return None
    if not path.resolve().is_relative_to(folder.resolve()):
        raise BundleError(
            f"{path} is a link to {path.resolve()}, but a path may not leave the bundle. "
            "Copy the bundle with `cp -rL`, which replaces links with their files."
        )
    return _map(path)


def _list_archive(path: Path) -> dict[str, memoryview]:
    """Walk the headers directly: `TarFile` would follow links and extension blocks of any size."""
    data = _map(path)
    members: dict[str, memoryview] = {}
    offset = 0
    while len(header := bytes(data[offset : offset + BLOCK])) == BLOCK and any(header):
        try:
            member = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        except tarfile.HeaderError as error:
            problem = f"is damaged at byte {offset:,}" if offset else "is not a packed bundle"
            raise BundleError(f"{path} {problem} ({error}). Copy it again, or make it with `precast pack`.") from None
        require_plain_name(path, member.name)
        if member.type != tarfile.REGTYPE or member.size < 0 or member.name in members:
            raise BundleError(
                f"{path} holds {member.name} as a link, a special file or a repeat, but only regular files "
                "are allowed, once each. Make it again with `precast pack`."
            )
        offset += BLOCK
        members[member.name] = data[offset : offset + member.size]
        if len(members[member.name]) < member.size:
            raise BundleError(
                f"{path} is truncated: it has {len(data):,} bytes, and {member.name} alone ends at "
                f"{offset + member.size:,}. Copy it again."
            )
        offset += member.size + -member.size % BLOCK
    return members
