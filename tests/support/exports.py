"""Exports that tests share, and their shared library through ctypes."""

import ctypes
import hashlib
import os
import subprocess
from ctypes import POINTER, byref, c_bool, c_char, c_char_p, c_double, c_float, c_int, c_int32, c_size_t, c_void_p
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

from click.testing import CliRunner

from precast.cli.main import main
from precast.compiler.export.build import Export
from precast.compiler.export.variants import export_target
from precast.runtime.bundle.writing import locked
from support.commands import ROOT, require

SOURCES = ROOT / "compiler" / "export"
OK, INVALID, TOO_LONG, UNSUPPORTED, NO_MEMORY, UNREADABLE, WRONG_WEIGHTS, WRONG_VERSION, NOT_FINITE, INTERRUPTED = (
    range(10)
)
FINISHES = None, "stop", "length"

SAMPLED = (
    "--seed=11",
    "--max-tokens=24",
    "--temperature=1.4",
    "--top-k=50",
    "--top-p=0.95",
    "--min-p=0.01",
    "--threads=2",
)
SAMPLED += "--typical-p=0.9", "--repetition-penalty=1.2", "--presence-penalty=0.3", "--frequency-penalty=0.1"
CHAT = '\ufeffone\r\n\n"""two\nlinés"""\nthree\n /clear \n/help\nfour\n'.encode()


def exported(bundle, target="native", tokens_only=False, variants=None):
    """Return a folder that is kept until the bundle or the code that exports it changes.

    Naming some of a target's `variants` saves the seconds that each of the others takes to compile.
    """
    require(target == "native" or find_spec("ziglang"), 'zig is missing: pip install ".[cross]"')
    spec = export_target(target)
    spec = replace(spec, variants=tuple(each for each in spec.variants if not variants or each.name in variants))
    digest = hashlib.sha256(repr((bundle, target, tokens_only, variants)).encode())
    digest.update((bundle / "manifest.json").read_bytes())
    for file in sorted(SOURCES.rglob("*.*")):
        digest.update(b"" if "__pycache__" in file.parts else file.read_bytes())
    folder = ROOT / ".pytest_cache" / "exports" / digest.hexdigest()[:12] / "mon modèle"
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Not the folder's own parent, which publishing locks.
    (lock := folder.parent / "lock").touch()
    with locked(lock), mock.patch("precast.compiler.export.build.export_target", return_value=spec):
        if not folder.exists():
            Export(folder, target).write(bundle, tokens_only)
    return folder


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_SHARES = ("top_p", "min_p", "typical_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
Settings = _struct(threads=c_size_t, capacity=c_size_t, step_tokens=c_size_t)
Sampling = _struct(
    **dict.fromkeys(("temperature", *_SHARES), c_double),
    seed=ctypes.c_uint64,
    top_k=c_size_t,
    max_tokens=c_size_t,
    stops=POINTER(c_char_p),
    stop_count=c_size_t,
)
Info = _struct(
    **dict.fromkeys(("name", "quantization", "variant"), c_char_p),
    **dict.fromkeys(("vocabulary", "dimensions", "weight_bytes", "cache_bytes"), c_size_t),
    has_tokenizer=c_bool,
    has_template=c_bool,
    settings=Settings,
    sampling=Sampling,
    **dict.fromkeys(("length", "cached", "dropped_turns"), c_size_t),
)
Piece = _struct(token=c_int32, logprob=c_float, text=POINTER(c_char), size=c_size_t, finish=c_int)


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Context:
    """A model and one context on it. Whole numbers are passed as `size_t`, which suits an `int` too."""

    def __init__(self, folder, weights=None, version=1, threads=1, **settings):
        self.library, self.handle, model = (
            ctypes.CDLL(str(next(folder.glob("libprecast.[sd]*")))),
            c_void_p(),
            c_void_p(),
        )
        self.library.precast_describe.restype = Info
        self._call("open_model", version, bytes(weights or folder / "weights.safetensors"), 0, byref(model))
        try:
            self._call("open_context", model, byref(Settings(threads=threads, **settings)), byref(self.handle))
        finally:
            self.library.precast_close_model(model)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.library.precast_close_context(self.handle)

    def _call(self, name, *arguments):
        error = ctypes.create_string_buffer(512)
        arguments = (c_size_t(each) if type(each) is int else each for each in arguments)
        if status := getattr(self.library, f"precast_{name}")(*arguments, error):
            raise Refused(status, error.value.decode())

    def call(self, name, *arguments):
        self._call(name, self.handle, *arguments)

    @property
    def info(self):
        return self.library.precast_describe(self.handle)

    def sample_with(self, stop=(), **fields):
        sampling = self.info.sampling
        sampling.stops, sampling.stop_count = (c_char_p * len(stop))(*map(str.encode, stop)), len(stop)
        for name, value in fields.items():
            assert hasattr(sampling, name)
            setattr(sampling, name, value)
        self.call("set_sampling", byref(sampling))

    def feed(self, given):
        if isinstance(given, str):
            self.call("feed", given.encode(), len(given.encode()))
        else:
            self.call("feed_tokens", (c_int32 * len(given))(*given), len(given))

    def turn(self, message):
        self.call("feed_turn", message.encode(), len(message.encode()))

    def tokenize(self, text, capacity=1000):
        ids, count = (c_int32 * capacity)(), c_size_t()
        self.call("tokenize", text.encode(), len(text.encode()), True, ids, capacity, byref(count))
        return ids[: count.value]

    def next(self):
        piece = Piece()
        self.call("next", byref(piece))
        return piece.token, piece.logprob, piece.text[: piece.size].decode(), FINISHES[piece.finish]

    def answer(self):
        """Return what `facts` does of a completion."""
        pieces = [self.next()]
        while not pieces[-1][-1]:
            pieces.append(self.next())
        finish = pieces[-1][-1]
        return [piece[:2] for piece in pieces], "".join(piece[2] for piece in pieces), finish

    def embed(self, given):
        vector = (c_float * self.info.dimensions)()
        self.feed(given)
        self.call("embed", vector, len(vector))
        return vector[:]


def facts(completion):
    """Each token with its logprob, the text, and why it ended."""
    logprobs = [logprob.value for logprob in completion.logprobs]
    return list(zip(completion.tokens, logprobs, strict=True)), completion.text, completion.finish_reason


def printed(*command, stdin=b"", env=None):
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    result = subprocess.run(command, input=stdin, env=environment, capture_output=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout


def printed_by_python(bundle, *arguments, stdin=b""):
    result = CliRunner().invoke(main, ["run", str(bundle), *arguments], stdin)
    assert result.exit_code == 0 and result.stdout_bytes, result.stderr
    return result.stdout_bytes
