"""Flags from variables and from a file, and what `serve` refuses of a list of models."""

import math
import shutil

import pytest
from click.testing import CliRunner

from precast.cli import serve
from precast.cli.main import main
from precast.server.startup import read_duration
from support.encoders import export_bundle
from support.serving import serve_process


def parsed(*arguments):
    return serve.command.make_context("serve", list(arguments)).params


def test_flag_beats_variable_which_beats_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "a.toml").write_text(
        'port = 1\nmax-queue = 1\ntop_k = 1\nspeculation = false\nmlock = true\nprompt-cache = "pages"'
    )
    variables = {"CONFIG": config, "PORT": 2, "MAX_QUEUE": 2, "ALLOW_HOST": "a,b", "MODELS": "my model, b=c"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PRECAST_{name}", str(value))
    expected = {"port": 3, "max_queue": 2, "top_k": 1, "speculation": False, "mlock": True, "allow_host": ("a", "b")}
    expected |= {"models": ("my model", "b=c"), "prompt_cache": tmp_path / "pages"}
    assert {name: value for name, value in parsed("--port=3").items() if name in expected} == expected


def test_path_in_a_file_starts_from_its_folder_and_a_hub_id_stays(tmp_path):
    (tmp_path / "sql").mkdir()
    (config := tmp_path / "a.toml").write_text('adapter = ["a=sql", "b=org/name"]')
    assert parsed(f"--config={config}")["adapters"] == {"a": str(tmp_path / "sql"), "b": "org/name"}


def test_port_that_kubernetes_sets_is_passed_over(monkeypatch):
    monkeypatch.setenv("PRECAST_PORT", "tcp://10.0.0.1:80")
    assert parsed()["port"] == 8080


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("1.5", 1.5), ("250ms", 0.25), ("1h30m", 5400), ("-1", math.inf), ("-5m", math.inf)]
)
def test_duration(text, seconds):
    assert read_duration(text) == seconds


@pytest.mark.parametrize(
    ("arguments", "config", "env", "named"),
    [
        ([], "", {}, "no cached one"),
        (["a", "b", "--alias=c"], "", {}, "NAME=MODEL"),
        (["a", "b", "--adapter=c=d"], "", {}, "belong to one model"),
        (["a=", "b"], "", {}, "'a=' is neither"),
        (["x=a", "b", "--replicas=2"], "", {}, "several: x, b"),
        (["a", "--replicas=2", "--keep-alive=5m"], "", {}, "--keep-alive"),
        (["a", "--keep-alive=soon"], "", {}, "not a duration"),
        (["a", "--top-p=2"], "", {}, "top_p must be"),
        (["a"], "", {"PRECAST_THREADS": "many"}, "PRECAST_THREADS"),
        ([], "port = ", {}, "not valid TOML"),
        ([], "threads = 1.5", {}, "threads in the --config file"),
        ([], "threads = [1]", {}, "threads must be"),
        ([], "max-contxt = 1", {}, "Did you mean 'max-context'"),
        ([], 'models = ["a"]', {}, "a table of its own"),
        ([], "[models.a]", {}, "needs model"),
        ([], '[models.a]\nmodel = "a"\nport = 1', {}, "cannot have the key 'port'"),
        ([], '[models.a]\nmodel = "a"\nquant = "q3"', {}, "quant in [models.a]"),
    ],
)
def test_mistake_is_refused_by_name(tmp_path, monkeypatch, arguments, config, env, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text(config)
    env = env | {"PRECAST_CACHE": str(tmp_path)}
    result = CliRunner().invoke(main, ["serve", "--port=0", "--config=a.toml", *arguments], env=env)
    assert result.exit_code and named in result.stderr


def test_two_models_of_one_name_are_refused(tiny_bundle):
    result = CliRunner().invoke(main, ["serve", "--port=0", str(tiny_bundle()), str(tiny_bundle())])
    assert "Two models are named 'tiny'" in result.stderr


def test_file_gives_each_model_its_flags(tiny_bundle, tmp_path):
    shutil.copytree(tiny_bundle(), tmp_path / "mö del")
    text = f"""
        log-level = "warning"
        temperature = 0
        kv-cache-tokens = 512
        [models.greedy]
        model = "mö del"
        [models."wild.1"]
        model = "mö del"
        temperature = 5.0
        max-context = 64
        [models.vectors]
        model = "{export_bundle("xlm-roberta")}"
    """
    (config := tmp_path / "precast.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with serve_process(tmp_path, f"--config={config}", "--max-context=300", "--threads=1") as server:

        def answer(model, **fields):
            return server.post("/v1/completions", model=model, prompt="a", seed=1, **fields)["choices"][0]["text"]

        contexts = {card.id: card.max_model_len for card in server.openai.models.list()}
        assert contexts.pop("vectors") < 300 and contexts == {"greedy": 300, "wild.1": 64}
        assert answer("greedy") == answer("wild.1", temperature=0) != answer("wild.1")
        assert answer("wild.1") == answer("greedy", temperature=5)
        assert server.post("/v1/embeddings", input="a")["model"] == "vectors"
        assert "POST" not in server.log.read_text()
