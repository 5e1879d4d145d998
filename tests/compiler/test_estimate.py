"""`precast inspect SOURCE`, against real compiles."""

import json
import re

import pytest

from precast.compiler.estimate import estimate
from precast.runtime.bundle.files import Contents
from precast.runtime.cache.sizing import fit
from precast.runtime.errors import CompileError, SettingsError
from precast.runtime.settings import EngineSettings
from support.checkpoints import CONFIG, write_tiny_checkpoint
from support.commands import PRECAST, output_of
from support.hub import MODEL, serve_hub


@pytest.mark.parametrize("quant", ["none", "q8", "q4"])
def test_weights_are_the_bundles_and_memory_is_the_least_that_the_engine_accepts(tiny_checkpoint, tiny_bundle, quant):
    (size,) = (size for size in estimate(str(tiny_checkpoint())).sizes if size.quant == quant)
    manifest = Contents(tiny_bundle(quant)).manifest
    assert size.weight_bytes == sum(tensor.size for tensor in manifest.tensors)
    ((tokens, memory),) = size.memory_bytes.items()
    assert fit([manifest], EngineSettings(max_context=tokens), memory).context == tokens == 1024
    with pytest.raises(SettingsError):
        fit([manifest], EngineSettings(max_context=tokens), memory - 1)


def test_model_on_the_hub_is_described_with_no_weights_downloaded(tmp_path):
    with serve_hub(write_tiny_checkpoint(tmp_path / "served", logit_scale=2), tmp_path / "downloads") as hub:
        output = output_of(*PRECAST, "inspect", MODEL, env=hub.env)
    assert re.search(r"Supported +yes.*--quant none.*--quant q8.*--quant q4.*not read: logit_scale", output, re.S)
    assert not any("safetensors" in request for request in hub.requests)


def test_config_alone_is_enough_and_is_refused_as_a_compile_would_be(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG))
    assert estimate(str(path)).parameters == estimate(str(tmp_path)).parameters == 95_040
    path.write_text(json.dumps(CONFIG | {"quantization_config": {"quant_method": "hqq"}}))
    with pytest.raises(CompileError, match="quantized with hqq"):
        estimate(str(path))


def test_config_of_an_encoder_is_enough_too(tmp_path):
    # That of BERT base, whose 109,482,240 parameters include a pooler of 590,592 that embeddings leave out.
    config = {"model_type": "bert", "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
    config |= {"intermediate_size": 3072, "vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2}
    for name in ("config.json", "other.json"):
        (tmp_path / name).write_text(json.dumps(config))
    for source in (tmp_path, tmp_path / "config.json", tmp_path / "other.json"):
        found = estimate(str(source))
        assert (found.family, found.parameters, found.context) == ("bert", 109_482_240 - 590_592, 512)
