"""Picking a file by its tag, on a stand-in for the hub."""

import shutil
import socket
import sys

import pytest

from precast.compiler.checkpoints.gguf.names import choose_file
from precast.runtime.errors import CompileError
from support import gguf_files
from support.commands import PRECAST, output_of, refusal, run
from support.encoders import EXPORTS
from support.gguf_files import llama, write_gguf
from support.hub import MODEL, serve_hub

DESCRIBE = """
import sys
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.progress import Progress
checkpoint = open_checkpoint(sys.argv[1], progress=Progress(shown=True))
print(checkpoint.name, checkpoint.quantization, len(checkpoint.tensors))
"""

LISTING = [
    "README.md",
    "Model-8B-BF16.gguf",
    "Model-8B-f16.gguf",
    "mmproj-Model-8B-f16.gguf",
    "Model-8B.Q4_K.gguf",
    "Model-8B-Q4_K_M.gguf",
    "Model-8B-IQ4_XS.gguf",
    "Model-8B-UD-Q4_K_XL.gguf",
    "Q8_0/Model-8B-Q8_0-00002-of-00002.gguf",
    "Q8_0/Model-8B-Q8_0-00001-of-00002.gguf",
    "model-8b-q5_0.gguf",
    "model-8b-q5_0-00001-of-00002.gguf",
    "Model-8B-Q6_K.gguf",
    "Model-1B-Q6_K.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "Model-8B-Q4_K_M.gguf"),
        ("q4_k", "Model-8B.Q4_K.gguf"),
        ("F16", "Model-8B-f16.gguf"),
        ("Q4_K_XL", "Model-8B-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "Model-8B-UD-Q4_K_XL.gguf"),
        ("Q8_0", "Q8_0/Model-8B-Q8_0-00001-of-00002.gguf"),
        ("Q5_0", "model-8b-q5_0.gguf"),
        ("1B-Q6_K", "Model-1B-Q6_K.gguf"),
        ("Model-1B-Q6_K.gguf", "Model-1B-Q6_K.gguf"),
    ],
)
def test_tag_picks_a_model_by_a_whole_word_of_its_name(tag, file):
    assert choose_file(LISTING, tag, MODEL) == file


@pytest.mark.parametrize(
    ("files", "tag", "cause"),
    [
        (LISTING, "Q4_XS", "has no Q4_XS file. .* BF16, IQ4_XS, Q4_K_M"),
        (LISTING, "Q6_K", "has several Q6_K files. .* Model-1B-Q6_K.gguf, Model-8B-Q6_K.gguf"),
        (["model.safetensors"], "Q4_0", "has no GGUF file. Leave out ':Q4_0'"),
    ],
)
def test_tag_that_picks_no_one_file_lists_the_choices(files, tag, cause):
    with pytest.raises(CompileError, match=cause):
        choose_file(files, tag, MODEL)


@pytest.fixture
def hub(tmp_path):
    write_gguf(tmp_path / "served" / "tiny-Q4_0.gguf", *llama(["Q4_0"]))
    write_gguf(tmp_path / "served" / "large" / "tiny-Q8_0.gguf", *llama(["Q8_0"]), split_max_tensors=6)
    with serve_hub(tmp_path / "served", tmp_path / "downloads") as server:
        yield server


def downloads(hub):
    return {request.rpartition("/")[2] for request in hub.requests if "/resolve/" in request}


def test_only_the_parts_of_the_chosen_model_are_downloaded_and_they_serve_offline(hub):
    first = run(sys.executable, "-c", DESCRIBE, f"{MODEL}:q8_0", env=hub.env)
    assert first.stdout == f"{MODEL}:q8_0 Q8_0 11\n", first.stderr
    assert f"Downloading large/tiny-Q8_0-00002-of-00002.gguf of {MODEL}" in first.stderr
    assert downloads(hub) == {"tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        offline = hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        assert output_of(sys.executable, "-c", DESCRIBE, f"{MODEL}:q8_0", env=offline) == first.stdout


def test_what_the_listing_shows_to_be_hopeless_is_refused_before_any_download(hub, tmp_path):
    def refused(source):
        return refusal(*PRECAST, "compile", source, "-o", tmp_path / "bundle", env=hub.env)

    assert f"Choose one, as in {MODEL}:Q8_0. It has Q8_0, Q4_0." in refused(MODEL)
    (hub.folder / "large" / "tiny-Q8_0-00002-of-00002.gguf").unlink()
    assert "lacks large/tiny-Q8_0-00002-of-00002.gguf" in refused(f"{MODEL}:Q8_0")
    hub.details = {"gguf": {"architecture": "mamba"}}
    assert "has the architecture 'mamba'" in refused(f"{MODEL}:Q4_0")
    assert not downloads(hub)


def test_an_encoder_is_downloaded_by_its_tag(hub):
    shutil.copy(EXPORTS / "embeddinggemma.gguf", hub.folder / "tiny-F32.gguf")
    hub.details = {"gguf": {"architecture": "gemma-embedding"}}
    assert output_of(sys.executable, "-c", DESCRIBE, f"{MODEL}:F32", env=hub.env).startswith(f"{MODEL}:F32 None")


def test_folder_of_files_says_to_give_one(tmp_path):
    write_gguf(tmp_path / "tiny-Q4_0.gguf", *llama())
    assert "Give the path of one of them: tiny-Q4_0.gguf" in gguf_files.refusal(tmp_path)
