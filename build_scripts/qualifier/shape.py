"""Compiling a model's shape with no checkpoint. `sections.open_model` gives the result its random weights."""

import itertools
import json
import os
import string
from unittest import mock

import numpy as np

from precast.compiler import build
from precast.compiler.checkpoints.base import StoredTensor
from precast.compiler.formats import TILE_ROWS, packed_size
from precast.compiler.networks import DecoderNetwork
from precast.compiler.progress import SILENT
from precast.compiler.sources import Source
from precast.compiler.weights.planning import model_weights
from precast.compiler.weights.quantization.encode import encode_matrix
from precast.compiler.weights.tensors import choose_format
from precast.runtime.bundle.files import weights_header
from precast.runtime.bundle.manifest import WEIGHTS, File, Tensor

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
SAMPLE_ROWS = 256


def tokenizer_of(size):
    """A byte-level tokenizer of so many tokens, which past the bytes are made-up words."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = ("Ġ" + "".join(word) for word in itertools.chain.from_iterable(letters))
    tokens = itertools.islice(itertools.chain(map(chr, [*printable, *range(256, 324)]), words), size)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": []}
    return json.dumps({"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model})


class _Shape(Source):
    quantization = "q4"

    def __init__(self, config):
        self.name = f"a Llama of {config['num_hidden_layers']} layers and width {config['hidden_size']}"
        self.config, self.network = config, DecoderNetwork(config)
        self.tokenizer_json = tokenizer_of(config["vocab_size"])

    def plan(self):
        weights = model_weights(self.network.define())
        formats = [choose_format(each, StoredTensor(each.shape, "bfloat16"), self.quantization) for each in weights]
        return tuple(
            Tensor(weight.name, weight.shape, format, packed_size(weight.shape, format))
            for weight, format in zip(weights, formats, strict=True)
        )

    def encode(self, tensors):
        raise NotImplementedError


class _Build(build.Build):
    """Leaves the weights as a hole in their file, and builds nothing for the CPU, which would only run the probe."""

    def _aim_at(self, target):
        super()._aim_at(target)
        self._host = self._target

    def _write_weights(self):
        path, tensors = self._folder / WEIGHTS, self._manifest.tensors
        size = path.write_bytes(weights_header(tensors)) + sum(tensor.size for tensor in tensors)
        os.truncate(path, size)
        return File(size, "")


def write_shape(config, target, folder):
    source = _Shape(config)
    with mock.patch.object(build, "record_probe", lambda _: None):
        _Build(source, folder, None, target, SILENT, {}).run(None)
    tensors, random, samples = source.plan(), np.random.default_rng(0), {}
    os.truncate(folder / WEIGHTS, len(weights_header(tensors)))
    for format, columns in dict.fromkeys((each.format, each.shape[1]) for each in tensors if len(each.shape) == 2):
        values = random.standard_normal((SAMPLE_ROWS, columns), np.float32) * np.float32(columns**-0.5)
        samples[f"{format.bits}_{columns}"] = encode_matrix(values, format).reshape(SAMPLE_ROWS // TILE_ROWS, -1)
    np.savez(folder / "samples.npz", **samples)
