"""How Qwen4 reads its config, and how its table of n-grams stays out of memory."""

import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.weights import calibration
from precast.compiler.weights.leftovers import describe_leftovers
from precast.compiler.weights.planning import plan_tensors
from precast.models.config import ConfigError
from precast.models.families import define, survey
from precast.models.ops import Weight
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.cache.sizing import fit
from precast.runtime.errors import CompileError
from precast.runtime.settings import EngineSettings
from support.checkpoints import tiny_config
from support.families import CASES

NAME = "tiny-qwen4-moe"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hc_count", 1),
        ("output_gate_type", "tanh"),
        ("layer_types", ["linear_attention", "sliding_attention", "full_attention"]),
        ("indexer_kv_heads", 2),
        ("indexer_compress_ratio", 3),
        ("indexer_head_dim", 8),
        ("indexer_budget", 30),
        ("indexer_budget", 8192),
        ("ple_layer_ids", [2]),
        ("ple_layer_ids", [0]),
        ("ple_embed_dim", 64),
        ("ngram_size", 1),
        ("ngram_vocab_size_base", 2**30),
        ("eos_token_id", 331),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(field, value):
    with pytest.raises(ConfigError, match=re.escape(f"{field} is {value!r}")):
        define(tiny_config(model_type="qwen4_exp_text", **{field: value}))


def test_default_table_takes_38_gib_in_bfloat16():
    fields = {"hidden_size": 1024, "ple_layer_ids": [1]} | dict.fromkeys(("ple_embed_dim", "heads_per_ngram"))
    config = tiny_config(model_type="qwen4_moe_text", ngram_vocab_size_base=None, **fields)
    (table,) = (weight for weight in define(config).parts(Weight) if weight.role == "table")
    assert round(2 * np.prod(table.shape) / 2**30) == 38


def test_checkpoint_is_read_whole_and_its_hash_must_be_the_configs(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint(**CASES[NAME].config), tmp_path / "model")
    checkpoint = open_checkpoint(folder)
    assert not survey(checkpoint.config).unread_fields
    assert not [note for note in describe_leftovers(checkpoint.config, checkpoint) if "no place" in note]
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["seed"] = 7
    with pytest.raises(CompileError, match="layer_multipliers differs from what the config gives"):
        list(describe_leftovers(config, checkpoint))
    config["text_config"]["ngram_vocab_size_base"] = 50
    with pytest.raises(CompileError, match=r"no tensor .*ngram_embedding\.shard_3\.weight"):
        plan_tensors(define(config), checkpoint, "none")


def test_calibration_reads_only_the_rows_that_its_text_looks_up(tiny_checkpoint):
    small = {"num_hidden_layers": 2, "heads_per_ngram": 1, "ngram_vocab_size_base": 20_000, "ple_embed_dim": 4}
    checkpoint = open_checkpoint(tiny_checkpoint(model_type="qwen4_exp_text", **small))
    model, rows, read = define(checkpoint.config), [], checkpoint.read

    def counting(name, *part):
        values = read(name, *part)
        rows.append(len(values) * (".shard_" in name))
        return values

    with mock.patch.object(checkpoint, "read", counting):
        measured = calibration.measure_importance(model, checkpoint, range(9))
        importance = next(columns for name, columns in measured if name.endswith("ple.key_proj.weight"))
    assert 0 < sum(rows) <= 9 * 2 * 32

    # The same, by hand, from the hash that the checkpoint states.
    stem = "model.layers.0.ple.ple_embedding"
    table = np.concatenate([read(f"{stem}.ngram_embedding.shard_{shard}.weight") for shard in range(3)]).astype(float)
    multipliers, sizes = read(f"{stem}.layer_multipliers"), read(f"{stem}.ngram_heads_vocab_sizes")
    ids = np.array([(0, 2, 2), (1, 0, 2), (2, 1, 0), (3, 2, 2), (4, 3, 2), *((n, n - 1, n - 2) for n in range(5, 9))])
    hashes = np.bitwise_xor.accumulate(ids * multipliers, axis=1)[:, 1:]
    squares = np.square(table[hashes % sizes + [0, sizes[0]]]).sum(axis=0).ravel()
    np.testing.assert_allclose(importance, squares / squares.max(), rtol=1e-6)


def test_table_does_not_count_as_memory(family_bundle):
    manifest = Bundle.open(family_bundle(NAME)).manifest
    assert [tensor.name.split(".")[-2] for tensor in manifest.tensors if tensor.on_disk] == ["ngram_embedding"] * 2
    tensors = tuple(replace(each, size=38 << 30) if each.on_disk else each for each in manifest.tensors)
    large = replace(manifest, tensors=tensors)
    assert fit([large], EngineSettings(), 4 << 30).weight_bytes < 2 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_table_is_neither_locked_nor_read_ahead(family_bundle):
    bundle = Bundle.open(family_bundle(NAME))
    bundle.lock_weights()
    areas = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text())
    for tensor, weight in zip(bundle.manifest.tensors, bundle.weights(), strict=True):
        middle = weight.ctypes.data + weight.nbytes // 2
        (flags,) = (flags.split() for start, end, flags in areas if int(start, 16) <= middle < int(end, 16))
        assert ("lo" in flags) != tensor.on_disk, tensor.name
        assert not tensor.on_disk or ("rr" in flags and "hg" not in flags)
