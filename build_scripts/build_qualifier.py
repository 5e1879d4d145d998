"""Write one archive that checks and times precast on a machine with an NVIDIA GPU, Python and NumPy.

    python build_scripts/build_qualifier.py -o qualify.pyz
    python qualify.pyz        # on that machine, which needs no network, compiler or checkpoint

Building needs the extras `cuda` and `dev`, and pip's index, but no GPU. Both machines need one type of processor.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipapp
from pathlib import Path

import build_runtime_wheel as wheels
import tvm
from qualifier.kernel_checks import LIBRARY, LISTING
from qualifier.shape import LLAMA_8B, write_shape

from precast.compiler.build import require_tools
from precast.compiler.codegen.library import export
from precast.runtime.errors import PrecastError

ROOT = wheels.ROOT
TARGET = "cuda:sm_80,sm_90,sm_100,sm_120"
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
TESTS = ("tests/compiler/kernels",)
_SCRIPTS = ROOT / "build_scripts" / "qualifier"
_UNNEEDED = ("numpy-", "hf_xet-", "huggingface_hub-", "pyyaml-")
"""The machine has the first, and the others are for tokenizers to download with."""
_UNWANTED = shutil.ignore_patterns("__pycache__", ".*")


def add_kernels(folder, target, tests):
    # In a process of its own, since it replaces the generators.
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, _SCRIPTS / "kernel_checks.py", "gather", file.name, *tests]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        if ran.returncode:
            sys.exit(ran.stdout + ran.stderr)
        gathered = json.load(file)
    export(tvm.ir.load_json(gathered["module"]), target, target.variants[0], folder / LIBRARY)
    (folder / LISTING).write_text(json.dumps(gathered["listing"] | {"architectures": target.gpu_architectures}))
    for part in ("tests/support", "tests/compiler/kernels"):
        shutil.copytree(ROOT / part, folder / part, ignore=_UNWANTED)
    # The tests take the layouts of weights and pages from the compiler.
    for part in ("compiler", "models"):
        shutil.copytree(ROOT / part, folder / "site" / "precast" / part, ignore=_UNWANTED)


def add_wheels(folder, pythons):
    """Add the runtime-only wheel and all that it and the tests need but NumPy, with a list for each Python."""
    runtime = wheels.build(folder, wheels.HOST)
    for version in pythons:
        with tempfile.TemporaryDirectory() as scratch:
            options = Path(scratch), wheels.HOST, f"--python-version={version}"
            wheels.download(*options, "pytest", "ml-dtypes", "nvidia-cuda-runtime==13.0.*", str(runtime))
            wheels.download(*options, "--no-deps", "gguf")
            wanted = [path for path in sorted(Path(scratch).iterdir()) if not path.name.startswith(_UNNEEDED)]
            for path in wanted:
                shutil.copy(path, folder)
        (folder / f"{version}.txt").write_text("\n".join(path.name for path in wanted))


def build(output, target=TARGET, pythons=PYTHONS, config=LLAMA_8B, tests=TESTS):
    spec = require_tools(target)
    if spec.device != "cuda" or not spec.is_host:
        sys.exit("The archive is for CUDA, and is built under Linux. Give --target as in cuda:sm_90.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(_SCRIPTS, Path(scratch, "archive"), ignore=_UNWANTED))
        add_wheels(folder / "wheels", pythons)
        add_kernels(folder, spec, tests)
        write_shape(config, spec.name, folder / "model")
        zipapp.create_archive(folder, output, compressed=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="ARCHIVE")
    parser.add_argument("--target", default=TARGET, help="default: %(default)s")
    parser.add_argument("--python", nargs="+", default=PYTHONS, metavar="3.N", help="default: 3.11 to 3.14")
    arguments = parser.parse_args()
    if not arguments.output.parent.is_dir():
        parser.error(f"There is no folder {arguments.output.parent}.")
    try:
        build(arguments.output, arguments.target, arguments.python)
    except (PrecastError, OSError) as error:
        sys.exit(str(error))
    print(f"{arguments.output}: {arguments.output.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
