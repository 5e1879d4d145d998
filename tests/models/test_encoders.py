"""Each family of encoders against sentence-transformers, from safetensors and from llama.cpp's conversions."""

import json
import re
import shutil

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from precast.compiler import compile
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.estimate import estimate
from precast.compiler.weights.views import find_views
from precast.models.encoders import define_encoder
from precast.models.ops import Weight
from precast.runtime import CompileError, Model
from precast.runtime.bundle.files import Contents
from support.encoders import EXPORTS, RECORDED, plain_model, results, saved_bundle, scores, write_folder

TEXTS, PROMPT = RECORDED["texts"], RECORDED["prompt"]
CONVERTED = sorted({file.name for file in EXPORTS.glob("*.gguf")} - {"bert-reranker.gguf"})
TINY = [name for name in RECORDED["results"] if "/" not in name]
IN_CI = ("bert-modules", "qwen3-reranker", "modernbert-reranker.gguf", "embeddinggemma.gguf", "bert-reranker")
REAL = [name for name in RECORDED["results"] if "/" in name]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.matrix] * (name not in IN_CI)) for name in TINY + CONVERTED]
)
def test_family_matches_sentence_transformers(name):
    model, recorded = Model(saved_bundle(name)), RECORDED["results"][name.removesuffix(".gguf")]
    # A GGUF file does not say where its authors cut a text.
    cut = 300 if name in CONVERTED else True
    plain, prompted = np.array(recorded["plain"]), np.array(recorded["prompted"])
    if name == "bert-masked":
        # With no modules.json, vectors have unit length.
        plain, prompted = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (plain, prompted))
    found = results(model, name, TEXTS, truncate=cut)
    # The second text spells a padding token. In a template it stays text, and a GGUF file gives it no position apart.
    kept = [0, 2, 3] if re.match(r"qwen3-(chat|reranker)|.*roberta.*gguf", name) else [0, 1, 2, 3]
    np.testing.assert_allclose(found[kept], plain[kept], atol=2e-5)
    np.testing.assert_allclose(results(model, name, TEXTS[2:3], prompt=PROMPT)[0], prompted, atol=2e-5)
    if "long_query" in recorded:
        found_long = scores(model, TEXTS[-1], [TEXTS[-1][50:]], truncate=cut)
        np.testing.assert_allclose(found_long, recorded["long_query"], atol=2e-5)
    assert b"".join(results(model, name, [text], truncate=cut).tobytes() for text in TEXTS) == found.tobytes()


@pytest.mark.real_weights
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.matrix] * ("L6" not in name)) for name in REAL])
def test_real_weights_match_sentence_transformers(name):
    found = results(Model(saved_bundle(name)), name, TEXTS, truncate=True)
    np.testing.assert_allclose(found, RECORDED["results"][name]["plain"], atol=1e-4 if found.ndim == 1 else 3e-6)


@pytest.mark.parametrize("name", [name for name in CONVERTED if "roberta" not in name] + ["xlm-roberta-reranker.gguf"])
def test_a_conversion_has_the_weights_and_the_tokenizer_of_its_source(name):
    checkpoints = [open_checkpoint(EXPORTS / each) for each in (name, name.removesuffix(".gguf"))]

    def values(checkpoint):
        weights = [each for each in define_encoder(checkpoint.config).parts(Weight) if "position_emb" not in each.name]
        return np.concatenate(
            [find_views(each, checkpoint)[0].read(slice(None)).ravel() for each in weights], dtype="f"
        )

    def ids(checkpoint):
        tokenizer = tokenizers.Tokenizer.from_str(checkpoint.tokenizer_json).compile()
        return [tokenizer.encode(each).ids for each in [*TEXTS, *[("Où?", "Là.")] * ("bert" in name)]]

    np.testing.assert_allclose(*map(values, checkpoints), atol=1e-6)
    assert ids(checkpoints[0]) == ids(checkpoints[1])


def copied(name, folder, files=None):
    """`files` has fields to set in each JSON file, a list to replace it, or None to delete it."""
    shutil.copytree(EXPORTS / name, folder)
    for file, change in (files or {}).items():
        if change is None:
            (folder / file).unlink()
        else:
            document = json.loads((folder / file).read_text())
            (folder / file).write_text(json.dumps(document | change if isinstance(change, dict) else change))
    return folder


