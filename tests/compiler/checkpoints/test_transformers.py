import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from precast.compiler.checkpoints import open_checkpoint
from precast.runtime.errors import CompileError
from support.checkpoints import CHAT_TEMPLATE, write_tiny_checkpoint
from support.commands import output_of

EMBEDDING = "model.embed_tokens.weight"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5a' * 32}\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_checkpoint(tmp_path / "mon modèle")


def update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def shard(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(weights)}
    for file in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def refusal(source):
    with pytest.raises(CompileError) as caught:
        dict(open_checkpoint(source).tensors)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("sharded", [False, True])
def test_tensors_equal_what_the_safetensors_library_reads(tmp_path, dtype, sharded):
    expected = load_file(write_tiny_checkpoint(tmp_path, torch_dtype=dtype) / "model.safetensors")
    if sharded:
        shard(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.tensors.keys() == expected.keys()
    for name, values in expected.items():
        assert (checkpoint.tensors[name].shape, checkpoint.tensors[name].dtype) == (values.shape, dtype)
        for rows in (slice(None), slice(5, 21), slice(16, 10_000), slice(10_000, 10_016)):
            np.testing.assert_array_equal(checkpoint.read(name, rows), values[rows], strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_by_slices_keeps_the_tensor_out_of_memory(folder):
    save_file({"large": np.ones((200, 250_000), np.float32)}, folder / "model.safetensors")
    script = """
import re, sys
from precast.compiler.checkpoints import open_checkpoint
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
checkpoint = open_checkpoint(sys.argv[1])
before = peak()
assert all(checkpoint.read("large", slice(row, row + 4)).all() for row in range(0, 200, 4))
print(peak() - before)
"""
    assert int(output_of(sys.executable, "-c", script, folder)) < 30_000  # kB, of 200 MB


def test_every_source_of_stop_tokens_counts(folder):
    update(folder / "generation_config.json", eos_token_id=[7, 8, 9])
    update(folder / "config.json", eos_token_id=11)
    update(folder / "tokenizer_config.json", eos_token={"content": "<|endoftext|>", "special": True})
    text = open_checkpoint(folder).text
    assert text.stop_tokens == (7, 8, 9, 11, 0)
    assert text.special_tokens == {"bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}


@pytest.mark.parametrize(
    ("saved", "defaults"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": None}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0.0}),
        ({"top_k": -1, "repetition_penalty": 1.1, "max_length": 20}, {"top_k": 0, "repetition_penalty": 1.1}),
    ],
)
def test_sampling_defaults(folder, saved, defaults):
    update(folder / "generation_config.json", **saved)
    assert open_checkpoint(folder).text.sampling_defaults == defaults


def test_template_file_comes_before_the_tokenizer_config(folder):
    assert open_checkpoint(folder).chat_template == CHAT_TEMPLATE
    named = [{"name": "rag", "template": "documents"}, {"name": "default", "template": "plain"}]
    update(folder / "tokenizer_config.json", chat_template=named)
    assert open_checkpoint(folder).chat_template == "plain"
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffirst\r\nsecond")
    assert open_checkpoint(folder).chat_template == "first\nsecond"


def test_base_model_needs_only_config_tokenizer_and_weights(folder):
    (folder / "tokenizer_config.json").unlink()
    (folder / "generation_config.json").unlink()
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.chat_template, checkpoint.text.stop_tokens) == (None, (2,))


def test_json_may_have_a_byte_order_mark(folder):
    expected = open_checkpoint(folder)
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.config, checkpoint.tokenizer_json) == (expected.config, expected.tokenizer_json)


def test_snapshot_of_links_is_read_and_named_for_its_model(folder, tmp_path):
    snapshot = tmp_path / "models--example--tiny" / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(file)
    checkpoint = open_checkpoint(snapshot)
    assert (checkpoint.name, checkpoint.read(EMBEDDING).shape) == ("example/tiny", (331, 72))
    (folder / "model.safetensors").unlink()
    assert "is a link to" in refusal(snapshot)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_file_is_named(folder, file):
    (folder / file).unlink()
    assert f"has no {file}" in refusal(folder)


@pytest.mark.parametrize("file", ["model-00002-of-00003.safetensors", "model.safetensors.index.json"])
def test_missing_part_is_named(folder, file):
    shard(folder)
    (folder / file).unlink()
    assert file in refusal(folder)


def test_index_cannot_name_a_file_outside_the_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {EMBEDDING: "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lacks ../outside.safetensors" in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_weights_are_refused_with_both_sizes(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert f"model.safetensors is truncated: it has {path.stat().st_size:,} bytes and needs" in refusal(folder)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", LFS_POINTER, "git lfs pull"),
        ("tokenizer.json", LFS_POINTER, "git lfs pull"),
        ("model.safetensors", "<!DOCTYPE html><title>Sign in</title>", "is not a safetensors file"),
        ("model.safetensors", '\x09\0\0\0\0\0\0\0{"a": 12}', "damaged header"),
        ("config.json", '{"model_type": "lla', "config.json is not valid JSON"),
        ("config.json", "[]", "does not hold a JSON object"),
        ("tokenizer.json", '{"model": {}}', "tokenizer.json that cannot be read"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id '</s>'"),
        ("generation_config.json", '{"top_p": 7}', "top_p"),
        ("generation_config.json", '{"temperature": "hot"}', "temperature 'hot'"),
    ],
)
def test_damaged_file_is_refused_with_the_cause(folder, file, content, cause):
    (folder / file).write_text(content)
    assert cause in refusal(folder)


def test_pickled_weights_are_named_in_a_folder_and_alone(folder):
    pickled = (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled" in refusal(folder)
    assert "pickled" in refusal(pickled)


def test_code_that_a_checkpoint_points_to_is_never_run(folder):
    ran = folder / "ran"
    (folder / "custom.py").write_text(f"open({str(ran)!r}, 'w').close()")
    (folder / "pytorch_model.bin").write_bytes(f"cbuiltins\nopen\n(V{ran}\nVw\ntR.".encode())
    update(folder / "config.json", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    update(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    assert len(open_checkpoint(folder).tensors) == 20
    (folder / "model.safetensors").unlink()
    assert "pickled" in refusal(folder)
    assert not ran.exists()


def test_adapter_names_its_base_model(folder):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "config.json").unlink()
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "example/base"}')
    assert "is an adapter for example/base" in refusal(folder)


@pytest.mark.parametrize("source", ["./nowhere", "a/b/c", "my model", "", "lost.precast", Path("example/tiny")])
def test_name_that_cannot_be_a_hub_id_is_refused_without_the_network(source):
    assert "There is no file or folder named" in refusal(source)
