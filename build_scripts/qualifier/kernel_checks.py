"""The repository's own tests of GPU kernels, on a machine with no compiler.

A kernel is known by its generator and that one's arguments. Where the archive is built, `gather` runs the tests with
launches that do nothing, and keeps the kernels that they load. On the GPU's machine a generator only names its kernel,
which is found in the library of them all, and each test compares the results with NumPy as it always does.
"""

import functools
import hashlib
import importlib
import importlib.abc
import importlib.util
import inspect
import json
import pkgutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

LIBRARY, LISTING = Path("kernels.so"), Path("kernels.json")
PACKAGES = GPU, CPU = "precast.compiler.kernels.gpu", "precast.compiler.kernels.cpu"
OUTCOMES = Path("outcomes.jsonl")
ABSENT = ("tvm", "huggingface_hub", "onnx", "platformdirs", "requests", "rich", "sentencepiece", "tqdm", "yaml")
"""The compiler's modules import these, and the tests' references use none."""
_FLAGS = (
    "-m",
    "gpu",
    "--disable-plugin-autoload",
    "--confcutdir=tests/compiler/kernels",
    "-p",
    "no:cacheprovider",
    "--rootdir=.",
)
_CONFIGURATION = ("--config-file=/dev/null", "--import-mode=importlib", "-o", "markers=gpu\nmatrix\nreal_weights")


def generators(package):
    """Yield the module, name and function of each generator of kernels, wherever it has been imported."""
    from precast.compiler.kernels.builder import PrimFunc

    for file in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        module = importlib.import_module(file.name)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__annotations__.get("return") is PrimFunc:
                yield module, name, function


def name_kernels(package, make):
    """Have each generator return `make(the kernel's name, a function that generates it)`."""
    for module, name, function in list(generators(package)):

        @functools.wraps(function)
        def named(*arguments, _function=function, **options):
            digest = hashlib.sha256(repr((package, arguments, options)).encode()).hexdigest()[:10]
            return make(f"{_function.__name__}_{digest}", lambda: _function(*arguments, **options))

        setattr(module, name, named)


def gather(output, tests):
    import tvm

    from precast.compiler.codegen import jit
    from precast.compiler.targets import resolve_target

    target, load_on_cpu = resolve_target("cuda:sm_80"), jit.load_kernels
    host = target.llvm(target.variants[0])
    every = {name for _, name, _ in generators(GPU) if not name.startswith("_")}
    names, on_gpu, on_cpu, selected = {}, {}, {}, []

    def generated(name, generate):
        names[kernel := generate()] = name
        return kernel

    def load(_gpu, given):
        # Every test fails here, so a plain error would pass unnoticed.
        if unknown := [name for name, kernel in given.items() if kernel not in names]:
            pytest.exit(f"No generator in {GPU} makes {', '.join(unknown)}, so the archive cannot hold it.")
        on_gpu.update({names[kernel]: kernel for kernel in given.values()})
        return lambda _, *arguments: list(arguments)

    def load_kernels(given, *arguments, **options):
        on_cpu.update({names[kernel]: kernel.with_attr("target", host.with_host(host)) for kernel in given.values()})
        return load_on_cpu(given, *arguments, **options)

    class Listing:
        def pytest_collection_finish(self, session):
            selected.extend(item.nodeid for item in session.items)

    for package in PACKAGES:
        name_kernels(package, generated)
    jit.load_kernels = load_kernels
    from support import gpu

    gpu.Gpu.at, gpu.Gpu.load = lambda _: gpu.Gpu("cuda", "cuda", False), load
    if pytest.main([*_FLAGS, *_CONFIGURATION, "-q", "--tb=no", *tests], [Listing()]) > pytest.ExitCode.TESTS_FAILED:
        sys.exit("The tests of kernels do not run.")
    module = tvm.IRModule({name: kernel.with_attr("global_symbol", name) for name, kernel in (on_gpu | on_cpu).items()})
    untested = sorted(every - {name.rpartition("_")[0] for name in on_gpu})
    listing = {"tests": selected, "kernels": len(on_gpu), "untested": untested}
    Path(output).write_text(json.dumps({"module": tvm.ir.save_json(module), "listing": listing}))


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, _path, _target=None):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def exec_module(self, module):
        anything = mock.MagicMock()
        module.__getattr__ = lambda name: getattr(anything, name)


def run_tests(tests):
    """Run tests until they end or the device does, and append each one's outcome to a file."""
    from precast.runtime.bundle.manifest import Target
    from precast.runtime.device.gpu import cuda
    from precast.runtime.device.gpu.device import Device
    from precast.runtime.device.library import NativeLibrary

    architectures = tuple(json.loads(LISTING.read_text())["architectures"])
    target = Target("cuda", "linux", "", (), "cuda", architectures)
    library = NativeLibrary(LIBRARY.resolve(), 1, (device := Device(target, 0)).handle)
    sys.meta_path.insert(0, _Absent())
    from precast.compiler.codegen import jit

    jit.load_kernels = lambda names, *_, **__: SimpleNamespace(kernel=lambda name: library.kernel(names[name]))
    for package in PACKAGES:
        name_kernels(package, lambda name, _: name)
    from support import gpu

    gpu.Gpu.at = lambda _: gpu.Gpu("cuda", f"cuda:sm_{cuda.identify(0)[1]}", False)
    gpu.Gpu.load = lambda _, names: gpu.runner(target, lambda name: library.kernel(names[name]))

    class Recording:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                lines = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
                detail = report.longrepr[2] if report.skipped else " ".join(filter(None, lines))
                with OUTCOMES.open("a") as file:
                    print(json.dumps([report.nodeid, report.outcome, detail[:400]]), file=file)
            if report.failed:
                try:
                    device.wait()
                except RuntimeError:
                    pytest.exit("The device is lost.")

    pytest.main([*_FLAGS, *_CONFIGURATION, "-q", "--tb=short", *tests], [Recording()])


def main():
    listing = json.loads(LISTING.read_text())
    left, counts = list(listing["tests"]), Counter()
    if listing["untested"]:
        print(f"No test here runs these alone: {', '.join(listing['untested'])}")
    while left:
        OUTCOMES.write_text("")
        child = subprocess.run([sys.executable, __file__, "run", *left], capture_output=True, text=True, check=False)
        outcomes = [json.loads(line) for line in OUTCOMES.read_text().splitlines()]
        if not outcomes:
            last = " ".join((child.stdout + child.stderr).strip().splitlines()[-3:])
            if child.returncode >= 0:
                sys.exit(f"{len(left)} tests cannot start: {last}")
            outcomes = [(left[0], "failed", f"ended by signal {-child.returncode}. {last}")]
        for test, outcome, detail in outcomes:
            if test in left:
                left.remove(test)
                counts[outcome] += 1
                if outcome != "passed":
                    print(f"{outcome}: {test.rpartition('/')[2]}\n    {detail}")
    print(f"{listing['kernels']} kernels: {', '.join(f'{count} tests {name}' for name, count in counts.items())}")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["gather", output, *tests]:
            gather(output, tests)
        case ["run", *tests]:
            run_tests(tests)
        case _:
            main()
