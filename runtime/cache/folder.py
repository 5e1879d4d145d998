"""The folder of the prompt cache on disk: a file for each page, under a size limit that all its processes keep.

docs/engine.md gives the format. Nothing is locked or synced, because a file that is not whole fails its checksum.
"""

import logging
import os
import re
import tempfile
import zlib
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np

from precast.runtime.device.arrays import Bytes
from precast.runtime.errors import SettingsError

MAGIC = b"precast page v1\n"
_NAME = re.compile(r"[0-9a-f]{40}\.(page|\w+\.part)")
_BLOCK_BYTES = 4096
_SCANS = 16
"""How often a process adds up the folder while it writes the limit's worth."""

_logger = logging.getLogger(__name__)


def file_bytes(page_bytes: int) -> int:
    """Return what a page takes of the limit, with its header."""
    return _in_blocks(len(_header(bytes(20), [])) + page_bytes)


class PageFolder:
    """Any thread may read, and one may change it. A fault of the disk is a miss or a lost page, and never raises."""

    def __init__(self, path: Path, limit: int, identity: bytes) -> None:
        """`identity` covers all that a page's bits depend on, beside its hash."""
        self.path = path.absolute() / f"pages-{os.geteuid()}"
        self.limit = limit
        self.usable_bytes = limit - limit // _SCANS
        """What making room leaves."""
        self._identity = blake2b(MAGIC + identity).digest()
        self._room = 0
        """Bytes that may be written before the folder is added up again."""
        self._unreadable: set[bytes] = set()
        """Remembered, since a read-only disk keeps its damaged files."""
        self._warned = False
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if self.path.stat().st_uid != os.geteuid():
                raise SettingsError(f"{self.path} belongs to another user. Give --prompt-cache a folder of your own.")
            self.path.chmod(0o700)
        except (FileExistsError, NotADirectoryError):
            raise SettingsError(f"--prompt-cache needs a folder, but a file is in the way of {self.path}.") from None
        except OSError as error:
            self._warn(error)

    def key(self, kind: int, page_hash: bytes) -> bytes:
        return blake2b(self._identity + kind.to_bytes(2) + page_hash, digest_size=20).digest()

    def has(self, key: bytes) -> bool:
        return key not in self._unreadable and os.access(self._file(key), os.F_OK)

    def read(self, key: bytes, size: int) -> Bytes | None:
        page = np.empty(size, np.uint8)
        with suppress(OSError), self._file(key).open("rb") as file:
            header = file.read(len(_header(key, [])))
            whole = file.readinto(page.data) == size and not file.read(1)
            if whole and header == _header(key, [page]) and os.fstat(file.fileno()).st_uid == os.geteuid():
                return page
        self._unreadable.add(key)
        return None

    def touch(self, key: bytes, used: int) -> bool:
        """Record when a page was last used, in nanoseconds, and tell whether it is there."""
        try:
            os.utime(self._file(key), ns=(used, used))
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return key not in self._unreadable

    def write(self, key: bytes, parts: list[Bytes], used: int) -> None:
        size = file_bytes(sum(map(len, parts)))
        if size > self.limit or self.touch(key, used):
            return
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if size > self._room:
                self._make_room(max(size, self.limit - self.usable_bytes))
            descriptor, name = tempfile.mkstemp(".part", f"{key.hex()}.", self.path)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines([_header(key, parts), *(part.data for part in parts)])
                Path(name).replace(self._file(key))
            finally:
                Path(name).unlink(missing_ok=True)
        except OSError as error:
            self._warn(error)
            return
        self._room -= size
        self._unreadable.discard(key)
        self.touch(key, used)

    def remove(self, keys: list[bytes]) -> None:
        for key in keys:
            with suppress(OSError):
                self._file(key).unlink()

    def _make_room(self, room: int) -> None:
        """Delete the least recently used files, whichever process or bundle wrote them."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if _NAME.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        files.append((entry.stat().st_mtime_ns, _in_blocks(entry.stat().st_size), entry.name))
        excess = sum(size for _, size, _ in files) + room - self.limit
        for _, size, name in sorted(files):
            if excess <= 0:
                break
            (self.path / name).unlink(missing_ok=True)
            excess -= size
        self._room = room

    def _file(self, key: bytes) -> Path:
        return self.path / f"{key.hex()}.page"

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            _logger.warning("The prompt cache cannot write to %s: %s. No answer changes.", self.path, error.strerror)
        self._warned = True


def _header(key: bytes, parts: list[Bytes]) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return MAGIC + key + checksum.to_bytes(4, "little")


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
