"""Scripts written against the released command line."""

import json
import re

import pytest

from precast.runtime import Model
from released.driving import attempt, facts, precast, recorded, serving

COMMANDS = recorded("commands")
REPORTS = recorded("reports")


@pytest.mark.parametrize("name", COMMANDS)
def test_command_takes_every_flag_that_it_took(name):
    """An unknown flag is an error even beside --help."""
    command = COMMANDS[name]
    words = re.findall(r"[\w.-]+", precast(*command["arguments"], "--help"))
    assert set(command["choices"]) <= set(words)


@pytest.mark.parametrize("name", REPORTS)
def test_json_report_has_every_field_that_it_had(releases, name, monkeypatch):
    monkeypatch.chdir((releases / name).parent)
    report = REPORTS[name]
    assert sorted(set(report["fields"]) - set(facts(json.loads(precast(*report["arguments"]))))) == []


def test_version_default_address_and_statuses(first):
    assert re.fullmatch(r"precast \d\S+\n", precast("--version"))
    assert {"127.0.0.1", "8080"} <= set(re.findall(r"[\d.]+", precast("serve", "--help")))
    assert attempt("run", "--nonsense").returncode == 2
    refused = attempt("check", first / "dense", env={"PRECAST_VARIANT": "nonsense"})
    assert refused.returncode == 1 and "PRECAST_VARIANT" in refused.stderr


def test_run_answers_as_python_does(first):
    options = {"max_tokens": 12, "stop": "never", "seed": 5, "temperature": 0.8, "top_k": 40, "top_p": 0.9}
    options |= {"min_p": 0.01, "typical_p": 0.95, "repetition_penalty": 1.1, "presence_penalty": 0.1}
    options |= {"frequency_penalty": 0.1, "dry_multiplier": 0.5, "xtc_probability": 0.2}
    settings = {"threads": 1, "max_context": 96, "kv_cache_tokens": 512, "max_batch_tokens": 32, "cache_reuse": 0}
    with Model(first / "dense", **settings) as model:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
        expected = model.chat(messages, **options).text
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (options | settings).items()]
    printed = precast(
        "run", first / "dense", "-", "--system=Be brief.", "-v", "--no-speculation", *flags, input="Hello"
    )
    assert printed.split() == expected.split() != []


def test_source_is_compiled_into_the_cache_and_removed_from_it(first, tmp_path):
    source, env = first / "checkpoint", {"PRECAST_CACHE": str(tmp_path / "cache")}
    (text := tmp_path / "text.txt").write_text("The river runs past the café. " * 40, encoding="utf-16")
    flags = ["--quant=q4", f"--calibration={text}", "--kv-dtype=bf16", "--max-tokens=2", "--threads=1"]
    precast("run", source, "Hello", *flags, env=env)
    assert any((tmp_path / "cache").rglob("manifest.json"))
    (row,) = (line for line in precast("cache", "list", env=env).splitlines() if str(source) in line)
    assert {"q4", "bf16"} <= set(row.split())
    precast("cache", "remove", source, env=env)
    assert not any((tmp_path / "cache").rglob("manifest.json"))


def test_packed_folder_is_inspected_and_checked(first, tmp_path):
    packed = tmp_path / "dense.precast"
    assert precast("pack", first / "dense", "-o", packed) == f"{packed}\n"
    assert "q4" in precast("inspect", packed)
    assert "avx2" in precast("check", packed, env={"PRECAST_VARIANT": "avx2"})


def test_bench_reports_beside_another_server_whose_key_is_in_a_variable(first):
    with serving(first / "dense", "--api-key=secret") as other:
        assert other.get("/v1/models").status_code == 401
        flags = ["-w", "decode", "--rounds=1", "--threads=1", f"--against={other.base_url}", "--json"]
        report = json.loads(precast("bench", first / "dense", *flags, env={"PRECAST_AGAINST_KEY": "secret"}))
    assert report.keys() >= {
        *("model", "quantization", "kv_dtype", "variant", "threads", "processor", "against", "warnings"),
        *("peak_memory_bytes", "weight_bytes", "cache_bytes", "bandwidth_bytes_per_second", "bandwidth_share"),
    }
    for figure in (report["figures"]["decode"], report["figures"]["first_token"]):
        assert figure["label"] and figure["unit"] and figure["ratio"] > 0
        assert all(figure[side]["rounds"] == [figure[side]["median"]] for side in ("ours", "theirs"))
