import concurrent.futures
import dataclasses
import gc
import json
import sys
import threading

import numpy as np
import pytest

import precast.runtime
from precast.compiler import compile
from precast.runtime import BundleError, ContextLengthError, GenerationError, Model, Options, RequestError
from precast.runtime.chat.prompts import Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.engine.engine import Engine
from precast.runtime.request import Sampling, TokenEvent
from support import templates
from support.checkpoints import write_tiny_checkpoint
from support.commands import output_of

FEW = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": 1}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tiny_bundle):
    with Model(tiny_bundle()) as model:
        yield model


def answer(completion):
    return dataclasses.replace(completion, cached_tokens=0)


def test_a_list_and_threads_give_what_each_prompt_gives_alone(model):
    prompts = ["one", "one and two", [5, 6, 7], np.array([5, 6])]
    alone = [answer(model.generate(prompt, **FEW)) for prompt in prompts]
    assert list(map(answer, model.generate(prompts, **FEW))) == alone
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: answer(model.generate(prompt, **FEW)), prompts)) == alone
    assert len(alone[0].tokens) == len(alone[0].logprobs) == 40
    assert model.generate([]) == []


def test_streams_join_to_the_whole(model):
    for stream, whole in [
        (model.stream("one", **FEW), model.generate("one", **FEW)),
        (model.stream_chat(HELLO, **FEW), model.chat(HELLO, **FEW)),
    ]:
        assert stream.completion.finish_reason is None
        assert "".join(stream) == whole.text
        assert answer(stream.completion) == answer(whole)


def test_a_chat_reads_its_template(model):
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert model.encode(HELLO) == model.encode(prompt)
    assert model.chat(HELLO, **FEW).logprobs == model.generate(prompt, **FEW).logprobs


@pytest.mark.parametrize(
    ("stop", "text", "reasoning", "content"),
    [
        (None, "<think>\nOne. Two.\n</think>\n\nThree. Four.", "One. Two.", "Three. Four."),
        (" Four", "<think>\nOne. Two.\n</think>\n\nThree.", "One. Two.", "Three."),
        (" Two", "<think>\nOne.", "One.", ""),
    ],
)
def test_text_is_all_that_was_written_and_its_parts_come_beside_it(model, monkeypatch, stop, text, reasoning, content):
    def say(engine, request, deliver):
        for token in model.encode("<think>\nOne. Two.\n</think>\n\nThree. Four."):
            deliver(TokenEvent(token=token))
        deliver(TokenEvent(token=0, finish="stop"))
        return lambda: None

    monkeypatch.setattr(Engine, "submit", say)
    monkeypatch.setattr(model, "_prompter", Prompter(ChatTemplate(templates.QWEN, {}), model._loaded.tokenizer))
    stream = model.stream_chat(HELLO, stop=stop)
    assert "".join(stream) == text
    for completion in (model.chat(HELLO, stop=stop), stream.completion):
        assert (completion.text, completion.reasoning, completion.content) == (text, reasoning, content)
    raw = model.generate("one", stop=stop)
    assert (raw.text, raw.reasoning, raw.content) == (text, "", text)


def test_an_answer_reports_the_seed_that_repeats_it(model):
    first, second = model.generate(["one", "one"], max_tokens=30, ignore_eos=True)
    assert first.tokens != second.tokens
    assert model.generate("one", max_tokens=30, ignore_eos=True, seed=second.seed).tokens == second.tokens


def test_a_stop_string_ends_the_text_before_it(model):
    letters = {**FEW, "logit_bias": dict.fromkeys(model.encode("vwxyz"), 100), "temperature": 3}
    whole = model.generate("one", **letters).text
    stop = whole[10:13]
    cut = model.generate("one", stop=stop, **letters)
    assert (cut.text, cut.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(model.stream("one", stop=[stop], **letters)) == cut.text


def test_a_checkpoints_stop_tokens_and_sampling_defaults_are_used(tmp_path):
    source = write_tiny_checkpoint(tmp_path / "source")
    settings = {"eos_token_id": [0, 100, 101], "do_sample": True, "top_k": 1}
    (source / "generation_config.json").write_text(json.dumps(settings))
    compile(source, tmp_path / "bundle")
    with Model(tmp_path / "bundle") as model:
        # The last is the one that the tokenizer names.
        for token in (0, 100, 101, 2):
            stopped = model.generate("one", logit_bias={token: 100})
            assert (stopped.text, stopped.tokens, stopped.finish_reason) == ("", (token,), "stop")
            assert model.generate("one", logit_bias={token: 100}, ignore_eos=True, max_tokens=3).tokens == (token,) * 3
        greedy = model.generate("one", **FEW, temperature=0).tokens
        assert model.generate("one", **FEW).tokens == greedy != model.generate("one", **FEW, top_k=0).tokens


def test_mistakes_are_refused_before_any_work(model, tmp_path):
    with pytest.raises(TypeError, match="temprature"):
        model.generate("one", temprature=0)
    with pytest.raises(RequestError, match="top_p"):
        model.stream("one", top_p=2)
    with pytest.raises(RequestError, match="empty"):
        model.generate(["one", ""])
    with pytest.raises(RequestError, match="chat"):
        model.generate(HELLO)
    with pytest.raises(ContextLengthError):
        model.stream([5] * model.context)
    with pytest.raises(BundleError):
        Model(tmp_path / "missing")


def test_a_model_stops_its_thread_when_closed_or_dropped(tiny_bundle):
    before = threading.active_count()
    with Model(tiny_bundle()) as model:
        assert threading.active_count() == before + 1
    with pytest.raises(GenerationError, match="closed"):
        model.generate("one")
    stream = Model(tiny_bundle()).stream("one", **FEW)
    gc.collect()
    assert "".join(stream)
    del stream
    assert threading.active_count() == before


def test_python_exits_cleanly_in_the_middle_of_an_answer_and_never_imports_tvm(tiny_bundle):
    script = (
        "import sys, precast.runtime; assert 'numpy' not in sys.modules;"
        "stream = precast.runtime.Model(sys.argv[1]).stream('one', ignore_eos=True); next(stream);"
        "print('tvm' in sys.modules)"
    )
    assert output_of(sys.executable, "-P", "-c", script, tiny_bundle()) == "False\n"


def test_every_export_exists_and_every_sampling_field_is_an_option():
    assert all(getattr(precast.runtime, name).__name__ == name for name in precast.runtime.__all__)
    assert {field.name for field in dataclasses.fields(Sampling)} <= Options.__optional_keys__