def test_first_checkpoints_names_are_read_and_a_stray_tensor_and_field_are_named(tmp_path, capsys):
    folder = copied("bert-masked", tmp_path / "mö del", {"config.json": {"use_talking_heads": True}})
    saved = open_checkpoint(folder)
    old = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): saved.read(name)
        for name in saved.tensors
        if not name.startswith("cls.")
    }
    save_file(
        {name: each.astype("f") for name, each in old.items()} | {"gate": np.ones(2)}, folder / "model.safetensors"
    )
    assert "bert.embeddings.LayerNorm.gamma" in load_file(folder / "model.safetensors")
    expected = np.array(RECORDED["results"]["bert-masked"]["plain"][2])
    found = Model(compile(folder, tmp_path / "bundle", quant="q8", progress=True)).embed(TEXTS[2])
    assert found @ expected / np.linalg.norm(expected) > 0.999
    said = capsys.readouterr().err
    assert "use_talking_heads" in said
    assert "left out: gate" in said


def test_safetensors_come_before_an_export_unless_only_that_can_work(tmp_path):
    listed = [{"path": path, "type": kind} for path, kind in (("1_Pooling", "Pooling"), ("2_CNN", "CNN"))]
    cases = {
        "whole": ({}, "EncoderCheckpoint"),
        "no pooling": ({"modules.json": None, "1_Pooling/config.json": None}, "EncoderRepository"),
        "no weights": ({"model.safetensors": None}, "EncoderRepository"),
        "other family": ({"config.json": {"model_type": "electra"}}, "EncoderRepository"),
        "other module": ({"modules.json": listed}, "EncoderRepository"),
    }
    graph = write_folder(tmp_path / "graph", plain_model()) / "onnx"
    for case, (files, kind) in cases.items():
        shutil.copytree(graph, copied("bert", tmp_path / case, files) / "onnx")
        assert type(open_checkpoint(tmp_path / case)).__name__ == kind, case


@pytest.mark.parametrize(
    ("name", "files", "named"),
    [
        ("bert", {"config.json": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ("bert", {"config.json": {"model_type": "electra"}}, "ONNX export"),
        ("bert", {"config.json": {"hidden_act": "mish"}}, "hidden_act"),
        ("bert", {"config.json": {"num_hidden_layers": 3}}, "no tensor encoder.layer.2"),
        ("bert", {"modules.json": [{"path": "1", "type": "SpladePooling"}]}, "SpladePooling"),
        ("bert", {"config_sentence_transformers.json": {"model_type": "ColBERT"}}, "ColBERT"),
        ("bert-masked", {"config.json": {"architectures": ["BertForTokenClassification"]}}, "TokenClassification"),
        ("bert-reranker", {"config.json": {"id2label": {"0": "a", "1": "b", "2": "c"}}}, "3 labels"),
        ("bert-modules", {"2_Dense/model.safetensors": None}, "lacks 2_Dense/model.safetensors"),
        ("bert-modules", {"2_Dense/config.json": {"activation_function": "mine.Swirl"}}, "mine.Swirl"),
        ("bert-modules", {"2_Dense/config.json": {"use_residual": True}}, "use_residual"),
        ("qwen3-reranker", {"1_LogitScore/config.json": {"true_token_id": 9999}}, "token 9999"),
        ("qwen3-chat", {"chat_template.jinja": None}, "no chat template"),
        ("qwen3", {"config.json": {"model_type": "gemma2"}}, "soft cap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_model_that_cannot_work_is_refused_with_the_cause(tmp_path, name, files, named):
    with pytest.raises(CompileError, match=named):
        compile(copied(name, tmp_path / "model", files), tmp_path / "bundle")


def test_conversion_that_lost_its_pooler_is_refused(tmp_path):
    with pytest.raises(CompileError, match="lacks the pooler"):
        compile(EXPORTS / "bert-reranker.gguf", tmp_path / "bundle")


def test_reranker_of_qwen3_with_no_template_for_pairs_gets_the_one_that_it_was_trained_on(tmp_path):
    folder = copied("qwen3-reranker", tmp_path / "model", {"chat_template.jinja": None})
    assert open_checkpoint(folder).chat_template == open_checkpoint(EXPORTS / "qwen3-reranker.gguf").chat_template


def test_estimate_gives_the_size_of_the_weights():
    tensors = Contents(saved_bundle("bert-modules")).manifest.tensors
    assert estimate(str(EXPORTS / "bert-modules")).sizes[0].weight_bytes == sum(each.size for each in tensors)
