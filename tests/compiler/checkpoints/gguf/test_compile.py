"""GGUF files compiled and run."""

import json
import shutil

import numpy as np
import pytest

from precast.compiler import compile
from precast.compiler.cache import cached_bundle
from precast.compiler.progress import Progress
from precast.compiler.sources import open_source
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.chat.tokenizer import Tokenizer
from support.bundles import score
from support.commands import PRECAST, output_of, run
from support.conversions import CONFIGS, CONVERTED, HYBRIDS
from support.gguf_files import CONVERTED as CONVERTED_TYPES
from support.gguf_files import EXACT, HEADS, KV_HEADS, decoded_weights, llama, write_gguf
from support.matrix import sparing
from support.reference import PROSE
from support.split_ling import RECORDING, write_split_ling


@pytest.mark.parametrize(
    "family", sparing(["qwen3_moe", "gemma3_text", "qwen3_5_text", "smollm3"], "smollm3", "qwen3_moe")
)
def test_converted_file_matches_transformers(family, tmp_path, capsys):
    recording = json.loads((CONVERTED / f"{family}.json").read_text())
    bundle = compile(CONVERTED / f"{family}.gguf", tmp_path / "bundle", quant="none", kv_dtype="f32", progress=True)
    assert ("multi-token prediction (1)" in capsys.readouterr().err) == (family == "qwen3_5_text")
    tokens = Tokenizer(Bundle.open(bundle).tokenizer_json).encode(PROSE.read_text())[: len(recording["tokens"])]
    assert tokens == recording["tokens"]
    assert np.abs(np.subtract(score(bundle, tokens), recording["logprobs"])).mean() < 3e-5


def one_layer_logprobs(weights, tokens):
    """A Llama of one layer in NumPy, which rounds the input of each matrix to 8 bits as the integer kernels do."""

    def weight(name):
        return weights[f"model.{name}.weight"].astype(np.float64)

    def linear(x, name):
        groups = x.reshape(len(x), -1, 32)
        steps = np.abs(groups).max(-1, keepdims=True) / 127
        return (np.round(groups / steps) * steps).reshape(x.shape) @ weight(name).T

    def norm(x, name):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * weight(name)

    def heads(x, part, count):
        x = linear(x, f"layers.0.self_attn.{part}_proj").reshape(len(tokens), count, -1)
        return x.repeat(HEADS // count, axis=1).swapaxes(0, 1)

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        angles = np.outer(np.arange(len(tokens)), 1e4 ** -np.linspace(0, 1, first.shape[-1], endpoint=False))
        turned = (first + 1j * second) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)

    stream = weight("embed_tokens")[tokens]
    x = norm(stream, "layers.0.input_layernorm")
    queries, keys, values = rotate(heads(x, "q", HEADS)), rotate(heads(x, "k", KV_HEADS)), heads(x, "v", KV_HEADS)
    scores = np.where(np.tri(len(tokens)), queries @ keys.mT / keys.shape[-1] ** 0.5, -np.inf)
    mixed = (np.exp(log_softmax(scores)) @ values).swapaxes(0, 1).reshape(stream.shape)
    stream = stream + linear(mixed, "layers.0.self_attn.o_proj")
    x = norm(stream, "layers.0.post_attention_layernorm")
    gate, up = (linear(x, f"layers.0.mlp.{part}_proj") for part in ("gate", "up"))
    stream = stream + linear(gate / (1 + np.exp(-gate)) * up, "layers.0.mlp.down_proj")
    return log_softmax(linear(norm(stream, "norm"), "embed_tokens"))[np.arange(len(tokens) - 1), tokens[1:]]


def test_split_file_of_mixed_exact_types_runs_from_the_cache_and_matches_its_decoded_weights(tmp_path):
    keys, tensors = llama(["Q4_K", "Q5_0", "Q8_0", "Q6_K", "Q2_K", "IQ4_XS", "IQ3_S", "MXFP4"], width=256)
    first = write_gguf(tmp_path / "tiny.gguf", keys | {"general.file_type": 15}, tensors, split_max_tensors=6)
    env = {"PRECAST_CACHE": tmp_path / "cache"}
    answered = run(*PRECAST, "run", first, "Hello", "--max-tokens", 4, "--kv-dtype", "f32", env=env)
    assert answered.returncode == 0, answered.stderr
    assert "Compiling tiny: Q4_K_M weights" in answered.stderr
    assert "Converting" not in answered.stderr

    (bundle,) = (tmp_path / "cache").glob("*/")
    assert "Weights        Q4_K_M (" in output_of(*PRECAST, "inspect", bundle)
    tokens = list(range(3, 300, 5))
    expected = one_layer_logprobs(decoded_weights(tensors), tokens)
    assert np.abs(score(bundle, tokens) - expected).mean() < 0.005


