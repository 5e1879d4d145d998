"""`pull`, and the names that cached bundles go by."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from precast.cli.main import main
from precast.cli.options import resolve_model
from precast.compiler import cache
from precast.runtime import Model
from precast.runtime.bundle.files import Contents
from support.adapters import write_tiny_adapter
from support.checkpoints import write_tiny_checkpoint
from support.commands import PRECAST, output_of, refusal, run
from support.encoders import EXPORTS
from support.hub import MODEL, serve_hub
from support.serving import serve_process


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads/hub"))


@pytest.fixture
def cached(tiny_bundle):
    """A function that puts a ready bundle into the cache, as a source's."""
    return lambda source, **options: cache.cached_bundle(
        source, lambda output: shutil.copytree(tiny_bundle(), output), **options
    )


def precast(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_pull_follows_the_hub_and_one_that_fails_leaves_the_old_bundle_in_use(tmp_path):
    served = write_tiny_checkpoint(tmp_path / "served")
    weights = (served / "model.safetensors").read_bytes()
    with serve_hub(served, tmp_path / "downloads") as hub:
        bundle = Path(output_of(*PRECAST, "pull", f"hf.co/{MODEL}", env=hub.env).strip())
        hub.requests.clear()
        again = run(*PRECAST, "pull", MODEL, env=hub.env)
        assert again.stderr == f"{MODEL} is up to date, as {bundle.name}\n"
        assert hub.requests and not any("/resolve/" in request for request in hub.requests)

        (served / "model.safetensors").write_bytes(weights[:-100])
        assert "model.safetensors" in refusal(*PRECAST, "pull", MODEL, env=hub.env)
        assert cache.Recipe(MODEL).find() == bundle

        (served / "model.safetensors").write_bytes(weights)
        (served / "chat_template.jinja").write_text("New: {{ messages[0].content }}")
        output_of(*PRECAST, "pull", MODEL, env=hub.env)
    assert cache.Recipe(MODEL).find() == bundle
    assert Contents(bundle).chat_template().startswith("New:")
    assert "Cannot download" in refusal(*PRECAST, "pull", MODEL, env=hub.env)
    assert "is a bundle already" in precast("pull", bundle.name).stderr


def test_estimate_of_a_model_that_has_changed_leaves_its_bundle_in_use(cached, tmp_path):
    served = write_tiny_checkpoint(tmp_path / "served")
    bundle = cached(MODEL, commit="a" * 40)
    with serve_hub(served, tmp_path / "downloads") as hub:
        output_of(*PRECAST, "inspect", MODEL, "--estimate", env=hub.env)
    assert cache.Recipe(MODEL).find() == bundle


def test_pull_of_an_adapter_that_is_refused_leaves_the_old_bundle_in_use(cached, tiny_checkpoint, tmp_path):
    (reference := tmp_path / "downloads/hub/models--example--tiny/refs/main").parent.mkdir(parents=True)
    reference.write_text("a" * 40)
    bundle = cached(tiny_checkpoint(), lora=MODEL)
    with serve_hub(write_tiny_adapter(tmp_path / "served", init_lora_weights="pissa"), tmp_path / "downloads") as hub:
        assert "pissa" in refusal(*PRECAST, "pull", tiny_checkpoint(), "--lora", MODEL, env=hub.env)
    assert cache.Recipe(tiny_checkpoint(), lora=MODEL).find() == bundle


def test_commands_take_a_cached_models_names(cached, tmp_path):
    bundle = cached(MODEL)
    for name in (MODEL, f"https://huggingface.co/{MODEL}", bundle.name, Contents(bundle).manifest.name):
        assert precast("inspect", name).stdout == precast("inspect", bundle).stdout != ""
    assert "logprobs match" in precast("check", MODEL).stdout
    assert precast("pack", MODEL, "-o", tmp_path / "a.precast").exit_code == 0
    assert Contents(tmp_path / "a.precast").manifest == Contents(bundle).manifest
    assert resolve_model(bundle.name) == resolve_model(f"hf.co/{MODEL}") == bundle
    with Model(f"https://huggingface.co/{MODEL}/tree/main") as model:
        assert model.can_chat
    assert "`precast list` has none" in precast("check", "example/other").stderr


def test_several_bundles_of_a_model_are_listed_and_removed_together(cached):
    first, second, other = cached(MODEL), cached(MODEL, quant="q4"), cached("example/other")
    around = cached(str(first))
    for command in (["inspect"], ["check"], ["pack", "-o", "unwritten"]):
        result = precast(*command, MODEL)
        assert result.exit_code == 1
        assert set(re.findall(r"^\S+-[0-9a-f]{10}", result.stderr, re.M)) == {first.name, second.name, around.name}
    assert "Several models are named" in precast("rm", Contents(first).manifest.name).stderr
    assert precast("rm", f"hf.co/{MODEL}", first.name).exit_code == 0
    assert [row.split()[0] for row in precast("list").stdout.splitlines()] == ["NAME", other.name]


def test_bash_completes_commands_and_cached_models(cached):
    bundle = cached(MODEL)
    script = """
        eval "$(_PRECAST_COMPLETE=bash_source "$0")"
        for line in "pu" "serve a exa" "check ti"; do
            COMP_WORDS=(precast $line) COMPREPLY=()
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _precast_completion "$0" 2>/dev/null
            echo "${COMPREPLY[@]}"
        done
    """
    offered = output_of("bash", "-c", script, Path(sys.executable).with_name("precast"))
    assert offered.splitlines() == ["pull", MODEL, bundle.name]


def test_encoder_passes_over_shared_flags_of_a_decoder_before_it_is_compiled(tiny_bundle, tmp_path):
    models = f"chat={tiny_bundle()}", f"vectors={EXPORTS / 'bert'}"
    with serve_process(tmp_path, *models, "--kv-dtype=f16") as server:
        assert server.post("/v1/embeddings", input="a")["model"] == "vectors"
    with serve_process(tmp_path, *models, "--kv-dtype=f16") as server:
        assert "Compiling" not in server.log.read_text()
    (config := tmp_path / "a.toml").write_text(f"[models.own]\nmodel = '{EXPORTS / 'roberta'}'\nkv-dtype = 'q8'")
    assert "has no KV cache" in precast("serve", models[0], "--config", config, "--port=0").stderr
