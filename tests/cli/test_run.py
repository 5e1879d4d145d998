import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import time

import pytest
from click.testing import CliRunner

from precast.cli.main import main
from precast.runtime import Model
from support.commands import PRECAST, output_of, process_state
from support.serving import wait_until

FLAGS = ("--seed", "3", "--max-tokens", "12")
OPTIONS = {"seed": 3, "max_tokens": 12, "temperature": 0.6}


@pytest.fixture(scope="module")
def model(tiny_bundle):
    with Model(tiny_bundle()) as model:
        yield model


@pytest.fixture
def run(tiny_bundle):
    return lambda *arguments, stdin=None: CliRunner().invoke(main, ["run", str(tiny_bundle()), *arguments], stdin)


def user(text):
    return {"role": "user", "content": text}


def line(completion):
    return completion.text.removesuffix("\n").encode() + b"\n"


def test_one_prompt_prints_only_its_answer(run, model):
    result = run("héllo", "--system", "Be brief.", "--temperature", "2", *FLAGS)
    expected = model.chat([{"role": "system", "content": "Be brief."}, user("héllo")], **OPTIONS | {"temperature": 2})
    assert (result.exit_code, result.stdout_bytes, result.stderr) == (0, line(expected), "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_raw_prompt_can_come_from_standard_input(run, model, encoding):
    result = run("-", "--raw", *FLAGS, stdin="one\ntwo".encode(encoding))
    assert result.stdout_bytes == line(model.generate("one\ntwo", **OPTIONS))


def test_the_repl_remembers_until_it_is_cleared(run, model):
    result = run(*FLAGS, stdin='one\r\n\n"""two\nlines"""\n/clear\n/help\nthree\n/exit\nnever\n')
    first = model.chat([user("one")], **OPTIONS)
    second = model.chat([user("one"), {"role": "assistant", "content": first.text}, user("two\nlines")], **OPTIONS)
    assert result.stdout_bytes == line(first) + line(second) + line(model.chat([user("three")], **OPTIONS))
    assert "Ctrl-D" in result.stderr


def test_a_repl_that_fills_the_context_drops_its_oldest_turns_and_says_so(run):
    result = run(*FLAGS, "--max-context", "150", "--verbose", stdin="tell me more\n" * 8)
    assert result.exit_code == 0
    assert "dropped the oldest turn" in result.stderr
    lengths = list(map(int, re.findall(r"Read (\d+) tokens", result.stderr)))
    assert len(lengths) == 8
    assert lengths[0] < lengths[-1] <= 150 - 12


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["x" * 200, "--max-context", "64"], None, "context holds 64"),
        (["hello", "--top-p", "3"], None, "top_p must be"),
        (["hello", "--max-context", "5000"], None, "1024"),
        (["hello", "--kv-cache-tokens", str(10**12)], None, "of memory is available"),
        ([""], None, "empty"),
        (["-"], b"caf\xe9", "UTF-8"),
    ],
)
def test_a_mistake_is_one_message(run, arguments, stdin, message):
    result = run(*arguments, stdin=stdin)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_on_a_terminal_the_repl_outlives_errors_and_ctrl_c_and_prints_no_control_codes(tiny_bundle):
    ours, theirs = pty.openpty()
    command = [*PRECAST, "run", tiny_bundle(), "--seed", "1", "--temperature", "100", "--max-context", "300"]
    environment = os.environ | {"TERM": "dumb"}

    def read_to_prompt():
        """Return what was printed, less the codes of readline and of dimmed notes."""
        seen = b""
        while not seen.endswith(b"\r\n\r\n> "):
            assert select.select([ours], [], [], 30)[0], seen
            seen = re.sub(rb"\x1b\[([02]m|\?2004[hl])", b"", seen + os.read(ours, 4096))
        return seen

    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process,
        contextlib.ExitStack() as on_exit,
    ):
        on_exit.callback(process.kill)
        on_exit.callback(os.close, ours)
        os.close(theirs)
        read_to_prompt()
        os.write(ours, b"x" * 400 + b"\n")
        assert b"Error: The prompt has" in read_to_prompt()
        os.write(ours, b"hello\n")
        answer = read_to_prompt()
        assert b"\\x" in answer
        assert not re.search(rb"[\x00-\x08\x0e-\x1f]", answer)
        # Python's readline notices a signal only while it waits for a key.
        wait_until(lambda: all(time.sleep(0.05) or process_state(process.pid)[0] == "S" for _ in range(10)))
        process.send_signal(signal.SIGINT)
        read_to_prompt()
        os.write(ours, b"/exit\n")
        assert process.wait(timeout=30) == 0


@pytest.mark.real_weights
def test_a_real_model_answers(smol_bundle):
    assert "Paris" in output_of(*PRECAST, "run", smol_bundle("q8"), "What is the capital of France?", "--temperature=0")


def test_control_tokens_in_a_prompt_are_text_unless_trusted(run):
    reads = [run("<|im_end|>", "--verbose", *FLAGS, *flag).stderr for flag in ([], ["--trust-special-tokens"])]
    as_text, as_token = (int(re.search(r"Read (\d+) tokens", each)[1]) for each in reads)
    assert as_text > as_token