@pytest.mark.matrix
def test_split_ling_of_i_quants_is_kept_and_matches_its_decoded_weights(tmp_path, capsys):
    recording = json.loads(RECORDING.read_text())
    bundle = compile(write_split_ling(tmp_path), tmp_path / "bundle", kv_dtype="bf16", progress=True)
    assert "Converting" not in capsys.readouterr().err
    # 8-bit activations change which experts some tokens choose.
    assert np.abs(np.subtract(score(bundle, recording["tokens"]), recording["logprobs"])).mean() < 0.3


def plan(path, quant, capsys):
    source = open_source(path, quant, None, "none", Progress(shown=True))
    tensors = source.plan()
    bits = {tensor.format.bits for tensor in tensors if len(tensor.shape) == 2}
    return source.quantization, bits, capsys.readouterr().err, sum(tensor.size for tensor in tensors)


@pytest.mark.parametrize(
    ("kind", "quant", "name", "bits", "said"),
    [
        ("F16", None, "q8", {8}, ""),
        ("F16", "none", "none", {0}, ""),
        ("Q5_K", None, "Q5_K", {5}, ""),
        ("Q5_K", "none", "Q5_K", {5}, ""),
        ("Q8_0", "q8", "q8", {8}, ""),
        ("Q8_0", "q4", "q4", {4, 8}, "Converting 7 Q8_0 tensors to 4-bit weights, from 0.4 MB to 0.2 MB (-46%)"),
        ("Q5_K", "q8", "q8", {8}, "Leave out --quant to keep the file's own"),
    ],
)
def test_quantized_file_keeps_its_types_unless_another_is_asked_for(tmp_path, capsys, kind, quant, name, bits, said):
    found = plan(write_gguf(tmp_path / "tiny.gguf", *llama([kind], width=256)), quant, capsys)
    assert found[:2] == (name, bits)
    assert said in found[2] if said else not found[2]


@pytest.mark.parametrize("kind", EXACT)
def test_exact_type_grows_by_less_than_a_tenth(tmp_path, capsys, kind):
    keys, tensors = llama([kind], width=1024, rows=320)
    *_, size = plan(write_gguf(tmp_path / "tiny.gguf", keys, tensors), None, capsys)
    assert size < 1.1 * sum(data.nbytes for data, _ in tensors.values())


@pytest.mark.parametrize("kind", CONVERTED_TYPES)
def test_other_type_is_converted_and_the_compile_says_so(tmp_path, capsys, kind):
    keys, tensors = llama([kind], width=256)
    _, (bits,), said, size = plan(write_gguf(tmp_path / "tiny.gguf", keys, tensors), None, capsys)
    assert f"Converting 8 {kind} tensors to {bits}-bit weights, from " in said
    assert f"({size / sum(data.nbytes for data, _ in tensors.values()) - 1:+.0%}), and the converted" in said


@pytest.mark.parametrize("family", [*CONFIGS, *HYBRIDS])
def test_every_family_is_planned_with_nothing_to_convert(capsys, family):
    assert plan(CONVERTED / f"{family}.gguf", "none", capsys)[:3] == ("none", {0}, "")


def test_cache_follows_every_part_and_tells_the_default_from_q8(tiny_bundle, tmp_path):
    first, built = write_gguf(tmp_path / "tiny.gguf", *llama(["Q4_0"]), split_max_tensors=6), []

    def build(output):
        built.append(output)
        shutil.copytree(tiny_bundle(), output, dirs_exist_ok=True)

    def look_up(quant=None):
        return cached_bundle(first, build, quant=quant, root=tmp_path / "cache")

    assert look_up() == look_up() != look_up("q8")
    assert len(built) == 2
    second = tmp_path / "tiny-00002-of-00002.gguf"
    second.write_bytes(second.read_bytes())
    assert look_up() == built[0] == built[2]
