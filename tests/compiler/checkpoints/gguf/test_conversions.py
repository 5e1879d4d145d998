"""A family's file from llama.cpp's converter holds the model and the weights of the checkpoint that went in."""

import numpy as np
import pytest

from precast.compiler.checkpoints import open_checkpoint
from precast.compiler.formats import F32
from precast.compiler.weights.planning import model_weights
from precast.compiler.weights.tensors import encode_tensor
from precast.models.families import define
from precast.runtime.bundle.manifest import Tensor
from support.conversions import CONVERTED, settings
from support.families import CONVERSIONS


def packed(weight, checkpoint):
    pieces = encode_tensor(weight, checkpoint, Tensor(weight.name, weight.shape, F32, 0))
    return np.concatenate(list(pieces)).view(np.float32)


@pytest.mark.parametrize("name", CONVERSIONS)
def test_converted_file_gives_what_its_safetensors_give(tiny_checkpoint, name):
    conversion, file = CONVERSIONS[name], open_checkpoint(CONVERTED / f"{name}.gguf")
    original = open_checkpoint(tiny_checkpoint(**conversion.config | conversion.changed))
    model = define(original.config)
    assert settings(define(file.config)) == settings(model)
    for weight in model_weights(model):
        # The converter puts some vectors through an exponential, or adds 1 to them, in float32.
        rounding = 2e-7 if weight.role == "vector" else 0
        np.testing.assert_allclose(packed(weight, file), packed(weight, original), 0, rounding, err_msg=weight.name)
