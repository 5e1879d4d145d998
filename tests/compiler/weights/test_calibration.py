import json
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.formats import Q4, Packing
from precast.compiler.weights.calibration import MAX_TOKENS, calibration_tokens, measure_importance
from precast.compiler.weights.planning import encode_tensors, plan_tensors
from precast.models.config import ConfigFields
from precast.models.families import define
from precast.models.families.llama import Llama
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError
from support.checkpoints import tiny_tokenizer
from support.decoding import decode_matrix
from support.reference import TINY_FAMILIES

TOKENIZER = json.dumps(tiny_tokenizer(331))
TEXT = "Le café est fermé.\nThe shop is shut until the morning.\n" * 3


def test_importance_is_the_mean_squared_input_of_each_column(tiny_checkpoint):
    checkpoint = open_checkpoint(tiny_checkpoint())
    tokens = np.random.default_rng(0).integers(0, 331, 700)
    measured = dict(measure_importance(define(checkpoint.config), checkpoint, tokens.tolist()))
    assert measured.keys() == {name for name in checkpoint.tensors if name.endswith("_proj.weight")}

    x = checkpoint.read("model.embed_tokens.weight").astype(float)[tokens]
    weights = checkpoint.read("model.layers.0.input_layernorm.weight").astype(float)
    squares = ((x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * weights) ** 2).mean(0)
    np.testing.assert_allclose(measured["model.layers.0.self_attn.k_proj.weight"], squares / squares.max(), rtol=1e-5)


def test_each_expert_is_weighed_by_the_tokens_that_chose_it(tiny_checkpoint):
    # With no attention, the router reads the normalized embedding.
    checkpoint = open_checkpoint(tiny_checkpoint(model_type="mixtral", test_gains={"o_proj.weight": 0}))
    tokens = np.random.default_rng(0).integers(0, 331, 100)
    measured = dict(measure_importance(define(checkpoint.config), checkpoint, tokens.tolist()))

    def read(name):
        return checkpoint.read(f"model.{name}.weight").astype(float)

    x, mixture = read("embed_tokens")[tokens], "layers.0.block_sparse_moe"
    x = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * read("layers.0.post_attention_layernorm")
    choices = np.argsort(-x @ read(f"{mixture}.gate").T)[:, :2]
    inputs = {"w1": [x[(choices == expert).any(1)] for expert in range(5)], "w2": []}
    for expert, rows in enumerate(inputs["w1"]):
        gate, up = (rows @ read(f"{mixture}.experts.{expert}.{name}").T for name in ("w1", "w3"))
        inputs["w2"].append(gate / (1 + np.exp(-gate)) * up)
    for name, by_expert in inputs.items():
        squares = np.array([(rows**2).sum(0) for rows in by_expert])
        squares += 16 * squares.sum(0) / choices.size
        found = measured[f"model.{mixture}.experts.*.{name}.weight"]
        np.testing.assert_allclose(found, squares / squares.max(1, keepdims=True), rtol=1e-4)


def test_layer_that_shares_a_cache_is_measured_on_the_keys_and_values_of_the_other(tiny_checkpoint):
    # The first block adds nothing, so the second can make the first one's keys and values from the same weights.
    gains = {"0.self_attn.o_proj.weight": 0, "0.mlp.down_proj.weight": 0}
    checkpoint, tokens = open_checkpoint(tiny_checkpoint(test_gains=gains)), list(range(331)) * 2
    read, copied = (
        checkpoint.read,
        ("1.input_layernorm.weight", "1.self_attn.k_proj.weight", "1.self_attn.v_proj.weight"),
    )
    checkpoint.read = lambda name, *rows: read(name.replace(".1.", ".0.") if name.endswith(copied) else name, *rows)

    class Sharing(Llama):
        def attention_config(self, layer):
            return replace(super().attention_config(layer), kv_layer=0 if layer else None)

    plain, sharing = (
        dict(measure_importance(family(ConfigFields(checkpoint.config)).decoder(), checkpoint, tokens))
        for family in (Llama, Sharing)
    )
    assert plain["model.layers.1.self_attn.o_proj.weight"].min() > 0
    for name, importance in sharing.items():
        np.testing.assert_array_equal(importance, plain[name], name)


@pytest.mark.parametrize("name", ["tiny-gemma3", "tiny-phi3"])
def test_calibrated_weights_of_other_layouts_decode_to_the_checkpoints(tiny_checkpoint, name):
    checkpoint = open_checkpoint(tiny_checkpoint(**TINY_FAMILIES[name]))
    model = define(checkpoint.config)
    tensors = plan_tensors(model, checkpoint, "q4")
    plain, calibrated = (
        np.concatenate(list(encode_tensors(model, checkpoint, tensors, text))) for text in (None, range(90))
    )
    for tensor, end in zip(tensors, accumulate(tensor.size for tensor in tensors), strict=True):
        if tensor.format == Q4:
            stored, _, rows = tensor.name.partition("[")
            first = int(rows.partition(":")[0] or 0)
            expected = checkpoint.read("language_model." * (name == "tiny-gemma3") + stored).astype(float)
            packed = calibrated[end - tensor.size : end]
            error = decode_matrix(packed, Packing(Q4, *tensor.shape)) - expected[first : first + tensor.shape[0]]
            # Sixteen levels over a normal distribution leave an error of about 8%.
            assert error.std() < 0.1 * expected.std()
            assert not np.array_equal(packed, plain[end - tensor.size : end])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    file = tmp_path / "mes données.txt"
    file.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert calibration_tokens(TOKENIZER, file) == Tokenizer(TOKENIZER).encode(TEXT)


def test_a_long_file_is_sampled_from_end_to_end(tmp_path):
    file = tmp_path / "long.txt"
    file.write_text("".join(letter * 50_000 for letter in "BCDEFGHJ"))
    tokens = calibration_tokens(TOKENIZER, file)
    assert len(tokens) == MAX_TOKENS
    assert set(Tokenizer(TOKENIZER).decode(tokens)) == set("BCDEFGHJ")


@pytest.mark.parametrize(("data", "cause"), [(b"Hi", "has 2 tokens"), (TEXT.encode("latin-1"), "is not UTF-8 text")])
def test_unusable_text_is_refused(tmp_path, data, cause):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(CompileError, match=cause):
        calibration_tokens(TOKENIZER, tmp_path / "text")
