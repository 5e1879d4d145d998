"""Programs written against the released Python interface."""

import inspect

import numpy as np
import pytest

from precast.compiler import compile
from precast.runtime import (
    BundleError,
    CompileError,
    Completion,
    ContextLengthError,
    GenerationError,
    Logprob,
    Model,
    Options,
    PrecastError,
    RequestError,
    SettingsError,
    Stream,
)

HELLO = [{"role": "user", "content": "Hello"}]
A, END = 3 + ord("a"), 2
"""Two of the bundle's token ids: the letter, and its stop token."""

EVERY_OPTION = Options(
    max_tokens=4,
    stop=["never"],
    seed=5,
    ignore_eos=True,
    logprobs=2,
    score_prompt=True,
    cache_salt="tenant",
    temperature=0.8,
    top_k=40,
    top_p=0.9,
    min_p=0.01,
    typical_p=0.95,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    repetition_penalty=1.1,
    dry_multiplier=0.5,
    dry_base=1.5,
    dry_allowed_length=3,
    dry_penalty_last_n=64,
    dry_sequence_breakers=["\n"],
    xtc_probability=0.2,
    xtc_threshold=0.2,
    logit_bias={A: 100.0},
)


@pytest.fixture(scope="module")
def model(first):
    with Model(first / "dense", threads=1) as model:
        yield model


def test_every_option_is_taken_and_every_result_is_given(model):
    assert EVERY_OPTION.keys() <= Options.__optional_keys__
    completion = model.generate(prompt="xyz", **EVERY_OPTION)
    assert isinstance(completion, Completion)
    assert (completion.text, completion.tokens, completion.finish_reason) == ("aaaa", (A,) * 4, "length")
    assert (completion.seed, completion.prompt_tokens, completion.cached_tokens) == (5, 3, 0)
    assert (len(completion.logprobs), len(completion.prompt_logprobs)) == (4, 2)
    logprob = completion.logprobs[0]
    (best, best_value), (second, second_value) = logprob.top
    assert isinstance(logprob, Logprob) and isinstance(best, int) and best != second
    assert 0 > best_value >= max(second_value, logprob.value)


def test_options_may_be_none_or_left_out(model):
    completion = model.generate("xyz", **dict.fromkeys(EVERY_OPTION) | {"max_tokens": 6})
    assert (completion.logprobs, completion.prompt_logprobs) == (None, None)
    assert model.generate("xyz", max_tokens=6, seed=completion.seed).tokens == completion.tokens


def test_answer_ends_at_a_stop_token_or_a_stop_string(model):
    ended = model.generate("xyz", logit_bias={END: 100})
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", (END,), "stop")
    assert model.generate("xyz", logit_bias={END: 100}, ignore_eos=True, max_tokens=2).tokens == (END, END)
    stopped = model.generate("xyz", logit_bias={A: 100}, stop="aa")
    assert (stopped.text, stopped.finish_reason) == ("", "stop")


def test_prompt_is_a_text_or_ids_or_a_list_of_either(model):
    ids, options = model.encode(prompt="xyz"), {"max_tokens": 5, "seed": 1}
    assert ids == [3 + byte for byte in b"xyz"]
    answers = [model.generate(ids, **options), *model.generate(["xyz", np.array(ids)], **options)]
    assert [each.tokens for each in answers] == [model.generate("xyz", **options).tokens] * 3


def test_chat_reads_what_encode_gives(model):
    assert model.can_chat is True
    answer = model.chat(messages=HELLO, max_tokens=5, seed=1)
    assert answer.tokens == model.generate(model.encode(HELLO), max_tokens=5, seed=1).tokens


def test_text_of_a_chat_keeps_the_markers_of_reasoning(model):
    # The bundle has a token for the marker, and its template writes reasoning between markers.
    (marker,) = model.encode("<think>")
    assert model.chat(HELLO, logit_bias={marker: 100}, max_tokens=1).text == "<think>"


def test_cached_tokens_are_counted_for_each_salt(model):
    counts = [model.generate([A] * 200, max_tokens=1, cache_salt=salt).cached_tokens for salt in ("a", "a", "b")]
    assert counts[0] == counts[2] == 0 < counts[1]


def test_streams_give_strings_and_a_completion(model):
    options = {"max_tokens": 3, "logit_bias": {A: 100}}
    with model.stream(prompt="xyz", **options) as stream:
        assert isinstance(stream, Stream) and stream.completion.finish_reason is None
        assert "".join(stream) == stream.completion.text == "aaa"
        assert stream.completion.finish_reason == "length"
    stream = model.stream_chat(messages=HELLO, **options)
    assert next(stream).startswith("a")
    stream.close()
    assert list(stream) == []


def test_encoder_gives_a_vector_or_rows(first):
    with Model(first / "encoder.precast") as encoder:
        vector, rows = encoder.embed(inputs="fox"), encoder.embed(["dog", encoder.encode("fox")])
        assert encoder.can_chat is False
    assert (vector.dtype, rows.dtype, rows.shape) == (np.float32, np.float32, (2, *vector.shape))
    assert rows[1].tolist() == vector.tolist() != rows[0].tolist()


def test_model_takes_every_setting(first):
    sizes = {"threads": 1, "max_context": 96, "kv_cache_tokens": 512, "max_batch_tokens": 32}
    bundle = str(first / "dense")
    model = Model(path=bundle, **sizes, cache_reuse=0, speculation=True, draft=bundle, mlock=True, device=None)
    assert model.context == 96
    assert model.describe() and all(isinstance(line, str) for line in model.describe())
    with pytest.raises(ContextLengthError) as caught:
        model.generate([A] * 100)
    assert (caught.value.prompt_tokens, caught.value.context) == (100, 96)
    model.close()
    with pytest.raises(GenerationError):
        model.generate("xyz")
    Model(bundle, threads=1, speculation=False, cache_reuse=64).close()


def test_compile_takes_every_keyword(first, tmp_path):
    keywords = {"quant": "none", "kv_dtype": "f32", "target": "native", "revision": None, "calibration": "none"}
    keywords |= {"lora": first / "adapter", "long_context": False, "dump_ir": tmp_path / "ir", "progress": True}
    inspect.signature(compile).bind("source", "output")
    bundle = compile(source=first / "checkpoint", output=str(tmp_path / "new.precast"), **keywords)
    assert bundle == tmp_path / "new.precast" and bundle.is_file()
    assert any((tmp_path / "ir").iterdir())
    with Model(bundle, threads=1) as model:
        assert model.chat(HELLO, max_tokens=2, logit_bias={A: 100}).text == "aa"


def test_invalid_input_raises_the_same_errors(first, model, tmp_path):
    kinds = (BundleError, CompileError, GenerationError, RequestError, SettingsError)
    assert all(issubclass(kind, PrecastError) for kind in kinds) and issubclass(ContextLengthError, RequestError)
    assert issubclass(RequestError, ValueError) and issubclass(SettingsError, ValueError)
    (damaged := tmp_path / "damaged.precast").write_bytes((first / "windowed.precast").read_bytes()[:20_000])
    with pytest.raises(BundleError):
        Model(damaged)
    with pytest.raises(SettingsError):
        Model(first / "dense", threads=-1)
    with pytest.raises(CompileError):
        compile(first / "checkpoint", tmp_path / "out", quant="nonsense")
    with pytest.raises(TypeError):
        model.generate("xyz", nonsense=1)
    with pytest.raises(RequestError) as caught:
        model.generate("xyz", temperature=-1)
    assert caught.value.field == "temperature"
