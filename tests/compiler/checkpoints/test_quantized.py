"""Quantized safetensors, against what their makers' packages decode them to (build_scripts/record_quantized.py)."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from precast.compiler import compile, formats
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.checkpoints.safetensors import SafetensorsFile
from precast.compiler.estimate import estimate
from precast.compiler.progress import SILENT
from precast.compiler.sources import open_source
from precast.compiler.weights.tensors import encode_tensor, plan_tensor
from precast.models.ops import Weight
from precast.runtime.bundle.files import Contents
from precast.runtime.errors import CompileError
from support.bundles import score
from support.checkpoints import write_tiny_checkpoint
from support.decoding import decode_matrix
from support.tokenizer_files import update

RECORDINGS = Path(__file__).parents[2] / "fixtures" / "quantized"
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
"""With these, every matrix that reads a hidden state has the shape of a recording."""
QUERIES = "model.layers.0.self_attn.q_proj"
FORMATS = {
    formats.Q4_0: "gptq-4 gptq-2 compressed-4",
    formats.Q4_1: "awq gptq-4-act-order gptq-3 compressed-4-zero-points mlx-2 mlx-3 mlx-4",
    formats.Q5_0: "compressed-5",
    formats.Q5_1: "mlx-5",
    formats.Q6_1: "mlx-6",
    formats.Q8: "gptq-8-act-order compressed-8 compressed-8-packed",
    formats.Q8_1: "gptq-8-channel compressed-8-zero-points mlx-8",
    formats.MXFP4: "compressed-mxfp4 mlx-mxfp4",
    formats.NVFP4: "compressed-nvfp4 modelopt-nvfp4 mlx-nvfp4",
    formats.F16: "fp8-block modelopt-fp8 compressed-fp8-tensor compressed-fp8-channel compressed-fp8-block "
    "compressed-mxfp8 mlx-mxfp8",
}
CASES = {case: format for format, cases in FORMATS.items() for case in cases.split()}


def recording(case):
    """Return the maker's settings, its tensors, and every third row of what it decodes them to."""
    path = RECORDINGS / f"{case}.safetensors"
    file = SafetensorsFile(path)
    tensors = {name: file.read(name) for name in file.tensors}
    with safe_open(path, "numpy") as opened:
        return json.loads(opened.metadata()["config"]), tensors, tensors.pop("decoded")


def write_quantized(folder, modules, settings=None, **config):
    """Write a tiny model in which some modules have recorded tensors, or those of a dictionary."""
    folder = write_tiny_checkpoint(folder, **SIZES | config)
    weights = load_file(folder / "model.safetensors")
    for module, case in modules.items():
        own, tensors, _ = recording(case) if isinstance(case, str) else (None, case, None)
        weights.pop(f"{module}.weight", None)
        weights |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}
        settings = settings or own
    save_file(weights, folder / "model.safetensors")
    update(folder / "config.json", **{"quantization" if "mode" in settings else "quantization_config": settings})
    return folder


def packed_values(checkpoint, weight, quant="none"):
    tensor = plan_tensor(weight, checkpoint, quant, reorders=True)
    packed = np.concatenate(list(encode_tensor(weight, checkpoint, tensor, reorders=True)))
    packing = formats.Packing(tensor.format, *weight.shape[-2:])
    return tensor.format, np.concatenate([decode_matrix(each, packing) for each in packed.reshape(-1, packing.size)])


