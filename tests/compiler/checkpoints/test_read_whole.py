"""Nothing in a checkpoint that would change an answer is dropped without a word."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from precast.compiler import compile
from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.checkpoints.gguf.metadata import Metadata
from precast.compiler.checkpoints.gguf.names import choose_file, tags
from precast.compiler.checkpoints.gguf.pretokenizers import PRETOKENIZERS
from precast.compiler.progress import SILENT
from precast.compiler.sources import open_source
from precast.models.families import GGUF_FORMS, define
from precast.runtime.bundle.files import Contents
from precast.runtime.chat.messages import Message, Text, Tool
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.chat.tokenizer import Tokenizer
from precast.runtime.errors import CompileError
from support.bundles import score
from support.checkpoints import CONFIG, write_tiny_checkpoint
from support.conversions import settings
from support.tokenizer_files import CASES, RECORDING, TEXT, update, write_case

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_checkpoint(tmp_path / "tiny")


@pytest.fixture
def plan(caplog):
    """A function from a folder to the names of its bundle's tensors, and the warnings."""

    def run(folder, lora=None):
        caplog.clear()
        tensors = open_source(folder, None, None, None, SILENT, lora).plan()
        return [tensor.name for tensor in tensors], "\n".join(caplog.messages)

    return run


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def refusal_before_the_weights(folder):
    (folder / "model.safetensors").write_text("not to be read")
    with pytest.raises(CompileError) as caught:
        open_checkpoint(folder)
    return str(caught.value)


def test_saved_head_wins_over_the_config_and_generation_settings_reach_the_bundle(tiny_bundle, tmp_path, caplog):
    folder = write_tiny_checkpoint(tmp_path / "tuned", tie_word_embeddings=False)
    update(folder / "config.json", tie_word_embeddings=True)
    update(folder / "generation_config.json", presence_penalty=1.5, suppress_tokens=[7, 9.0, 100_000])
    bundle, tokens = compile(folder, tmp_path / "bundle", kv_dtype="f16"), range(5, 40)
    assert score(bundle, tokens) == score(tiny_bundle(tie_word_embeddings=False), tokens)
    assert "The saved head is used" in caplog.text
    manifest = Contents(bundle).manifest
    assert not define(manifest.config).config.tied_head
    assert (manifest.text.sampling_defaults, manifest.text.suppress_tokens) == ({"presence_penalty": 1.5}, (7, 9))


def test_tied_matrix_may_be_saved_twice_or_as_the_head_alone(folder, plan):
    expected, weights = plan(folder), load_file(folder / "model.safetensors")
    assert HEAD not in expected[0]
    save_file(weights | {HEAD: weights[EMBEDDING].astype(np.float32)}, folder / "model.safetensors")
    assert plan(folder) == expected == (expected[0], "")
    weights[HEAD] = weights.pop(EMBEDDING)
    save_file(weights, folder / "model.safetensors")
    assert plan(folder) == expected
    np.testing.assert_array_equal(open_checkpoint(folder).read(EMBEDDING), weights[HEAD])


def test_tensor_with_no_place_is_named_and_known_leftovers_are_not(folder, plan):
    update(folder / "config.json", num_nextn_predict_layers=1)
    known = ("model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight", "mtp.fc.weight")
    add_tensors(folder, dict.fromkeys(known, np.ones(6, np.float32)))
    assert plan(folder)[1] == ""
    unknown = ("model.layers.1.self_attn.q_proj.bias", "model.layers.3.mlp.up_proj.weight")
    add_tensors(folder, dict.fromkeys(unknown, np.ones(72, np.float32)))
    assert f"left out: {', '.join(unknown)}." in plan(folder)[1]


def test_shard_is_read_whole_and_the_config_may_name_the_weights(folder, plan):
    expected = plan(folder)
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "own.safetensors.index.json").write_text(json.dumps({"weight_map": {EMBEDDING: "part.safetensors"}}))
    update(folder / "config.json", transformers_weights="own.safetensors.index.json")
    assert plan(folder) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"is_causal": False}, "is_causal is False"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a classifier of 2 labels"),
        ({"architectures": ["LlamaModel"]}, "is a LlamaModel"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
    ],
)
def test_what_is_no_plain_generator_is_refused_but_an_old_bundle_of_it_rebuilds(folder, change, cause):
    update(folder / "config.json", **change)
    assert cause in refusal_before_the_weights(folder)
    assert settings(define(CONFIG | change)) == settings(define(CONFIG))


@pytest.mark.parametrize("field", ["num_hidden_layers", "head_dim", "num_attention_heads", "hidden_size", "vocab_size"])
def test_absurd_size_is_refused_by_name(folder, field):
    update(folder / "config.json", **{field: 10**9})
    assert f"{field} is 1000000000, and precast needs at most" in refusal_before_the_weights(folder)


def test_unknown_architecture_is_the_first_cause(folder):
    update(folder / "config.json", model_type="gpt2", quantization_config={"quant_method": "bitsandbytes"})
    (folder / "tokenizer.json").unlink()
    assert "The architecture 'gpt2'" in refusal_before_the_weights(folder)


