"""A program that was compiled with a released precast.h runs with today's library."""

from pathlib import Path

from precast.runtime import Model
from support.commands import output_of
from support.exports import exported

FIRST = Path(__file__).parent / "header-1"


def test_program_of_the_first_header_answers_as_python_does(tiny_bundle, tmp_path):
    folder = exported(tiny_bundle())
    linking = f"-L{folder}", "-lprecast", f"-Wl,-rpath,{folder}", "-pthread"
    output_of("cc", f"-I{FIRST}", FIRST / "contexts.c", *linking, "-o", tmp_path / "program")
    found = list(map(int, output_of(tmp_path / "program", folder / "weights.safetensors").split()))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tell me more."}]
    options = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.2, "presence_penalty": 0.3}
    with Model(tiny_bundle(), threads=1) as model:
        expected = model.chat(messages, seed=7, max_tokens=12, **options).tokens
    assert found[: len(expected)] == list(expected)
