import pytest

from precast.runtime.bundle.hub_urls import read_hub_url
from precast.runtime.errors import CompileError


@pytest.mark.parametrize(
    ("url", "source", "revision"),
    [
        ("https://huggingface.co/org/repo.v2/", "org/repo.v2", None),
        ("huggingface.co/gpt2#usage", "gpt2", None),
        ("hf://org/repo", "org/repo", None),
        ("hf.co/org/repo:Q4_K_M", "org/repo:Q4_K_M", None),
        ("hf.co/org/repo:latest", "org/repo", None),
        ("https://huggingface.co/org/repo/tree/main", "org/repo", None),
        ("https://huggingface.co/org/repo/tree/refs%2Fpr%2F7", "org/repo", "refs/pr/7"),
        ("https://huggingface.co/org/repo/blob/refs/pr/7/model-00001-of-00002.safetensors", "org/repo", "refs/pr/7"),
        ("https://huggingface.co/org/repo/resolve/v1/q/a%2Bb.gguf?download=true", "org/repo:q/a+b.gguf", "v1"),
        ("hf.com/repo", "hf.com/repo", None),
    ],
)
def test_url_names_a_model_and_its_revision(url, source, revision):
    assert read_hub_url(url) == (source, revision)


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("https://huggingface.co/", "not the address of a model"),
        ("https://huggingface.co/datasets/squad", "not the address of a model"),
        ("https://huggingface.co/org/repo/blob/main/onnx/model_int8.onnx", "names onnx/model_int8.onnx"),
        ("https://huggingface.co/org/repo/tree/v1", "Leave out --revision"),
    ],
)
def test_url_that_would_be_misread_is_refused(url, named):
    with pytest.raises(CompileError, match=named):
        read_hub_url(url, "v2")


def test_folder_comes_before_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hf.co/org/repo").mkdir(parents=True)
    assert read_hub_url("hf.co/org/repo") == ("hf.co/org/repo", None)
