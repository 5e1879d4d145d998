"""Running GPU code in tests: under the emulator, or with `pytest -m gpu` on the machine's own GPU."""

import contextlib
import dataclasses
import os
import struct
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tvm

from precast.compiler import compile, targets
from precast.compiler.codegen import nvcc
from precast.compiler.codegen.library import export
from precast.compiler.kernels.gpu.attention import parts_shape
from precast.compiler.kernels.gpu.instructions import INSTRUCTIONS
from precast.compiler.kernels.layouts import PageLayout
from precast.runtime.device.gpu import cuda
from precast.runtime.device.gpu.device import Device
from precast.runtime.device.library import NativeLibrary
from precast.runtime.engine import self_test
from precast.runtime.errors import CompileError
from support import emulator
from support.commands import require, require_program

PLACES = ["emulated-cuda", "emulated-metal", pytest.param("hardware", marks=pytest.mark.gpu)]


def require_nvcc():
    try:
        nvcc.find_nvcc([90])
    except CompileError as error:
        require(False, str(error))


@dataclasses.dataclass(frozen=True)
class Gpu:
    kind: str
    target: str
    emulated: bool

    @classmethod
    def at(cls, request):
        """For a fixture whose parameters are `PLACES`. One process cannot load both the real driver and ours."""
        expression = request.config.getoption("markexpr")
        if (request.param == "hardware") != ("gpu" in expression and "not gpu" not in expression):
            pytest.skip("`pytest -m gpu` runs on hardware, and any other run under the emulator")
        if request.param == "hardware":
            if sys.platform == "darwin":
                return cls("metal", "metal", False)
            return cls("cuda", f"cuda:sm_{cuda.identify(0)[1]}", False)
        return cls.emulating(request.param.removeprefix("emulated-"))

    @classmethod
    def emulating(cls, kind):
        require(sys.platform == "linux", "the emulator needs Linux")
        require_program("g++", "g++ 12 or later")
        emulator.install_cuda() if kind == "cuda" else emulator.install_metal()
        # Every load would take seconds. `test_refusals.py` covers this part of the self-test.
        self_test.LONG_TOKENS = 2
        return cls(kind, "cuda:sm_90" if kind == "cuda" else "metal", True)

    @property
    def instructions(self):
        return INSTRUCTIONS[self.kind]

    @contextlib.contextmanager
    def compiling(self, with_nvcc):
        """Have what the compiler builds meanwhile run here."""
        compile_fatbin = nvcc.compile_fatbin

        def emulated_fatbin(source, architectures):
            if with_nvcc:
                require_nvcc()
                fatbin = compile_fatbin(source, architectures)
            else:
                contents = source.encode().hex().encode()
                fatbin = nvcc.FATBIN_MAGIC + struct.pack("<HHQ", 1, 16, len(contents)) + contents
            emulator.add_cuda_kernels(source, fatbin)
            return fatbin

        with contextlib.ExitStack() as stack:
            if self.emulated:
                host = next(target for target in targets.TARGETS.values() if target.is_host)
                stack.enter_context(mock.patch.dict(targets.TARGETS, {"macos-arm64": host}))
                stack.enter_context(mock.patch.object(nvcc, "compile_fatbin", emulated_fatbin))
            yield

    def rebuild(self, bundle, output, with_nvcc=True, **options):
        # nvcc crashes with the sanitizer's library preloaded.
        with self.compiling(with_nvcc=with_nvcc and emulator.SANITIZE not in os.environ):
            return compile(bundle, output, target=self.target, **options)

    def load(self, kernels):
        """Return a function that runs a named kernel on arrays, and returns them all as they are afterwards."""
        module = tvm.IRModule({name: kernel.with_attr("global_symbol", name) for name, kernel in kernels.items()})
        with tempfile.TemporaryDirectory() as folder, self.compiling(with_nvcc=False):
            target, path = targets.resolve_target(self.target), Path(folder, "kernels.so")
            export(module, target, target.variants[0], path)
            return runner(target, NativeLibrary(path, 1, Device(target, 0).handle).kernel)


def runner(target, kernel_named):
    def run(name, *arguments):
        device = Device(target, 0)
        given = [device.upload(each) if isinstance(each, np.ndarray) else each for each in arguments]
        kernel_named(name)(*(getattr(each, "tensor", each) for each in given))
        return [each.read() if hasattr(each, "read") else each for each in given]

    return run


def attention_parts(op, room=None):
    """The first output of an `Attend`. With room for one part, no blocks share a tile."""
    rows, width = parts_shape(PageLayout(**vars(op.layout)), op.heads)
    return unset(room or rows, width)


def unset(*shape, dtype=np.float32):
    """An output, filled with NaN or its like so that a value that is never written shows."""
    return np.full((*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), 0xFF, np.uint8).view(dtype)
