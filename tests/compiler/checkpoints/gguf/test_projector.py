"""mmproj files. Those in tests/fixtures/images are what llama.cpp's converter wrote, in bf16, for `seeing.MODELS`."""

import shutil

import msgspec
import numpy as np
import pytest

from precast.compiler import compile
from precast.compiler.cache import Recipe
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.checkpoints.gguf.names import choose_projector
from precast.compiler.networks import DecoderNetwork
from precast.compiler.weights.views import find_views
from precast.runtime import CompileError, Model
from precast.runtime.bundle.images import ImageProcessing
from support.seeing import FIRST_ADDED, SEEN, recorded_chat, recording

CONVERTED = ("smolvlm", "qwen3-vl", "gemma3", "gemma4", "gemma4-unified")


def tower_of(source):
    checkpoint = open_checkpoint(source)
    saved = checkpoint.tower()
    return DecoderNetwork(checkpoint.config | saved.config).tower(), saved.tensors


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_tower_is_the_original(seeing_checkpoint, name):
    (original, saved), (converted, file) = map(tower_of, (seeing_checkpoint(name), SEEN / f"{name}.gguf"))
    assert converted.weights == original.weights
    assert converted.use == original.use
    for weight in original.weights:
        found, expected = (find_views(weight, each)[0].read(slice(None)).astype(np.float32) for each in (file, saved))
        np.testing.assert_allclose(found, expected, atol=1e-7, err_msg=weight.name)
    found, expected = (
        msgspec.to_builtins(msgspec.convert(each.processing, ImageProcessing)) for each in (converted, original)
    )
    # A file holds none of Qwen's bounds, and Gemma 3's has no token for an image.
    for field in found.keys() - {"qwen3-vl": {"sizing"}, "gemma3": {"token"}}.get(name, set()):
        assert found[field] == pytest.approx(expected[field]), field


@pytest.mark.matrix
@pytest.mark.parametrize("name", CONVERTED)
def test_a_file_and_the_mmproj_beside_it_give_transformers_logprobs(tmp_path, monkeypatch, seeing_checkpoint, name):
    monkeypatch.setattr("precast.compiler.checkpoints.gguf.projector._QWEN_PIXELS", (900, 3000))

    def scores(source):
        with Model(compile(source, tmp_path / "bundle", quant="none", kv_dtype="f32"), threads=1) as model:
            options = {"add_generation_prompt": False, "score_prompt": True, "max_tokens": 0, "logprobs": 20}
            return model.chat(recorded_chat(), **options).prompt_logprobs

    scored, expected = scores(SEEN / f"{name}.gguf"), recording(name)["logprobs"]
    original = shutil.copytree(seeing_checkpoint(name), tmp_path / "original")
    if name == "gemma3":
        # Its file cannot hold the recording's pattern of windows, so the same weights with the usual one stand in.
        config = original / "config.json"
        config.write_text(config.read_text().replace('"sliding_window_pattern": 2', '"sliding_window_pattern": 6'))
        expected = [each.value for each in scores(original)]
    errors = np.subtract([each.value for each in scored], expected)
    if name.startswith("gemma"):
        # The converter drops the rows of the head that no token has, which raises all of a position's logprobs alike.
        tops = zip(scored, scores(original), strict=True)
        errors -= [own.top[0][1] - dict(whole.top)[own.top[0][0]] for own, whole in tops]
    # In Gemma 3's file, another token stands for an image.
    assert np.abs(errors[np.not_equal(recording(name)["tokens"][1:], FIRST_ADDED)]).max() < 3e-4


@pytest.mark.parametrize(
    ("model", "mmproj", "cause"),
    [
        ("smolvlm.gguf", "mmproj-gemma3.gguf", "is a gemma3 tower for a width of 24, and the model is a llama"),
        ("smolvlm.gguf", "gemma3.gguf", "holds no vision tower"),
        ("smolvlm.gguf", "word.png", "word.png"),
        ("smolvlm.gguf", "missing.gguf", "There is no file named"),
        (".", "mmproj-gemma3.gguf", "--mmproj gives a GGUF model its vision tower"),
    ],
)
def test_an_mmproj_that_does_not_fit_is_refused(tmp_path, model, mmproj, cause):
    with pytest.raises(CompileError, match=cause):
        compile(SEEN / model, tmp_path / "bundle", mmproj=SEEN / mmproj)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a-Q4_K_M.gguf", "a-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["a-Q4_K_M.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "mmproj-b-f16.gguf", "mmproj-A-Q8_0.gguf"], "mmproj-A-Q8_0.gguf"),
        (["a.Q4_K_M.gguf", "a.mmproj-f16.gguf"], "a.mmproj-f16.gguf"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "mmproj-F16.gguf"], None),
        (["a-Q4_K_M.gguf", "mmproj-b-F16.gguf"], None),
    ],
)
def test_only_an_mmproj_that_can_be_no_other_models_is_taken_unasked(files, chosen):
    assert choose_projector(files, files[0]) == chosen


def test_a_cached_bundle_is_stale_once_an_mmproj_lies_beside_its_file(tmp_path):
    recipe = Recipe(shutil.copy(SEEN / "smolvlm.gguf", tmp_path))
    before = recipe.origin()
    shutil.copy(SEEN / "mmproj-smolvlm.gguf", tmp_path)
    assert recipe.origin() != before
    assert Recipe(recipe.source, text_only=True).entry() != recipe.entry()