def assert_within_a_scale(found, expected):
    """A scale and a minimum are each rounded to f16. One step of an 8-bit code is five times this."""
    assert (np.abs(found - expected) <= 1.5 * 2**-10 * np.abs(expected).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("case", CASES)
def test_matrix_is_what_its_maker_decodes_and_keeps_its_codes(tmp_path, case):
    folder, name = write_quantized(tmp_path, {QUERIES: case}), f"{QUERIES}.weight"
    checkpoint, expected = open_checkpoint(folder), recording(case)[2]
    assert [each for each in checkpoint.tensors if each.startswith(QUERIES)] == [name]
    # compressed-tensors gives its FP4 in bfloat16.
    rounding = 2**-7 if case == "compressed-nvfp4" else 1e-6
    values = np.concatenate([checkpoint.read(name, rows) for rows in (slice(13), slice(13, 99))])
    np.testing.assert_allclose(values[::3], expected, rtol=rounding, atol=1e-7)

    format, kept = packed_values(checkpoint, Weight(name, (32, 128), "matrix"))
    order = checkpoint.tensors[name].read_order
    assert (format, order is not None) == (CASES[case], "act-order" in case)
    assert_within_a_scale(kept, values[:, order()] if order else values)
    assert checkpoint.description.scheme.format_of(QUERIES, is_linear=True) == format


def test_gpt_oss_keeps_the_codes_of_its_interleaved_experts(tmp_path):
    settings, tensors, expected = recording("gpt-oss-mxfp4")
    stack = {name.replace("weight", "gate_up_proj"): tensor for name, tensor in tensors.items()}
    checkpoint = open_checkpoint(write_quantized(tmp_path, {"mlp.experts": stack}, settings))
    whole = "mlp.experts.gate_up_proj"
    values = checkpoint.read(whole).reshape(32, 128)
    np.testing.assert_array_equal(values[::3], expected)
    up = Weight("mlp.experts.*.up", (2, 8, 128), "matrix", part_of=(whole, 1, 16), stride=2, stored_by_column=True)
    format, kept = packed_values(checkpoint, up, "q8")
    assert format == formats.MXFP4
    np.testing.assert_array_equal(kept, values[1::2])


def test_fp8_blocks_may_be_cut_short_and_experts_stacked(tmp_path):
    settings, tensors, expected = recording("fp8-block")
    short = tensors | {"weight": tensors["weight"][:25, :100].copy()}
    stack = {
        name.replace("weight", "stack"): tensor.reshape(2, len(tensor) // 2, -1) for name, tensor in tensors.items()
    }
    checkpoint = open_checkpoint(write_quantized(tmp_path, {"short": short, "experts": stack}, settings))
    np.testing.assert_array_equal(checkpoint.read("short.weight")[::3], expected[:9, :100])
    np.testing.assert_array_equal(checkpoint.read("experts.stack", slice(1, 2))[0, 2::3], expected[6:])


def test_mlx_experts_are_unstacked_and_its_norms_lose_their_offset(tmp_path):
    settings, tensors, expected = recording("mlx-8")
    stack, module = {name: tensor.reshape(2, 16, -1) for name, tensor in tensors.items()}, "a.mlp.switch_mlp.up_proj"
    modules = {
        module: stack,
        "a.conv1d": {"weight": np.ones((8, 4, 1), "f4")},
        "a.q_norm": {"weight": np.ones(8, "f4")},
    }
    settings = settings | {"bits": 4, module: settings}
    checkpoint = open_checkpoint(write_quantized(tmp_path, modules, settings, model_type="qwen3_5_text"))
    _, kept = packed_values(checkpoint, Weight("a.mlp.experts.*.up_proj.weight", (2, 16, 128), "matrix"))
    assert_within_a_scale(kept[::3], expected)
    assert not checkpoint.read("a.q_norm.weight").any()


def test_model_of_mixed_widths_in_act_order_answers_as_its_floats_do(tmp_path, caplog):
    cases = {"self_attn.q": "4-act-order", "self_attn.k": "8-act-order", "self_attn.v": "8-channel", "mlp.up": "3"}
    modules = {f"model.layers.{layer}.{name}_proj": f"gptq-{case}" for name, case in cases.items() for layer in (0, 1)}
    modules["model.layers.1.mlp.gate_proj"] = "gptq-4-act-order"
    folder = write_quantized(tmp_path / "gptq", modules)
    plain, checkpoint = shutil.copytree(folder, tmp_path / "plain"), open_checkpoint(folder)
    save_file({name: checkpoint.read(name).copy() for name in checkpoint.tensors}, plain / "model.safetensors")
    update(plain / "config.json", quantization_config=None)
    bundles = [compile(each, each.with_suffix(".bundle"), quant="none") for each in (folder, plain)]
    found, expected = (np.array(score(bundle, range(5, 60))) for bundle in bundles)
    assert np.abs(found - expected).mean() < 0.02
    assert (Contents(bundles[0]).manifest.quantization, caplog.text) == ("GPTQ", "")


@pytest.mark.parametrize(
    ("case", "quant", "format", "converted"),
    [
        ("awq", None, formats.Q4_1, False),
        ("awq", "q4", formats.Q4_1, False),
        ("gptq-8-act-order", "q4", formats.Q4, True),
        ("fp8-block", None, formats.Q8, False),
        ("fp8-block", "q4", formats.Q4, False),
    ],
)
def test_quant_is_for_floats_and_for_codes_that_it_makes_smaller(tmp_path, caplog, case, quant, format, converted):
    source = open_source(write_quantized(tmp_path, {QUERIES: case}), quant, None, "none", SILENT)
    planned = {tensor.name: tensor.format for tensor in source.plan()}
    assert (planned[f"{QUERIES}.weight"], planned["model.embed_tokens.weight"]) == (format, formats.Q8)
    assert ("rounds them a second time" in caplog.text) == converted
    assert f"{QUERIES}.weight.order" not in planned


@pytest.mark.parametrize("case", ["awq", "compressed-nvfp4", "fp8-block"])
def test_estimate_from_the_config_is_the_size_that_is_planned(tmp_path, case):
    names = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    modules = {f"model.layers.{layer}.{name}": case for name in names for layer in (0, 1)}
    skipped = {"modules_to_not_convert": ["o_proj", "model.layers.*.mlp.down_proj"], "ignore": ["re:.*(o|down)_proj"]}
    folder = write_quantized(tmp_path, modules, recording(case)[0] | skipped)
    for size in estimate(str(folder / "config.json")).sizes:
        planned = open_source(folder, size.quant, None, "none", SILENT).plan()
        assert size.weight_bytes == sum(tensor.size for tensor in planned)


def compressed(format="pack-quantized", **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        (None, {"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, which is not read"),
        (None, {"load_in_4bit": True}, "quantized with bitsandbytes"),
        (None, {"quant_method": "awq", "version": "GEMV"}, "its version is 'GEMV'"),
        (None, {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (None, {"quant_method": "gptq", "bits": 4, "group_size": 16}, "group_size is 16"),
        (None, compressed("marlin-24", num_bits=4), "format is 'marlin-24'"),
        (None, compressed("float-quantized", type="float", num_bits=6), "num_bits is 6"),
        (None, compressed(num_bits=4) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (None, compressed(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo is 'W4A8_AWQ'"),
        ("quantize_config.json", {"bits": 5}, "with gptq in a way that is not read: its bits is 5"),
    ],
)
def test_variant_that_is_not_read_is_refused_before_the_weights(tmp_path, file, settings, cause):
    folder = write_tiny_checkpoint(tmp_path)
    update(folder / (file or "config.json"), **settings if file else {"quantization_config": settings})
    (folder / "model.safetensors").write_text("not to be read")
    with pytest.raises(CompileError, match=cause):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("awq", {"qzeros": None}, "qzeros is missing"),
        ("gptq-4", {"qzeros": np.zeros((2, 4), np.int32)}, "zero points that sym and checkpoint_format"),
        ("gptq-4", {"g_idx": np.zeros(128, np.int32)}, "does not put 64 columns in each group"),
        ("gptq-4", {"scales": np.full((2, 32), np.nan, np.float16)}, "NaN"),
        ("mlx-mxfp4", {"scales": np.full((32, 4), 255, np.uint8)}, "NaN"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "weight_scale_2 is missing"),
        ("modelopt-nvfp4", {"pre_quant_scale": np.ones(128, np.float32)}, "pre_quant_scale"),
        ("fp8-block", {"weight_scale_inv": None}, "with no scales"),
        ("fp8-block", {"weight_scale_inv": np.ones((3, 4), np.float32)}, "has 3 scales for 32"),
    ],
)
def test_tensors_that_do_not_make_a_matrix_are_refused(tmp_path, case, change, cause):
    settings, tensors, _ = recording(case)
    changed = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    checkpoint = open_checkpoint(write_quantized(tmp_path, {QUERIES: changed}, settings))
    with pytest.raises(CompileError, match=cause):
        packed_values(checkpoint, Weight(f"{QUERIES}.weight", (32, 128), "matrix"))
