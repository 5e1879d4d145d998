"""Build a wheel that runs and serves bundles, with TVM's runtime library in it and no compiler.

    python build_scripts/build_runtime_wheel.py -o DIR [--platform aarch64] [--dependencies]

It needs only Python and pip. The wheel is precast with the local version `+runtime`, so that it and the whole
package replace each other rather than share files.
"""

import argparse
import base64
import hashlib
import importlib.metadata
import platform
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("cli", "runtime", "server")
RUNTIME_DEPENDENCIES = {
    "apache-tvm-ffi",
    "click",
    "jinja2",
    "linkify-it-py",
    "llguidance",
    "markdown-it-py",
    "msgspec",
    "numpy",
    "prometheus-client",
    "starlette",
    "tokenizers",
    "uvicorn",
    "webencodings",
}
"""What those packages need. The versions come from pyproject.toml. Pillow and Pygments are left out for their size."""

WHEEL_TAGS = {
    "x86-64": "manylinux_2_28_x86_64",
    "aarch64": "manylinux_2_28_aarch64",
    "macos-arm64": "macosx_14_0_arm64",
}
NEWEST_GLIBC = 31
"""The minor version that llguidance's wheels need. No other dependency needs more than 28."""

HOSTS = {("Linux", "x86_64"): "x86-64", ("Linux", "aarch64"): "aarch64", ("Darwin", "arm64"): "macos-arm64"}
HOST = HOSTS.get((platform.system(), platform.machine()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--platform", choices=WHEEL_TAGS, default=HOST, required=HOST is None)
    parser.add_argument(
        "--dependencies", action="store_true", help="also download what it needs, for a machine with no network"
    )
    parser.add_argument("--python-version", metavar="3.N", help="of the machine that the dependencies are for")
    arguments = parser.parse_args()
    try:
        wheel = build(arguments.output, arguments.platform)
        if arguments.dependencies:
            version = ["--python-version", arguments.python_version] if arguments.python_version else []
            download(arguments.output, arguments.platform, *version, str(wheel))
    except OSError as error:
        sys.exit(f"Cannot build the wheel: {error}")
    print(wheel)


def build(output: Path, target: str) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    tvm = next(requirement for requirement in project["dependencies"] if name_of(requirement) == "apache-tvm")
    tvm_version = tvm.partition("==")[2]
    libraries, tvm_license = tvm_runtime(tvm_version, target)
    stem, tag = f"precast-{project['version']}+runtime", f"py3-none-{WHEEL_TAGS[target]}"
    info = f"{stem}.dist-info"

    sources = (file for package in PACKAGES for file in sorted((ROOT / package).rglob("*")))
    files = {
        f"precast/{file.relative_to(ROOT).as_posix()}": file.read_bytes()
        for file in sources
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
    }
    scripts = "".join(f"{name} = {function}\n" for name, function in project["scripts"].items())
    files |= {
        **{f"precast/runtime/host/lib/{name}": library for name, library in libraries.items()},
        "precast/runtime/host/lib/VERSION": f"{tvm_version}\n".encode(),
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
        f"{info}/licenses/LICENSE.apache-tvm": tvm_license,
        f"{info}/METADATA": metadata(project).encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: precast\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        f"{info}/entry_points.txt": f"[console_scripts]\n{scripts}".encode(),
    }
    files[f"{info}/RECORD"] = f"{''.join(map(record_line, files, files.values()))}{info}/RECORD,,\n".encode()

    output.mkdir(parents=True, exist_ok=True)
    wheel = output / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            # The default date is fixed, so the same sources give the same wheel.
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o100644 << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return wheel


def tvm_runtime(version: str, target: str) -> tuple[dict[str, bytes], bytes]:
    """Return TVM's runtime library and its part for the platform's GPUs, by name, and its licence."""
    gpu, suffix = ("metal", ".dylib") if target == "macos-arm64" else ("cuda", ".so")
    names = [f"libtvm_runtime{suffix}", f"libtvm_runtime_{gpu}{suffix}"]
    paths = [*(f"tvm/lib/{name}" for name in names), f"apache_tvm-{version}.dist-info/licenses/LICENSE"]
    installed = next(iter(importlib.metadata.distributions(name="apache-tvm")), None)
    if target == HOST and installed and installed.version == version:
        *libraries, terms = (Path(str(installed.locate_file(path))).read_bytes() for path in paths)
    else:
        with tempfile.TemporaryDirectory() as folder:
            download(Path(folder), target, "--no-deps", f"apache-tvm=={version}")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as archive:
                *libraries, terms = map(archive.read, paths)
    return dict(zip(names, libraries, strict=True)), terms


def download(folder: Path, target: str, *arguments: str) -> None:
    tags = [WHEEL_TAGS[target]]
    if target != "macos-arm64":
        # pip does not take a wheel for an older glibc unless its tag is spelled out.
        versions = ["2014", *(f"_2_{minor}" for minor in range(17, NEWEST_GLIBC + 1))]
        tags = [tags[0].replace("_2_28", version) for version in reversed(versions)]
    platforms = [f"--platform={tag}" for tag in tags]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    if subprocess.run([*command, *platforms, *arguments], stdout=sys.stderr, check=False).returncode:
        sys.exit(f"pip could not download {arguments[-1]} for {target}, for the reason above.")


def metadata(project: dict[str, Any]) -> str:
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", project["name"]),
        ("Version", f"{project['version']}+runtime"),
        ("Summary", "The runtime, server and command line of precast, with no compiler."),
        ("License-Expression", project["license"]),
        ("License-File", "LICENSE"),
        ("License-File", "LICENSE.apache-tvm"),
        ("Requires-Python", project["requires-python"]),
        *(("Requires-Dist", needed) for needed in project["dependencies"] if name_of(needed) in RUNTIME_DEPENDENCIES),
        ("Provides-Extra", "ray"),
        *(("Requires-Dist", f"{needed}; extra == 'ray'") for needed in project["optional-dependencies"]["ray"]),
    ]
    return "".join(f"{name}: {value}\n" for name, value in fields)


def record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0]


if __name__ == "__main__":
    main()
