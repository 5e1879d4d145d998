import json

import numpy as np
import onnx
import pytest
from onnx import helper

from precast.compiler import compile
from precast.compiler.cache import cached_bundle
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.checkpoints.onnx.frontend import import_graph
from precast.compiler.checkpoints.onnx.graph import EncoderGraph
from precast.compiler.checkpoints.onnx.patterns import Patterns
from precast.runtime import CompileError, GenerationError, Model
from precast.runtime.bundle.files import Contents
from support.checkpoints import tiny_config
from support.encoders import CONFIG, EXPORTS, Reference, export_bundle, plain_model, token_ids, write_folder

EXPORTED = {"xlm-roberta": 70, "mpnet": 70, "modernbert": 72}


def modules(*names):
    return [{"path": f"{at}_{name}", "type": f"sentence_transformers.models.{name}"} for at, name in enumerate(names)]


def refusal(source, **options):
    with pytest.raises(CompileError) as raised:
        compile(source, source.parent / "bundle", **options)
    assert not (source.parent / "bundle").exists()
    return str(raised.value)


@pytest.mark.parametrize(("name", "context"), EXPORTED.items())
def test_export_matches_onnxruntime_up_to_its_last_position(name, context):
    model, reference = Model(export_bundle(name)), Reference(EXPORTS / f"{name}.onnx")
    assert model.context == context
    assert (Contents(export_bundle(name)).manifest.main.limits.step_sequences > 1) == (name == "xlm-roberta")
    for length in (2, 7, 33, context):
        ids = [2, *np.random.default_rng(length).integers(4, 66, length - 2).tolist(), 3]
        np.testing.assert_allclose(model.embed(ids), reference.vector(ids), atol=3e-6)


@pytest.mark.parametrize("name", EXPORTED)
def test_export_leaves_no_heavy_operator_to_tvm(name, tmp_path):
    graph = EncoderGraph(open_checkpoint(write_folder(tmp_path, name)), tokens=1000)
    patterns = Patterns(import_graph(onnx.load_model_from_string(graph.skeleton), graph.context))
    rest = [patterns.values[variable] for variable, match in patterns.cover()[0].items() if match is None]
    operators = {value.op.name.rpartition(".")[2] for value in rest if hasattr(value, "op")}
    assert "add" in operators
    # ModernBERT's rotary angles are an outer product.
    assert operators & {"matmul", "softmax", "erf", "gelu", "mean", "layer_norm"} <= {name == "modernbert" and "matmul"}


def test_masked_fill_attention_and_operators_that_have_no_kernel_of_ours(tmp_path):
    steps = [
        ("Reshape", "hidden split", "split_up", {}),
        ("Transpose", "split_up", "heads", {"perm": [0, 2, 1, 3]}),
        ("Transpose", "split_up", "keys", {"perm": [0, 2, 3, 1]}),
        ("MatMul", "heads keys", "scores", {}),
        ("Equal", "input_ids letter", "hidden_keys", {}),
        ("Where", "hidden_keys lowest scores", "masked", {}),
        ("Softmax", "masked", "weights", {}),
        ("MatMul", "weights heads", "mixed", {}),
        ("Transpose", "mixed", "by_token", {"perm": [0, 2, 1, 3]}),
        ("Reshape", "by_token join", "attended", {}),
        # One head in three dimensions is no pattern of ours.
        ("Transpose", "attended", "flat_keys", {"perm": [0, 2, 1]}),
        ("MatMul", "attended flat_keys", "flat_scores", {}),
        ("Softmax", "flat_scores", "flat_weights", {}),
        ("MatMul", "flat_weights attended", "flat_mixed", {}),
        ("Pad", "flat_mixed pads", "last_hidden_state", {}),
    ]
    constants = {"split": [0, 0, -1, 3], "join": [0, -1, 6], "letter": 4, "pads": [0, 0, 1, 0, 0, 0]}
    weights = {name: np.array(value) for name, value in constants.items()}
    weights |= {"lowest": np.array(-np.inf, np.float32), "matrix": np.eye(6, dtype=np.float32)[::-1] / 2}
    nodes = [helper.make_node(name, inputs.split(), [output], **rest) for name, inputs, output, rest in steps]
    file = write_folder(tmp_path / "model", plain_model(*nodes, weights=weights)) / "onnx" / "model.onnx"
    found = Model(compile(file, tmp_path / "bundle", dump_ir=tmp_path / "ir")).embed("a cat and a dog")
    np.testing.assert_allclose(found, Reference(file).vector(token_ids("a cat and a dog")), atol=1e-6)
    assert "attention_kernel" in next((tmp_path / "ir").glob("*_lower_to_kernels.py")).read_text()


