"""precast as it is installed, away from the checkout."""

import json
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from precast.runtime import Model
from precast.runtime.bundle.writing import pack
from support import answers
from support.commands import PRECAST, ROOT, output_of, refusal
from support.encoders import export_bundle
from support.serving import HELLO, serve_process

NO_TOOLS = {"PATH": "", "PYTHONPATH": ""}
GREEDY = "Hello", "--temperature=0", "--max-tokens=8"


def new_environment(folder, *install):
    venv.create(folder, symlinks=True)
    output_of(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", *install)
    return folder


@pytest.fixture(scope="module")
def edge(runtime_wheels, tmp_path_factory):
    """An empty environment into which the runtime-only wheel has been installed with no network."""
    return new_environment(tmp_path_factory.mktemp("edge"), "--no-index", *runtime_wheels().iterdir())


@pytest.fixture(scope="module")
def packed(tiny_bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("mes modèles") / "tiny.precast"
    pack(tiny_bundle(), path)
    return path


def test_runtime_installs_in_under_160_mb_with_no_compiler(edge):
    files = [file for file in edge.rglob("*") if not file.is_symlink()]
    assert sum(file.stat().st_blocks * 512 for file in files) < 160e6
    assert not any(file.match("site-packages/tvm") or file.match("precast/compiler") for file in files)
    assert any(file.match("precast/runtime/host/lib/libtvm_runtime_*") for file in files), "TVM's runtime for GPUs"


def test_runtime_runs_a_packed_bundle_with_an_empty_path(edge, packed, tiny_bundle):
    precast, away = edge / "bin" / "precast", {"env": NO_TOOLS, "cwd": packed.parent}
    assert "to the bit" in output_of(precast, "check", packed, **away)
    assert output_of(precast, "run", packed, *GREEDY, "--mlock", **away) == output_of(*PRECAST, "run", packed, *GREEDY)
    found = output_of(edge / "bin" / "python", "-P", answers.__file__, packed, **away)
    assert json.loads(found) == [answers.answers(tiny_bundle())]
    assert list(packed.parent.iterdir()) == [packed]


def test_runtime_serves_a_packed_bundle(edge, packed, tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes"]}}}
    with serve_process(tmp_path, packed, env=NO_TOOLS, command=[edge / "bin" / "precast"]) as server:
        reply = server.post("/v1/chat/completions", model="tiny", messages=HELLO, response_format=schema)
        assert json.loads(reply["choices"][0]["message"]["content"]) == "yes"
        assert "<html" in server.http.get("/").text


def test_runtime_checks_and_serves_an_encoder(edge, tmp_path):
    precast, bundle = edge / "bin" / "precast", export_bundle("xlm-roberta")
    assert "to the bit" in output_of(precast, "check", bundle, env=NO_TOOLS)
    with serve_process(tmp_path, bundle, env=NO_TOOLS, command=[precast]) as server:
        found = server.post("/v1/embeddings", input="a cat")["data"][0]["embedding"]
    assert found == Model(bundle).embed("a cat").tolist()


def test_runtime_has_every_command_and_says_how_to_get_the_compiler(edge, packed, tiny_checkpoint, tmp_path):
    precast = edge / "bin" / "precast"
    assert output_of(precast, "--help", env=NO_TOOLS) == output_of(*PRECAST, "--help")
    assert output_of(precast, "compare", packed, packed, env=NO_TOOLS)
    for arguments in (["compile", packed, "-o", tmp_path / "bundle"], ["run", tiny_checkpoint(), "Hello"]):
        assert "pip install" in refusal(precast, *arguments, env=NO_TOOLS)


def test_whole_package_installs_from_a_git_url_and_compiles(tiny_checkpoint, tmp_path):
    clone = tmp_path / "clone"
    for name in output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "Copy"]):
        output_of("git", *step, cwd=clone)
    home = new_environment(tmp_path / "home", "--no-deps", f"git+{clone.as_uri()}")
    shutil.rmtree(clone)
    # Dependencies are borrowed from this environment. Its own .pth file, which leads to the checkout, is not read.
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    away = {"cwd": tmp_path, "env": {"PYTHONPATH": "", "PRECAST_CACHE": tmp_path / "cache"}}
    assert str(ROOT) not in output_of(home / "bin" / "python", "-c", "import precast; print(precast.__path__)", **away)
    assert output_of(home / "bin" / "precast", "run", tiny_checkpoint(), *GREEDY, "--quant=q4", **away)
    (bundle,) = (path for path in (tmp_path / "cache").iterdir() if path.is_dir())
    assert "to the bit" in output_of(*PRECAST, "check", bundle)
