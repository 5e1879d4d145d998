"""Writing small GGUF files of a Llama with the `gguf` package, in any of its types."""

from functools import cache

import gguf
import numpy as np

from support.checkpoints import CHAT_TEMPLATE, MERGES, SPECIAL_TOKENS, tiny_tokenizer

Type = gguf.GGMLQuantizationType

EXACT = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "NVFP4"),
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
]
CONVERTED = ["TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M"]

HEADS, KV_HEADS = 4, 2
TOKENS = list(tiny_tokenizer()["model"]["vocab"])
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in TOKENS],
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": CHAT_TEMPLATE,
}


def random_tensor(random, shape, kind):
    """Return the data and type of values about 1 / sqrt(columns) in size."""
    kind, size = Type[kind], shape[-1] ** -0.5
    if kind in (Type.F32, Type.F16, Type.BF16, Type.MXFP4, Type.TQ1_0, Type.TQ2_0):
        return gguf.quantize(random.normal(0, size, shape).astype(np.float32), kind), kind
    blocks = random.choice(_random_blocks(kind, size), (*shape[:-1], shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]))
    return blocks.reshape(*shape[:-1], -1), kind


@cache
def _random_blocks(kind, size):
    """The package encodes few types. Random bytes are a block of any, so those that decode to this size are kept."""
    random, block_bytes = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind][1]
    kept = np.empty((0, block_bytes), np.uint8)
    while len(kept) < 24:
        blocks = random.integers(0, 256, (1024, block_bytes), np.uint8)
        if kind == Type.NVFP4:
            # Four scales of a byte each would seldom all be small.
            blocks[:, :4] &= 15
        with np.errstate(all="ignore"):
            sizes = np.sqrt(np.square(gguf.dequantize(blocks.reshape(1, -1), kind).reshape(1024, -1)).mean(axis=1))
        kept = np.concatenate([kept, blocks[(sizes > size / 4) & (sizes < size * 2)]])
    return kept


def llama(types=("F32",), width=32, layers=1, rows=301):
    """Return the keys and tensors of a model, whose matrices take the types in turn."""
    keys = BYTE_LEVEL | {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 256,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    shared = width // HEADS * KV_HEADS
    heights = dict.fromkeys(["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], width)
    heights |= {"attn_k": shared, "attn_v": shared}
    matrices = {f"blk.{layer}.{name}": height for layer in range(layers) for name, height in heights.items()}
    norms = [f"blk.{layer}.{name}" for layer in range(layers) for name in ("attn_norm", "ffn_norm")]
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random_tensor(random, (height, width), types[index % len(types)])
        for index, (name, height) in enumerate((matrices | {"token_embd": rows}).items())
    }
    for name in [*norms, "output_norm"]:
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, width).astype(np.float32), Type.F32
    return keys, tensors


def write_gguf(path, keys, tensors=None, **options):
    """A key whose value is None is left out. Return the path of the file, or of its first part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"), **options)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first


def read_gguf(path):
    """Return a file's keys and tensors as `write_gguf` takes them, by the package's reader."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def decoded_weights(tensors):
    """The float32 weights under transformers' names, by the package's decoder and its table of names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 8)
    parts = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{part}_proj" for part in "qkvo")]
    parts += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    originals = ["model.embed_tokens", "model.norm", *(f"model.layers.{n}.{part}" for n in range(8) for part in parts)]
    weights = {}
    for original in originals:
        if stored := tensors.get(f"{names.get_name(original)}.weight"):
            values = gguf.dequantize(*stored)
            if heads := {"q_proj": HEADS, "k_proj": KV_HEADS}.get(original[-6:]):
                values = values.reshape(heads, -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            weights[f"{original}.weight"] = np.ascontiguousarray(values)
    return weights


def refusal(source):
    # The script that makes the fixtures uses this module where precast is not installed.
    from precast.compiler.checkpoints import open_checkpoint
    from precast.runtime.errors import CompileError

    try:
        open_checkpoint(source)
    except CompileError as error:
        return str(error)
    raise AssertionError(f"{source} was accepted")
