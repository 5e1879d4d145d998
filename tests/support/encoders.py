"""Folders of tiny ONNX encoders, and what onnxruntime makes of them."""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from precast.compiler import compile
from precast.compiler.cache import cached_bundle
from precast.runtime.bundle.writing import locked

EXPORTS = Path(__file__).parent.parent / "fixtures" / "encoders"
STORE = Path(__file__).parent.parent.parent / ".pytest_cache" / "precast"
MINILM = "Xenova/all-MiniLM-L6-v2"

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
PIECES = [*SPECIAL, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *string.digits]
CONFIG = {"model_type": "tiny", "max_position_embeddings": 72, "pad_token_id": 1}


def token_ids(text):
    """For lower-case words, by the rules of `tokenizer_json`."""
    pieces = [letter if at == 0 else f"##{letter}" for word in text.split() for at, letter in enumerate(word)]
    return [2, *map(PIECES.index, pieces), 3]


def tokenizer_json():
    """A letter a token. Like MiniLM's, it is saved with truncation and padding switched on."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    padding = {"direction": "Right", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 8}, **padding},
        "added_tokens": [{"id": at, "content": token, **flags} for at, token in enumerate(SPECIAL)],
        "normalizer": None,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {**model, "max_input_chars_per_word": 100, "vocab": {piece: at for at, piece in enumerate(PIECES)}},
    }


def write_folder(folder, model, files=None):
    """`model` is the name of an export or a `ModelProto`. `files` holds further JSON documents, by name."""
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    if isinstance(model, str):
        shutil.copyfile(EXPORTS / f"{model}.onnx", folder / "onnx" / "model.onnx")
    else:
        (folder / "onnx" / "model.onnx").write_bytes(model.SerializeToString())
    for name, document in {"config.json": CONFIG, "tokenizer.json": tokenizer_json(), **(files or {})}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(document))
    return folder


def plain_model(*nodes, inputs=(), output="last_hidden_state", weights=None):
    """A lookup and a matmul, which give `hidden` [batch, tokens, 5], and then `nodes`."""
    random = np.random.default_rng(0)
    weights = {
        "table": random.standard_normal((70, 6), np.float32),
        "matrix": random.standard_normal((6, 5), np.float32),
        **(weights or {}),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["table", "input_ids"], ["embedded"]),
            helper.make_node("MatMul", ["embedded", "matrix"], ["hidden"]),
            *(nodes or [helper.make_node("Identity", ["hidden"], [output])]),
        ],
        "plain",
        [helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["b", "t"]) for name in ("input_ids", *inputs)],
        [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def stored_bundle(source, quant=None):
    return cached_bundle(source, lambda output: compile(source, output, quant=quant), quant=quant, root=STORE)


def export_bundle(name, quant=None):
    """Return the bundle of an export, which tests share and so must not change."""
    stamp = max(file.stat().st_mtime_ns for file in (Path(__file__), EXPORTS / f"{name}.onnx"))
    folder = STORE / "encoders" / str(stamp) / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent):
        if not folder.exists():
            write_folder(folder.with_name("partial"), name).rename(folder)
    return stored_bundle(folder, quant)


class Reference:
    def __init__(self, file):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file, options)

    def output(self, ids):
        ids = np.array([ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return self._session.run(None, {each.name: feed[each.name] for each in self._session.get_inputs()})[0][0]

    def vector(self, ids):
        mean = self.output(ids).mean(axis=0)
        return mean / np.linalg.norm(mean)


RECORDED = json.loads((EXPORTS / "recorded.json").read_text())
"""What sentence-transformers gives, by build_scripts/record_encoders.py."""


def saved_bundle(name, quant=None):
    """Return the bundle of a folder or GGUF file among the fixtures, or of a model on the hub."""
    return stored_bundle(name if "/" in name else EXPORTS / name, quant)


def scores(model, query, documents, **options):
    return [each.score for each in sorted(model.rerank(query, documents, **options), key=lambda each: each.index)]


def results(model, name, texts, **options):
    if "long_query" in RECORDED["results"].get(name.removesuffix(".gguf"), {}):
        return np.float32(scores(model, RECORDED["query"], texts, **options))
    return model.embed(texts, **options)
