"""The C of an export's text side, as a library of its own that is called through ctypes."""

import ctypes
import functools
import subprocess
import tempfile
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p
from datetime import date
from pathlib import Path

import numpy as np

from precast.compiler.export import text as package

FOLDER = Path(package.__file__).parent / "c"
SOURCES = sorted(FOLDER.glob("*.c"))
INVALID, TOO_LONG, UNSUPPORTED = 1, 2, 3


class String(ctypes.Structure):
    _fields_ = (("bytes", c_void_p), ("size", c_size_t))

    @classmethod
    def of(cls, text):
        data = text.encode() if isinstance(text, str) else text
        string = cls(ctypes.cast(c_char_p(data), c_void_p), len(data or b""))
        string.owner = data
        return string

    def read(self):
        return ctypes.string_at(self.bytes, self.size)


class Tokens(ctypes.Structure):
    _fields_ = (("ids", c_void_p), ("capacity", c_size_t), ("count", c_size_t))


class TextError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, *SOURCES, "-o", f"{folder}/text.so"], check=True)
        loaded = ctypes.CDLL(f"{folder}/text.so")
    for name, (result, *arguments) in {
        "pc_text_size": (c_size_t, c_void_p, c_size_t),
        "pc_text_open": (c_void_p, c_void_p, c_void_p, c_size_t),
        "pc_text_error": (c_char_p, c_void_p),
        "pc_text_encode": (c_int, c_void_p, String, c_bool, POINTER(Tokens)),
        "pc_text_token": (String, c_void_p, c_int32),
        "pc_chat_reset": (c_int, c_void_p, String, c_bool),
        "pc_chat_prompt": (c_int, c_void_p, String, c_void_p, c_size_t, POINTER(Tokens), POINTER(c_size_t)),
        "pc_answer_begin": (c_int, c_void_p, c_bool, POINTER(String), c_size_t),
        "pc_answer_ends_at": (c_bool, c_void_p, c_int32),
        "pc_answer_push": (c_bool, c_void_p, c_int32, c_bool, POINTER(String)),
        "pc_chat_commit": (None, c_void_p),
    }.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    return loaded


class Exported:
    """One context on some tables."""

    def __init__(self, tables, context=4096):
        self._c = library()
        self._tables = np.frombuffer(tables + bytes(-len(tables) % 8), np.uint64).copy()
        self._memory = np.empty(self._c.pc_text_size(self._tables.ctypes.data, context), np.uint8)
        self._text = self._c.pc_text_open(self._memory.ctypes.data, self._tables.ctypes.data, context)
        self._ids = np.empty(context * 64, np.int32)

    def encode(self, text, special=True, capacity=None):
        tokens = Tokens(self._ids.ctypes.data, len(self._ids) if capacity is None else capacity)
        self._check(self._c.pc_text_encode(self._text, String.of(text), special, byref(tokens)))
        return self._ids[: tokens.count].tolist()

    def token(self, token):
        return self._c.pc_text_token(self._tables.ctypes.data, token).read()

    def reset(self, system=None, trust=False):
        self._check(self._c.pc_chat_reset(self._text, String.of(system), trust))

    def prompt(self, message, fit=2**30, day=None):
        """Return the ids, and how many turns were dropped."""
        day, dropped = day or date.today(), c_size_t()
        now = (c_int * 16)(0, 0, 0, day.day, day.month - 1, day.year - 1900)
        tokens = Tokens(self._ids.ctypes.data, len(self._ids))
        self._check(self._c.pc_chat_prompt(self._text, String.of(message), now, fit, byref(tokens), byref(dropped)))
        return self._ids[: tokens.count].tolist(), dropped.value

    def answer(self, tokens, chat=True, stops=(), at_length=True):
        """Return the piece of each token, until the answer ends."""
        strings, pieces, piece = list(map(String.of, stops)), [], String()
        self._check(self._c.pc_answer_begin(self._text, chat, (String * len(stops))(*strings), len(stops)))
        for index, token in enumerate(tokens):
            ended = self._c.pc_answer_push(self._text, token, at_length and index == len(tokens) - 1, byref(piece))
            pieces.append(piece.read().decode())
            if ended:
                break
        return pieces

    def commit(self):
        self._c.pc_chat_commit(self._text)

    def _check(self, status):
        if status:
            raise TextError(status, self._c.pc_text_error(self._text).decode())
