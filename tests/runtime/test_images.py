"""Models that see: against what transformers gave for the same chat, and in the engine."""

import itertools
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from precast.cli.main import main
from precast.compiler import compile
from precast.compiler.progress import SILENT
from precast.compiler.sources import open_source
from precast.runtime import ContextLengthError, GenerationError, Model, RequestError
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sequence import Sequence
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.engine.loading import load
from precast.runtime.request import Tile
from precast.runtime.settings import EngineSettings
from support.adapters import write_tiny_adapter
from support.fake_model import request_for
from support.gpu import Gpu
from support.matrix import SEEING
from support.seeing import MODELS, QUESTION, SEEN, SMOLVLM, picture, recorded_chat, recording

SCORING = {"add_generation_prompt": False, "score_prompt": True, "max_tokens": 0}
GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 0, "ignore_eos": True}


def asking(*images, text="What is this?"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def errors(model, name):
    found = [each.value for each in model.chat(recorded_chat(), **SCORING).prompt_logprobs]
    return np.abs(np.subtract(found, recording(name)["logprobs"]))


@pytest.fixture
def model(seeing_bundle):
    with Model(seeing_bundle("smolvlm"), threads=1) as model:
        model.tower = model._loaded.engine.core.tower
        yield model


@pytest.mark.parametrize("name", SEEING)
def test_a_chat_with_two_images_has_transformers_tokens_and_logprobs(seeing_bundle, name):
    with Model(seeing_bundle(name), threads=1, max_batch_tokens=13) as model:
        assert model.encode(recorded_chat(), add_generation_prompt=False) == recording(name)["tokens"]
        assert errors(model, name).max() < 3e-4


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4-two-way"])
def test_a_gpu_sees_as_transformers_does_with_the_same_bits_in_any_chunks(seeing_bundle, tmp_path, name):
    bundle, answers = Gpu.emulating("cuda").rebuild(seeing_bundle(name), tmp_path / name), []
    for step_tokens in (512, 13):
        with Model(bundle, kv_cache_tokens=256, max_batch_tokens=step_tokens) as model:
            answers.append(errors(model, name))
    assert answers[0].mean() < 0.01
    assert np.array_equal(*answers)


@pytest.mark.matrix
@pytest.mark.real_weights
def test_smolvlm_reads_a_word_as_transformers_does(tmp_path):
    expected, chat = recording("smolvlm-256m-instruct"), asking(SEEN / "word.png", text=QUESTION)
    with Model(compile(SMOLVLM, tmp_path / "bundle", quant="none")) as model:
        assert model.encode(chat) == expected["prompt"]
        answer = model.chat(chat, temperature=0, logprobs=0, max_tokens=24)
    assert answer.text.strip() == "HARBOUR"
    assert list(answer.tokens) == expected["tokens"][: len(answer.tokens)]
    found = [each.value for each in answer.logprobs]
    print("largest error", np.abs(np.subtract(found, expected["logprobs"][: len(found)])).max())
    assert found == pytest.approx(expected["logprobs"][: len(found)], abs=0.02)


def test_a_follow_up_encodes_nothing_again_and_another_image_never_hits(model, monkeypatch):
    # With no features kept, only the pages can spare the work.
    monkeypatch.setattr(model.tower._recent, "_most_bytes", 0)
    chat = asking(picture(1, 60, 60))
    first, tiles = model.chat(chat, **GREEDY), model.tower.encoded_tiles
    later = [*chat, {"role": "assistant", "content": "A harbour."}, {"role": "user", "content": "And then?"}]
    assert model.chat(later, **GREEDY).cached_tokens > first.prompt_tokens - 16
    assert model.tower.encoded_tiles == tiles == 5

    (other := picture(1, 60, 60)).putpixel((0, 0), (255, 255, 255))
    second = model.chat(asking(other), **GREEDY)
    assert (second.cached_tokens, second.prompt_tokens) == (0, first.prompt_tokens)
    assert second.logprobs != first.logprobs


def test_choices_and_other_questions_share_one_encoding_but_tenants_do_not(model):
    image = picture(1, 20, 60)
    model.chat(asking(image), n=3, **GREEDY)
    model.chat([{"role": "system", "content": "Be brief."}, *asking(image, text="Where?")], **GREEDY)
    assert model.tower.encoded_tiles == 3
    model.chat(asking(image), cache_salt="tenant", **GREEDY)
    assert model.tower.encoded_tiles == 6


def test_python_takes_an_image_as_a_path_as_bytes_or_from_pillow(model, tmp_path):
    image, path = picture(1, 40, 30), tmp_path / "café at noon.png"
    image.save(path)
    answers = [model.chat(asking(each), **GREEDY).logprobs for each in (image, path, str(path), path.read_bytes())]
    assert answers[1:] == answers[:-1]
    with pytest.raises(RequestError, match=r"Cannot read .*missing\.png: No such file"):
        model.chat(asking(str(tmp_path / "missing.png")))
    with pytest.raises(RequestError, match="fetches no URL"):
        model.chat(asking("https://images.invalid/cat.png"))
    with pytest.raises(ContextLengthError):
        model.chat(asking(*[image] * 30))


def test_a_tile_that_fails_fails_only_its_request(model):
    with mock.patch.object(model.tower._program, "encode", side_effect=RuntimeError("A passing fault.")):
        with pytest.raises(GenerationError, match="A passing fault"):
            model.chat(asking(picture(1, 9, 9)), **GREEDY)
        assert model.generate("Hello", **GREEDY).tokens
    assert model.chat(asking(picture(1, 9, 9)), **GREEDY).tokens


def test_an_answer_streams_on_while_an_image_is_encoded(seeing_bundle, monkeypatch):
    """The clock runs as on a machine that takes 3 ms for a patch in a layer, and so 7 s for this image."""
    bundle, clock = Bundle.open(seeing_bundle("qwen3-vl")), mock.Mock(now=0.0)
    core = load(bundle, EngineSettings(threads=1, speculation=False), Tokenizer(bundle.tokenizer_json)).core
    encode = core.executor.program.encode

    def slowly(function, inputs):
        clock.now += len(inputs["hidden"]) * (0.003 if function[-6:] in ("stage1", "stage2", "stage3") else 0.0001)
        return encode(function, inputs)

    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr("precast.runtime.engine.tower.time", clock)
    core.executor.program.encode = slowly
    tile = Tile.of(bytes(3 * 200 * 64), 10, 20)
    stream, seeing = (
        Sequence(each, 1024) for each in (request_for([5], max_tokens=1000), request_for([6] * 201, tiles=(tile,)))
    )
    core.add(stream), core.add(seeing)
    times = [0.0]
    while seeing not in (moved := dict(core.step())):
        assert stream in moved
        times.append(clock.now)
    assert times[-1] > 7
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 0.25


def test_text_never_reads_the_tower_nor_counts_it_as_memory(seeing_bundle, tmp_path):
    folder = shutil.copytree(seeing_bundle("smolvlm"), tmp_path / "bundle")
    manifest = Bundle.open(folder).manifest
    size = sum(
        tensor.size for tensor in manifest.tensors if tensor.name.startswith(("model.vision", "model.connector"))
    )
    assert manifest.resident_bytes == sum(tensor.size for tensor in manifest.tensors) - size > 0
    data = (weights := folder / "weights.safetensors").read_bytes()
    weights.write_bytes(data[:-size] + b"\xff" * size)
    with Model(folder, threads=1) as spoiled, Model(seeing_bundle("smolvlm"), threads=1) as whole:
        assert spoiled.generate("Hello", **GREEDY).logprobs == whole.generate("Hello", **GREEDY).logprobs


def test_text_only_leaves_the_tower_out_of_a_checkpoint_and_of_a_bundle(seeing_checkpoint, seeing_bundle):
    whole = Bundle.open(seeing_bundle("qwen3-vl")).manifest.tensors
    for path in (seeing_checkpoint("qwen3-vl"), seeing_bundle("qwen3-vl")):
        source = open_source(path, "none", None, None, SILENT, text_only=True)
        tensors = source.plan()
        assert tensors == tuple(tensor for tensor in whole if "visual" not in tensor.name) != whole
        assert sum(piece.nbytes for piece in source.encode(tensors)) == sum(tensor.size for tensor in tensors)
        assert source.network.tower() is None


@pytest.mark.matrix
def test_text_only_copy_of_a_bundle_takes_adapters(seeing_bundle, tmp_path):
    adapters = {"a": write_tiny_adapter(tmp_path / "adapter", MODELS["smolvlm"].text)}
    manifest = Bundle.open(
        compile(seeing_bundle("smolvlm"), tmp_path / "b", text_only=True, adapters=adapters)
    ).manifest
    assert manifest.adapters and not any(tensor.for_images for tensor in manifest.tensors)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", None, "no preprocessor_config.json"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize is False"),
        ("config.json", {"scale_factor": 3}, "modality_projection.proj.weight has the shape"),
    ],
)
def test_a_tower_that_cannot_be_compiled_is_named_and_left_out(seeing_checkpoint, tmp_path, file, change, cause):
    path, progress = shutil.copytree(seeing_checkpoint("smolvlm"), tmp_path / "model") / file, mock.Mock()
    path.write_text(json.dumps(json.loads(path.read_text()) | change)) if change else path.unlink()
    assert not any(tensor.for_images for tensor in open_source(path.parent, None, None, None, progress).plan())
    assert any("reads only text" in call.args[0] and cause in call.args[0] for call in progress.warn.call_args_list)


def test_run_shows_images_with_the_first_message_or_the_next(model, seeing_bundle, tiny_bundle, tmp_path):
    picture(1, 40, 30).save(path := tmp_path / "my photo.jpg")
    expected = model.chat(asking(path), temperature=0, max_tokens=6).text
    flags = ["--temperature=0", "--max-tokens=6", "--threads=1"]

    def run(bundle, *arguments, stdin=None):
        return CliRunner().invoke(main, ["run", str(bundle), *flags, *arguments], stdin)

    assert run(seeing_bundle("smolvlm"), "--image", str(path), "What is this?").stdout == f"{expected}\n"
    assert run(seeing_bundle("smolvlm"), stdin=f"/image '{path}'\nWhat is this?\n").stdout == f"{expected}\n"
    assert "reads only text, so it takes no --image" in run(tiny_bundle(), "--image", str(path), "Hi").stderr
