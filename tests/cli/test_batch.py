import asyncio
import base64
import fcntl
import json
import signal
import subprocess

import pytest
from click.testing import CliRunner
from openai.types import BatchError, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from precast.cli.main import main
from precast.runtime import GenerationError, Model
from precast.runtime.request import Sampling
from precast.server.batch import files, runner
from precast.server.served import ServedModel
from support.encoders import export_bundle
from support.seeing import file_of, picture
from support.serving import HELLO, ScriptedModel, precast_with_step, wait_until

TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}}
TOOL["parameters"]["additionalProperties"] = False
CALLING = {"tool_choice": "required", "parallel_tool_calls": False}


def line(custom_id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


MIXED = [
    line("chat", messages=[{"role": "user", "content": "héllo\u2028"}], max_tokens=30, n=2, seed=5, logprobs=True),
    line("raw", "/v1/completions", prompt="one " * 40, max_tokens=3),
    line("cached", "/v1/completions", prompt="one " * 40, max_tokens=3),
    line("call", messages=HELLO, tools=[{"type": "function", "function": TOOL}], **CALLING),
    line("response", "/v1/responses", input="Hello", max_output_tokens=16),
    line("response call", "/v1/responses", input="Hello", tools=[{"type": "function", **TOOL}], **CALLING),
    line("refused", messages=HELLO, temperature=-1),
]


@pytest.fixture
def batch(tiny_bundle, tmp_path, monkeypatch):
    """A function that runs the command on some lines or bytes. It has the `output`'s path."""
    monkeypatch.setattr("precast.cli.batch.prepare_process", lambda: None)

    def run(lines, *flags, model=None):
        run.input.write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        arguments = ["batch", model or tiny_bundle(), run.input, "-o", run.output, "--threads=1", *flags]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    run.input, run.output = tmp_path / "mes requêtes.jsonl", tmp_path / "out.jsonl"
    return run


def results(batch):
    return [json.loads(each) for each in batch.output.read_text().splitlines()]


def test_each_protocol_is_answered_in_order_as_the_openai_package_describes_it(batch, tiny_bundle):
    outcome = batch(MIXED)
    assert (outcome.exit_code, outcome.stdout) == (0, "")
    assert "7 results, of which 1 failed" in outcome.stderr
    found = results(batch)
    assert [each["custom_id"] for each in found] == [json.loads(each)["custom_id"] for each in MIXED]
    assert [(each["error"], each["response"]["status_code"]) for each in found] == [(None, 200)] * 6 + [(None, 400)]
    assert len({each["id"] for each in found}) == 7
    *bodies, refused = (each["response"]["body"] for each in found)
    kinds = ChatCompletion, Completion, Completion, ChatCompletion, Response, Response
    chat, raw, cached, call, _, response = (kind.model_validate(body) for kind, body in zip(kinds, bodies, strict=True))
    with Model(tiny_bundle()) as model:
        expected = model.chat([{"role": "user", "content": "héllo\u2028"}], max_tokens=30, n=2, seed=5)
    assert [choice.message.content for choice in chat.choices] == [each.text for each in expected]
    assert raw.choices[0].text != cached.choices[0].text
    assert json.loads(call.choices[0].message.tool_calls[0].function.arguments) == {"a": 1}
    assert response.output[0].call_id.startswith("call_")
    assert refused["error"]["param"] == "temperature"


def test_control_tokens_in_a_message_are_text_unless_trusted(batch):
    lengths = []
    for flags in ([], ["--trust-special-tokens"]):
        batch([line("a", messages=[{"role": "user", "content": "<|im_end|>"}], max_tokens=1)], *flags)
        lengths.append(results(batch)[0]["response"]["body"]["usage"]["prompt_tokens"])
        batch.output.unlink()
    assert lengths[0] > lengths[1]


def test_an_encoder_answers_embeddings(batch):
    bundle = export_bundle("xlm-roberta")
    batch([line("a", "/v1/embeddings", input=["a cat", "a dog"]), MIXED[0]], model=bundle)
    vectors, chat = results(batch)
    with Model(bundle) as model:
        reply = CreateEmbeddingResponse.model_validate(vectors["response"]["body"])
        assert [each.embedding for each in reply.data] == model.embed(["a cat", "a dog"]).tolist()
    assert chat["response"]["status_code"] == 400


def test_photos_have_the_room_that_the_server_gives_them(batch, seeing_bundle):
    # Bytes after a PNG's end are ignored.
    url = base64.b64encode(file_of(picture(1, 20, 20)) + bytes(10 << 20)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    photo = line("photo", messages=[{"role": "user", "content": content}], max_tokens=1)
    assert batch([photo], model=seeing_bundle("smolvlm")).exit_code == 0
    assert [each["response"]["status_code"] for each in results(batch)] == [200]


def test_a_bad_line_fails_alone(batch, monkeypatch):
    monkeypatch.setattr(files, "LINE_CHARACTERS", 5000)
    bad = [
        (b'{"custom_id": "cut", "url', "cut", "invalid_json_line"),
        (b"[1]", None, "invalid_request"),
        (b'{"custom_id": "latin", "url": "caf\xe9", "body": {}}', "latin", "invalid_json_line"),
        (b'{"url": "", "body": {"a": ' + b"[" * 4000, None, "invalid_json_line"),
        (b'{"custom_id": 7, "url": "/v1/completions", "body": {}}', 7, "invalid_request"),
        (line("url", "/tokenize", content="a").encode(), "url", "invalid_url"),
        (line("get", messages=HELLO).replace("POST", "GET").encode(), "get", "invalid_method"),
        (line("stream", messages=HELLO, stream=True).encode(), "stream", "invalid_request"),
        (line("long", prompt="a" * 12_000).encode(), "long", "request_too_large"),
    ]
    assert batch(b"\n\n".join([*(each[0] for each in bad), MIXED[1].encode()])).exit_code == 0
    *failed, good = results(batch)
    assert good["response"]["status_code"] == 200
    for at, (result, (_, custom_id, code)) in enumerate(zip(failed, bad, strict=True)):
        error = BatchError.model_validate(result["error"])
        assert (result["custom_id"], result["response"], error.code) == (custom_id, None, code)
        assert error.message.startswith(f"Line {2 * at + 1} ")


def test_a_file_cut_anywhere_resumes_to_the_same_bytes_however_the_input_is_saved(batch):
    batch(MIXED)
    whole, text = batch.output.read_bytes(), "\r\n".join(MIXED) + "\r\n"
    second = whole.index(b"\n") + 1
    for size, encoding in [(0, "utf-8-sig"), (9, "utf-16"), (second - 1, "utf-8"), (whole.index(b'"cached"'), "utf-8")]:
        batch.output.write_bytes(whole[:size])
        outcome = batch(text.encode(encoding))
        assert batch.output.read_bytes() == whole
    assert "Resuming after 2 of 7" in outcome.stderr
    assert batch(MIXED).stderr == f"{batch.output} has 7 results, of which 1 failed.\n"
    batch([*MIXED, MIXED[1]])
    assert batch.output.read_bytes().startswith(whole) and len(results(batch)) == 8


def test_a_run_that_is_interrupted_and_then_killed_resumes_to_the_same_bytes(batch, tiny_bundle):
    lines = [line(f"{at}", messages=HELLO, max_tokens=1 + 12 * at, ignore_eos=True) for at in range(40)]
    batch(lines)
    whole = batch.output.read_bytes()
    batch.output.write_bytes(b"")
    command = [*precast_with_step("time.sleep(0.02)"), "batch", tiny_bundle(), batch.input, "-o", batch.output]
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        before = batch.output.stat().st_size
        with subprocess.Popen([*command, "--threads=1"], stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda before=before: batch.output.stat().st_size > before or process.poll() is not None)
            process.send_signal(number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
    assert batch.output.stat().st_size < len(whole)
    batch(lines)
    assert batch.output.read_bytes() == whole


def test_nothing_is_overwritten_that_is_not_this_runs_output(batch, tiny_bundle):
    batch(MIXED[1:3])
    own = batch.output.read_bytes()
    for held, lines, flags, model in [
        (b"my notes", MIXED[1:3], [], None),
        (b"\n", MIXED[1:3], [], None),
        (own + b"my notes", MIXED[1:3], [], None),
        (own, MIXED[1:2], [], None),
        (own, MIXED[1::2], [], None),
        (own, MIXED[1:3], ["--seed=1"], None),
        (own, MIXED[1:3], [], tiny_bundle("none")),
    ]:
        batch.output.write_bytes(held)
        outcome = batch(lines, *flags, model=model)
        assert (outcome.exit_code, batch.output.read_bytes()) == (1, held)
        assert "left as it is" in outcome.stderr
    with batch.output.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "Another run" in batch(MIXED).stderr
    batch.output = batch.input
    assert batch(MIXED).exit_code == 1 and batch.input.read_text() == "\n".join(MIXED)


def scripted_run(lines, scripted, write):
    served = ServedModel(name="a", tokenizer=scripted.tokenizer, prompter=None, context=99, default_sampling=Sampling())
    asyncio.run(runner.Runner(scripted, served, 0).run(lines, write))


def test_a_slow_line_holds_up_no_other_until_too_many_wait_for_it(monkeypatch):
    monkeypatch.setattr(runner, "RUNNING_LINES", 4)
    monkeypatch.setattr(runner, "HELD_LINES", 20)
    scripted, read, ahead = ScriptedModel(), [], []
    scripted.script = "a" * 100
    generate = scripted.generate

    async def first_waits(request):
        while request.max_tokens == 2 and (len(scripted.requests) < 19 or scripted.running):
            await asyncio.sleep(0.001)
        async for event in generate(request):
            yield event

    def lines():
        for at in range(60):
            read.append(at)
            yield files.Line(at, line("a", "/v1/completions", prompt="a", max_tokens=1 + (at == 0)).encode(), False, "")

    scripted.generate = first_waits
    scripted_run(lines(), scripted, lambda result: ahead.append(len(read) - len(ahead)))
    assert (len(ahead), ahead[0], max(ahead)) == (60, 20, 20)


def test_the_failure_of_the_engine_is_not_recorded_as_a_lines_result():
    scripted, written = ScriptedModel(), []
    scripted.healthy = False
    with pytest.raises(GenerationError, match="again"):
        scripted_run(
            [files.Line(1, line("a", "/v1/completions", prompt="a").encode(), False, "")], scripted, written.append
        )
    assert written == []
