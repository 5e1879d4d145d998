"""The two files of a batch. The output's nth line answers the input's nth request, which is all that resuming needs."""

import codecs
import fcntl
import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from precast.runtime.errors import SettingsError
from precast.server import limits

LINE_CHARACTERS = limits.BODY_BYTES + limits.IMAGE_BYTES + 2**16
"""Room for the largest body that the server takes, and the fields around it."""

_ID_PREFIX = "batch_req_1"
"""Its last character is the version of how ids are made."""
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}
"""JSON allows these as they are, but `str.splitlines` and some editors end a line at them."""


@dataclass(frozen=True)
class Line:
    number: int
    data: bytes
    """In UTF-8, if it was valid. Of a line that is too long, only the start."""
    too_long: bool
    digest: str
    """Of the request, its place and the run."""

    @property
    def id(self) -> str:
        return _ID_PREFIX + self.digest


def read_lines(path: Path, run: str = "") -> Iterator[Line]:
    """Yield the lines that are not blank. `run` stands for all else that their replies depend on."""
    with path.open("rb") as file:
        # Not `webencodings`, which takes a whole file and would refuse it all for one bad byte.
        utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding, errors = ("utf-16", "replace") if utf16 else ("utf-8-sig", "surrogateescape")
        with io.TextIOWrapper(file, encoding, errors) as text:
            number = place = 0
            while line := (rest := text.readline(LINE_CHARACTERS)):
                number, too_long = number + 1, len(line) == LINE_CHARACTERS and not line.endswith("\n")
                while too_long and rest and not rest.endswith("\n"):
                    rest = text.readline(LINE_CHARACTERS)
                # Files that were joined end to end have a byte order mark at each seam.
                if data := line.removeprefix("\ufeff").encode(errors="surrogateescape").strip():
                    place += 1
                    yield Line(
                        number, data, too_long, hashlib.sha256(f"{run} {place} ".encode() + data).hexdigest()[:24]
                    )


def encode_result(line: Line, custom_id: Any, response: Any, error: Any) -> bytes:
    data = msgspec.json.encode({"id": line.id, "custom_id": custom_id, "response": response, "error": error})
    for character, escape in _LINE_BREAKS.items():
        data = data.replace(character, escape)
    return data + b"\n"


class _Status(msgspec.Struct):
    status_code: int


class _Result(msgspec.Struct):
    response: _Status | None


class Output:
    """The results so far. It is only ever appended to, but for a last line that was cut short."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.count = self.failed = 0

    def append(self, result: bytes) -> None:
        self._file.write(result)
        self._file.flush()
        self._tally(result)

    def resume(self, lines: Iterator[Line]) -> None:
        """Check that the file holds the results of the first few lines and nothing else, and go to its end."""
        self._file.seek(0)
        end = 0
        for line in lines:
            head = b'{"id":"%b",' % line.id.encode()
            start = self._file.read(len(head))
            if not head.startswith(start):
                raise self._foreign()
            if not (result := start + self._file.readline()).endswith(b"\n"):
                break
            try:
                self._tally(result)
            except (msgspec.DecodeError, UnicodeError):
                raise self._foreign() from None
            end += len(result)
        if self._file.read(1):
            raise self._foreign()
        if self._file.tell() > end:
            self._file.truncate(end)

    def _tally(self, result: bytes) -> None:
        response = msgspec.json.decode(result, type=_Result).response
        self.count += 1
        self.failed += response is None or response.status_code != 200

    def _foreign(self) -> SettingsError:
        return SettingsError(
            f"{self._file.name} exists, and its line {self.count + 1} is not the result of this input, model and "
            "flags. It has been left as it is. Remove it, or give -o another file."
        )


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    with path.open("a+b") as file:
        # Some file systems have no locks.
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SettingsError(f"Another run is writing {path}. Wait for it, or give -o another file.") from None
        yield Output(file)
        os.fsync(file.fileno())