def test_graph_whose_lookup_depends_on_other_tokens_runs_one_input_at_a_time(tmp_path):
    model = plain_model(
        helper.make_node("Equal", ["input_ids", "mark"], ["marked"]),
        helper.make_node("Cast", ["marked"], ["counted"], to=onnx.TensorProto.INT64),
        helper.make_node("CumSum", ["counted", "axis"], ["segments"]),
        helper.make_node("Gather", ["kinds", "segments"], ["typed"]),
        helper.make_node("Add", ["hidden", "typed"], ["last_hidden_state"]),
        weights={"mark": np.array(29), "axis": np.array(1), "kinds": np.arange(360, dtype="f").reshape(72, 5)},
    )
    file = write_folder(tmp_path / "model", model) / "onnx" / "model.onnx"
    expected = [Reference(file).vector(token_ids(text)) for text in ("z a", "a z")]
    np.testing.assert_allclose(Model(compile(file, tmp_path / "bundle")).embed(["z a", "a z"]), expected, atol=1e-6)


def test_stated_pooling_lowercasing_and_no_normalizing(tmp_path):
    flags = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
    files = {
        "modules.json": modules("Transformer", "Pooling"),
        "1_Pooling/config.json": {f"pooling_mode_{flag}": True for flag in flags},
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    file = write_folder(tmp_path / "mö del", plain_model(), files) / "onnx" / "model.onnx"
    rows = Reference(file).output(token_ids("a cat"))
    parts = [rows[0], rows.max(0), rows.mean(0), rows.sum(0) / 6**0.5, np.average(rows, 0, range(1, 7)), rows[-1]]
    found = Model(compile(file, tmp_path / "bundle")).embed("A Cat")
    np.testing.assert_allclose(found, np.concatenate(parts), atol=1e-5)


def test_graph_that_pools_by_itself_with_external_data_behind_the_hubs_links(tmp_path):
    model = plain_model(
        helper.make_node("ReduceMax", ["hidden"], ["pooled"], axes=[1], keepdims=0),
        helper.make_node("Gemm", ["pooled", "dense", "bias"], ["projected"], transB=1),
        helper.make_node("Tanh", ["projected"], ["sentence_embedding"]),
        output="sentence_embedding",
        weights={"dense": np.arange(15, dtype=np.float32).reshape(3, 5) / 99, "bias": np.float32([0.1, -0.2, 0.3])},
    )
    expected = Reference(model.SerializeToString()).output(token_ids("a cat"))
    folder = write_folder(tmp_path / "snapshot", model, {"modules.json": modules("Transformer", "Dense")})
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    (folder / "onnx" / "model.onnx").unlink()
    for blob in blobs.iterdir():
        (folder / "onnx" / blob.name).symlink_to(blob)
    np.testing.assert_allclose(Model(compile(folder, tmp_path / "bundle")).embed("a cat"), expected, atol=1e-6)


def test_position_past_the_table_is_an_error_and_not_garbage(tmp_path):
    model = plain_model(
        helper.make_node("Gather", ["positions", "position_ids"], ["placed"]),
        helper.make_node("Add", ["hidden", "placed"], ["last_hidden_state"]),
        inputs=["position_ids"],
        weights={"positions": np.ones((140, 5), np.float32)},
    )
    folder = write_folder(tmp_path / "model", model, {"config.json": {}})
    loaded = Model(compile(folder, tmp_path / "bundle"))
    assert np.isfinite(loaded.embed("a " * 138)).all()
    with pytest.raises(GenerationError, match="overstate its context"):
        loaded.embed("a " * 139)


def test_cache_keeps_the_default_apart_from_q8_and_notices_a_change(tmp_path):
    folder, built = write_folder(tmp_path / "model", plain_model()), []

    def get(quant=None):
        def build(output):
            built.append(quant)
            compile(folder, output, quant=quant)

        return Contents(cached_bundle(folder, build, quant=quant, root=tmp_path / "cache"))

    assert [get(quant).manifest.quantization for quant in (None, "q8", None, "none", "q8")] == [
        *("none", "q8", "none", "none", "q8")
    ]
    assert built == [None, "q8"]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "cls"}))
    assert get().manifest.text_encoder.pooling == ("cls",)
    assert len(list((tmp_path / "cache").iterdir())) == 4


