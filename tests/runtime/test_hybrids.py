"""Compiled models with recurrent layers, through the Python interface and the commands."""

import json
import re

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from precast.cli.main import main
from precast.runtime import Model
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.comparison import compare
from support.fake_model import change_decoder, tokens_from
from support.reference import PROSE

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}


@pytest.fixture(scope="module")
def hybrid(family_bundle):
    return family_bundle("tiny-qwen3.5")


@pytest.mark.parametrize("name", ["tiny-qwen3.5", "tiny-ling3"])
def test_a_second_turn_that_edits_the_end_of_the_first_resumes_from_a_checkpoint(family_bundle, name):
    prompt = tokens_from(0, 100, 300)
    with Model(family_bundle(name), threads=2) as model:
        chat = (*prompt, *model.generate(prompt, max_tokens=50, **GREEDY).tokens)
        edited = (*chat[:140], (chat[140] + 1) % 300, *tokens_from(1, 30, 300))
        warm, cold = (model.generate(edited, max_tokens=20, cache_salt=salt, **GREEDY) for salt in ("", "cold"))
    assert (warm.cached_tokens, cold.cached_tokens) == (128, 0)
    assert (warm.tokens, warm.logprobs) == (cold.tokens, cold.logprobs)


def test_start_up_gives_the_slots_and_says_what_is_off(hybrid, tiny_bundle):
    with Model(hybrid, threads=1, kv_cache_tokens=8192, cache_reuse=32, draft=tiny_bundle()) as model:
        said = "\n".join(model.describe())
    assert "144 recurrent states: at most 128 running and 16 kept as checkpoints" in said
    assert re.search("speculation by (?!prompt).*cannot shift", said, re.DOTALL)


def test_a_hybrid_does_not_draft_and_start_up_says_so(hybrid, tiny_bundle):
    with Model(tiny_bundle(), threads=1, draft=hybrid) as model:
        assert re.search("by prompt lookup.*by tiny are off: its recurrent", "".join(model.describe()))


def test_the_commands_describe_check_and_profile_a_hybrid(hybrid):
    def output(*arguments):
        result = CliRunner().invoke(main, [*arguments, str(hybrid)])
        assert result.exit_code == 0, result.output
        return result.stdout

    state_bytes = Bundle.open(hybrid).manifest.decoder.cache_groups[-1].page_bytes
    assert f"f32, 2 recurrent layers, {state_bytes:,} bytes a sequence" in output("inspect")
    assert "to the bit" in output("check")
    profiles = json.loads(output("bench", "--workload=decode", "--profile", "--json", "--threads=1"))["profiles"]
    assert [profile["phase"] for profile in profiles] == ["prefill", "decode"]


def test_a_token_reads_a_share_of_the_experts_but_the_matrix_of_every_head(family_bundle):
    manifest = Bundle.open(family_bundle("tiny-ling3")).manifest
    stacks = [tensor for tensor in manifest.tensors if len(tensor.shape) == 3]
    # There are 6 heads, and a token chooses 3 of 12 experts.
    assert {(tensor.shape[0], manifest.share_read(tensor)) for tensor in stacks} == {(6, 1), (12, 3 / 12)}


def test_the_probe_carries_the_state_from_step_to_step(hybrid):
    probe = Bundle.open(hybrid).manifest.probe
    with Model(hybrid, threads=1) as model:
        scored = model.generate(probe.tokens, max_tokens=0, score_prompt=True)
    assert tuple(logprob.value for logprob in scored.prompt_logprobs) == probe.logprobs


def test_a_comparison_carries_the_state_from_step_to_step_but_not_to_the_next_window(hybrid, monkeypatch):
    monkeypatch.setattr("precast.runtime.engine.comparison.WINDOW", 100)
    whole, cut = Bundle.open(hybrid), Bundle.open(hybrid)
    change_decoder(cut, limits=replace(cut.manifest.decoder.limits, step_tokens=40))
    comparison = compare(whole, cut, PROSE.read_text()[:400], threads=1)
    assert comparison.tokens > 200
    assert comparison.kl == comparison.logprob_error == 0
