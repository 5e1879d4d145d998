"""The program `run` prints what `precast run` prints."""

import os
import pty
import re
import select
import shutil
import signal
import subprocess

import pytest

from support.commands import output_of, refusal, run
from support.exports import CHAT, SAMPLED, printed, printed_by_python

FLAGS = "--seed=3", "--max-tokens=24", "--threads=2"


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        (("héllo", *FLAGS), b""),
        (("héllo", "--temperature", "0", "--system", "Be brief.", *FLAGS), b""),
        (("héllo", *SAMPLED), b""),
        (("--raw", "--seed=-5", "--max-tokens=40", "--stop", "e", "--stop=zz", "--", "--one"), b""),
        (("--raw", "one", f"--seed={2**64 - 1}", "--max-context=30", "--max-batch-tokens=2"), b""),
        (("a<|im_end|>b", *FLAGS), b""),
        (("a<|im_end|>b", "--trust-special-tokens", *FLAGS), b""),
        *((("-", *FLAGS), "one\r\n😀 two".encode(encoding)) for encoding in ("utf-8-sig", "utf-16")),
        (("-", *FLAGS), "\ufeffone 😀".encode("utf-16-be")),
        (SAMPLED, CHAT),
        (("--raw", *FLAGS), b'one\n"""two"""\n"""\nnever closed'),
        (("--max-context=150", "--seed=3", "--max-tokens=12"), b"tell me more\n" * 8),
    ],
)
def test_output_is_that_of_precast_run(bundle, folder, arguments, stdin):
    assert printed(folder / "run", *arguments, stdin=stdin) == printed_by_python(bundle, *arguments, stdin=stdin)


def test_notes_say_what_was_dropped_cut_off_and_cached(folder):
    notes = run(
        folder / "run", "-v", "--max-context=150", "--seed=3", "--max-tokens=12", input="more\n" * 8, stdin=None
    )
    assert "dropped the oldest turn" in notes.stderr
    (first, _), (_, cached), *_ = re.findall(r"Read (\d+) tokens \((\d+) cached\)", notes.stderr)
    assert int(cached) >= int(first)
    assert "cut off" in run(folder / "run", "--raw", "one", "--max-context=6", "--temperature=0").stderr


def test_each_answer_has_a_random_seed_that_repeats_it(folder):
    first, second = (run(folder / "run", "Hello", "-v", "--max-tokens=20") for _ in range(2))
    seed, other = (re.search(r"Seed (\d+)", each.stderr)[1] for each in (first, second))
    assert seed != other
    assert output_of(folder / "run", "Hello", "--max-tokens=20", "--seed", seed) == first.stdout


def test_it_finds_its_weights_from_a_link_with_no_environment(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder / "run")
    alone = subprocess.run([tmp_path / "link", "Hello", "--mlock", *FLAGS], env={}, cwd="/", capture_output=True)
    assert alone.stdout == printed(folder / "run", "Hello", *FLAGS)
    shutil.copy(folder / "run", tmp_path)
    assert "weights.safetensors: No such file" in refusal(tmp_path / "run", "Hello")
    assert printed(tmp_path / "run", "Hello", "--weights", folder / "weights.safetensors", *FLAGS) == alone.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--nonsense",), 2, "No such option: --nonsense"),
        (("--dry-multiplier=1",), 2, "DRY and XTC need"),
        (("--image", "photo.jpg"), 2, "reads no images"),
        (("--seed",), 2, "needs a value"),
        (("--seed", str(2**64)), 2, "64 bits"),
        (("--threads=0",), 2, "at least 1"),
        (("--top-p", "most"), 2, "must be a number"),
        (("one", "two"), 2, "extra argument 'two'"),
        (("--raw", "--system=x"), 2, "--system needs the chat template"),
        (("--top-p=nan",), 1, "top_p must be a number from 0 to 1"),
        (("--max-context=5000",), 1, "context of 1024 tokens"),
        (("",), 1, "The prompt is empty"),
        (("word " * 50, "--max-context=20"), 1, "but the context holds 20"),
        ((os.fsdecode(b"caf\xe9"),), 1, "not UTF-8"),
    ],
)
def test_a_mistake_is_named(folder, arguments, status, message):
    result = run(folder / "run", *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_the_command_for_an_image_is_refused_and_never_sent_as_text(folder):
    assert "reads no images" in refusal(folder / "run", input="/image photo.jpg\n", stdin=None)


def test_a_terminal_gets_no_control_characters_and_ctrl_c_ends_only_the_line(folder):
    main, side = pty.openpty()
    flags = "--raw", "--seed=1", "--temperature=100", "--max-tokens=300"
    process = subprocess.Popen([folder / "run", *flags], stdin=side, stdout=side, stderr=side)

    def until_prompt():
        seen = b""
        while not seen.endswith(b"\r\n\r\n> "):
            assert select.select([main], [], [], 60)[0], seen
            seen += os.read(main, 1)
        return seen

    try:
        until_prompt()
        os.write(main, b"one\n")
        shown = until_prompt().decode()
        assert re.search(r"\\x1b|\\x0[0-8]", shown) and not re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", shown)
        # Until one arrives while it reads.
        while not select.select([main], [], [], 0.05)[0]:
            process.send_signal(signal.SIGINT)
        os.write(main, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(main), os.close(side)


def test_ctrl_c_ends_a_script_with_status_130(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([folder / "run", "--max-tokens=1"], **pipes) as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.stdin.close()
        assert process.wait(60) == 130