def test_safetensors_beside_an_export_are_chosen_only_for_a_decoder(tmp_path):
    for architecture, kind in (("BertModel", "EncoderRepository"), ("LlamaForCausalLM", "TransformersCheckpoint")):
        folder = write_folder(
            tmp_path / kind, plain_model(), {"config.json": tiny_config(architectures=[architecture])}
        )
        (folder / "model.safetensors").touch()
        assert type(open_checkpoint(folder)).__name__ == kind


def then(operator, *inputs, **attributes):
    return helper.make_node(operator, ["hidden", *inputs], ["last_hidden_state"], **attributes)


@pytest.mark.parametrize(
    ("model", "files", "named"),
    [
        (plain_model(then("Det")), {}, "not supported: Det"),
        (plain_model(then("Gelu", domain="com.microsoft")), {}, "com.microsoft.Gelu"),
        (plain_model(then("NonZero")), {}, "operator NonZero"),
        (plain_model(then("DynamicQuantizeLinear")), {}, "already quantized"),
        (plain_model(weights={"matrix": np.ones((6, 5), np.float16)}), {}, "float32 export"),
        (plain_model(then("Reshape", "shape"), weights={"shape": np.array([1, 9, 5])}), {}, "one length"),
        (plain_model(inputs=["past_key_values.0.key"]), {}, "safetensors or GGUF"),
        (plain_model(), {"config.json": {"architectures": ["GPT2LMHeadModel"]}}, "is a decoder"),
        (plain_model(output="logits"), {}, "gives logits"),
        (plain_model(inputs=["pixel_values"]), {}, "pixel_values"),
        (plain_model(then("ReduceMax", axes=[2], keepdims=0)), {}, "not a text encoder"),
        (plain_model(weights={"matrix": np.full((6, 5), np.nan, np.float32)}), {}, "matrix holds NaN"),
        (plain_model(), {"modules.json": modules("Transformer", "Dense")}, "Dense module"),
        (plain_model(), {"modules.json": modules("Transformer", "Pooling")}, "lacks 1_Pooling/config.json"),
        (plain_model(), {"modules.json": {"a": 1}}, "modules.json"),
        (plain_model(), {"1_Pooling/config.json": {"pooling_mode": "median"}}, "median"),
        (plain_model(), {"tokenizer.json": {}}, "tokenizer.json"),
        (plain_model(), {"config.json": CONFIG | {"max_position_embeddings": 0}}, "max_position_embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_model_that_cannot_work_is_refused_with_the_cause(tmp_path, model, files, named):
    assert named in refusal(write_folder(tmp_path / "model", model, files))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"target": "cuda:sm_90"}, "no GPU kernels"),
        ({"target": "metal"}, "Give a CPU as --target"),
        ({"kv_dtype": "q8"}, "Leave out --kv-dtype"),
        ({"quant": "q4", "calibration": __file__}, "Leave out --calibration"),
    ],
)
def test_option_for_decoders_is_refused(tmp_path, options, named):
    assert named in refusal(write_folder(tmp_path / "model", plain_model(then("Cos"))), **options)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "truncated"),
        (plain_model().SerializeToString()[:999], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=["empty", "cut", "pointer"],
)
def test_damaged_file_is_refused(tmp_path, content, named):
    folder = write_folder(tmp_path / "model", plain_model())
    (folder / "onnx" / "model.onnx").write_bytes(content)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("location", "named"),
    [
        ("../../other", "outside its folder"),
        ("{folder}/other", "outside its folder"),
        ("link", "outside its folder"),
        ("absent", "missing"),
        ("short", "truncated"),
    ],
)
def test_external_data_must_be_whole_and_inside_the_folder(tmp_path, location, named):
    model = plain_model()
    table = model.graph.initializer[0]
    (tmp_path / "other").write_bytes(table.raw_data)
    table.ClearField("raw_data")
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value=location.format(folder=tmp_path))
    folder = write_folder(tmp_path / "model", model)
    (folder / "onnx" / "link").symlink_to(tmp_path / "other")
    (folder / "onnx" / "short").write_bytes(bytes(99))
    assert named in refusal(folder)
