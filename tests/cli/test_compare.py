import json

import numpy as np
import pytest
from click.testing import CliRunner

from precast.cli.main import main
from precast.runtime import Model

TEXT = "The café is open, and so is the door.\nCome in."


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)])


def distributions(bundle, text):
    """Every logprob after each position, by another way than the command's: one forced token at a time."""
    with Model(bundle) as model:
        tokens = model.encode(text)
        prefixes = [tokens[:end] for end in range(1, len(tokens))]
        forced = [model.generate(prefixes, max_tokens=1, logprobs=0, logit_bias={token: 100}) for token in range(301)]
    logprobs = np.array([[completion.logprobs[0].value for completion in row] for row in forced]).T
    return tokens, logprobs - np.log(np.exp(logprobs).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_figures_match_their_definitions(tiny_bundle, tmp_path, encoding):
    bundles = tiny_bundle(), tiny_bundle(quant="q4", kv_dtype="q8")
    file = tmp_path / "my text.txt"
    file.write_bytes(TEXT[-16:].replace("\n", "\r\n").encode(encoding))
    figures = json.loads(compare(*bundles, "--text", file, "--json").stdout)
    (tokens, first), (_, second) = (distributions(bundle, TEXT[-16:]) for bundle in bundles)
    own = [logprobs[range(len(tokens) - 1), tokens[1:]] for logprobs in (first, second)]
    assert figures["tokens"] == len(tokens) - 1
    assert figures["kl"] == pytest.approx((np.exp(first) * (first - second)).sum(axis=1).mean(), rel=1e-3)
    assert figures["top_1_agreement"] == (first.argmax(axis=1) == second.argmax(axis=1)).mean()
    assert figures["logprob_error"] == pytest.approx(np.abs(own[0] - own[1]).mean(), rel=1e-3)
    assert figures["perplexities"] == pytest.approx([np.exp(-logprobs.mean()) for logprobs in own], rel=1e-3)


def test_a_model_equals_itself_on_a_text_longer_than_its_context(tiny_bundle):
    table = dict(line.split("  ", 1) for line in compare(tiny_bundle(), tiny_bundle()).stdout.splitlines())
    assert int(table["Tokens"].replace(",", "")) > 2 * 1024
    assert table["KL divergence"].split()[0] == "0.00000"
    assert table["Top-1 agreement"].strip() == "100.0%"


@pytest.mark.parametrize(("contents", "message"), [(b"", "too short"), ("café".encode("latin-1"), "not UTF-8")])
def test_a_bad_text_is_refused(tiny_bundle, tmp_path, contents, message):
    (tmp_path / "text").write_bytes(contents)
    result = compare(tiny_bundle(), tiny_bundle(), "--text", tmp_path / "text")
    assert result.exit_code == 1
    assert message in result.stderr


def test_models_with_different_tokenizers_are_refused(tiny_bundle):
    assert "different tokenizers" in compare(tiny_bundle(), tiny_bundle(vocab_size=280)).stderr