def test_fields_that_nothing_reads_are_named(folder, plan):
    update(folder / "config.json", attention_dropout=0.1, logit_scale=0.5, rope_scaling={"type": "default", "alpha": 9})
    update(folder / "generation_config.json", num_beams=1, use_cache=True, no_repeat_ngram_size=3, bad_words_ids=[[4]])
    assert plan(folder)[1].splitlines() == [
        "These fields of config.json are not read: logit_scale, rope_scaling.alpha.",
        "These settings of generation_config.json are not followed: no_repeat_ngram_size (3), bad_words_ids ([[4]]).",
    ]


def test_numbers_and_flags_are_read_as_other_writers_spell_them(folder):
    expected = open_checkpoint(folder)
    spelled = {name: float(value) for name, value in CONFIG.items() if type(value) is int}
    flags = {name: int(value) for name, value in CONFIG.items() if type(value) is bool}
    (folder / "config.json").write_text(json.dumps(CONFIG | spelled | flags).replace("10000.0", "1e4"))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2.0], "top_k": 2e1, "do_sample": 0}')
    checkpoint = open_checkpoint(folder)
    assert repr(define(checkpoint.config).config) == repr(define(expected.config).config)
    assert repr((checkpoint.text.stop_tokens, checkpoint.text.sampling_defaults)) == repr(
        ((2,), {"top_k": 20, "temperature": 0.0})
    )


def test_sampling_settings_in_config_json_count_only_without_a_generation_config(folder):
    update(folder / "config.json", temperature=0.3)
    assert open_checkpoint(folder).text.sampling_defaults == {}
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).text.sampling_defaults == {"temperature": 0.3}


def test_attn_factor_gives_one_gain_from_safetensors_and_gguf():
    factor = 0.8782488562869419
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "attn_factor": factor}
    sizes = {"block_count": 1, "embedding_length": 72, "context_length": 1024, "attention.head_count": 6}
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.yarn_attn_factor": factor}
    converted = GGUF_FORMS["qwen3"]("qwen3", Metadata(sizes | keys, "file"), {}).rope()
    for parameters in (scaling, converted):
        assert math.isclose(define(CONFIG | {"rope_scaling": parameters}).config.rope.magnitude, 1)


@pytest.mark.parametrize("draft", ["eagle3", "dflash", "dspark", "mtp"])
def test_draft_model_is_no_choice_of_gguf_file(draft):
    files = ["m-Q8_0.gguf", f"{draft}-m-Q8_0.gguf", f"{draft}-m-BF16.gguf"]
    assert tags(files) == {"Q8_0": "m-Q8_0.gguf"}
    assert choose_file(files, "q8_0", "repository") == "m-Q8_0.gguf"


def test_joyai_splits_text_as_deepseek_v3_does():
    assert PRETOKENIZERS["joyai-llm"] == PRETOKENIZERS["deepseek-v3"]


@pytest.mark.parametrize("case", CASES)
def test_tokenizer_files_give_what_transformers_recorded(tmp_path, case):
    checkpoint = open_checkpoint(write_case(tmp_path, case))
    tokenizer, expected = Tokenizer(checkpoint.tokenizer_json), json.loads(RECORDING.read_text())[case]
    template = ChatTemplate(checkpoint.chat_template, checkpoint.text.special_tokens)
    assert tokenizer.encode(TEXT) == expected["ids"]
    assert tokenizer.decode(expected["ids"]) == expected["decoded"]
    assert expected["eos"] in checkpoint.text.stop_tokens
    messages, tool = [Message("user", (Text("Hi"),))], Tool("look", "", {})
    assert [template.render(messages, tools=tools) for tools in ((), [tool])] == expected["prompts"]
    note = CASES[case].get("note")
    assert [note in each for each in checkpoint.notes] == ([True] if note else [])


def test_tokenizer_json_is_kept_to_the_byte_where_nothing_adds_to_it(folder):
    listed = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    update(folder / "tokenizer_config.json", added_tokens_decoder={token.pop("id"): token for token in listed})
    assert open_checkpoint(folder).tokenizer_json == (folder / "tokenizer.json").read_text()


def test_adapter_beside_a_model_is_named_unless_it_is_asked_for(folder, plan):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": np.ones((2, 72), "f4"), f"{module}.lora_B.weight": np.ones((72, 2), "f4")}
    save_file(factors, folder / "adapter_model.safetensors")
    assert "has an adapter beside its weights" in plan(folder)[1]
    assert plan(folder, lora=folder)[1] == ""


def test_template_beside_an_adapter_needs_no_tokenizer_there(folder, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (adapter / "chat_template.jinja").write_text("tuned")
    save_file({"base_model.model.model.norm.weight": np.ones(72, "f4")}, adapter / "adapter_model.safetensors")
    assert open_source(folder, None, None, None, SILENT, adapter).chat_template == "tuned"
