"""Encoders, whole, on a GPU."""

import numpy as np
import pytest

from precast.runtime import Model
from support.encoders import RECORDED, export_bundle, results, saved_bundle

NAMES = ("bert-modules", "mpnet", "modernbert-modules", "embeddinggemma.gguf", "qwen3-reranker", "xlm-roberta.onnx")


@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        pytest.param(place, name, marks=[pytest.mark.gpu] * (place == "hardware") + [pytest.mark.matrix] * rare)
        for place in ("emulated-cuda", "emulated-metal", "hardware")
        for name in NAMES
        for rare in [place != "hardware" and (place, name) != ("emulated-cuda", NAMES[0])]
    ],
    indirect=["gpu"],
)
def test_encoder_matches_the_cpu_with_the_same_bits_in_any_company(gpu, tmp_path, name):
    bundle = export_bundle(name.removesuffix(".onnx")) if name.endswith(".onnx") else saved_bundle(name)
    model, texts = Model(gpu.rebuild(bundle, tmp_path / "bundle")), RECORDED["texts"][:3]
    options = {"truncate": 250 if name == "qwen3-reranker" else 70, "prompt": "a "}
    found = results(model, name, texts, **options)
    np.testing.assert_allclose(found, results(Model(bundle), name, texts, **options), atol=5e-3)
    assert b"".join(results(model, name, [text], **options).tobytes() for text in texts) == found.tobytes()
