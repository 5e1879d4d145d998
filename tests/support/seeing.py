"""Tiny random checkpoints that see, and the chat that is recorded for each. This imports nothing of precast.

A tower's tensors have the names and shapes that transformers saved when the recording was made.
"""

import io
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from support.checkpoints import tiny_tokenizer, write_tiny_checkpoint
from support.families import CASES, CONVERSIONS

SEEN = Path(__file__).parent.parent / "fixtures" / "images"
FIRST_ADDED = 301
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written in this picture?"


@dataclass(frozen=True)
class Seeing:
    text: dict
    """Overrides for `write_tiny_checkpoint`."""
    outer: dict
    """Fields of the config beside `text_config`."""
    processor: dict
    tokens: tuple
    """The special tokens that are added, from `FIRST_ADDED` on. The first stands for a token of an image."""
    marker: str
    text_fields: dict = field(default_factory=dict)


_SMALL = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 2, "num_key_value_heads": 1}
_COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.3, 0.4]}
_SIGLIP = {"hidden_size": 20, "intermediate_size": 18, "num_hidden_layers": 3, "num_attention_heads": 2}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 16,
    "intermediate_size": 18,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": 24,
}
_QWEN_TOKENS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
_GEMMA4_TOKENS = ("<|image|>", "<|image>", "<image|>")
_GEMMA4_PROCESSOR = {"patch_size": 2, "max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
_GEMMA4_TOWER = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 12, "patch_size": 2, "position_embedding_size": 210}
_GEMMA4_TEXT = _SMALL | {"head_dim": 8, "global_head_dim": 16}


def _qwen(text, **tower):
    outer = {"image_token_id": FIRST_ADDED, "vision_config": _QWEN_TOWER | tower}
    processor = _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 900, "longest_edge": 3000}}
    return Seeing(text, outer, processor, _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>")


def _gemma4(text, tower, two_way="vision"):
    outer = {"image_token_id": FIRST_ADDED, "vision_config": tower}
    both_ways = {"use_bidirectional_attention": two_way, "pad_token_id": 0}
    return Seeing(text | _GEMMA4_TEXT, outer, _GEMMA4_PROCESSOR, _GEMMA4_TOKENS, "<|image|>", both_ways)


_QWEN4 = CONVERSIONS["qwen4_exp_text"].config | {"vocab_size": 331, "hidden_size": 24, "indexer_n_heads": 14}
MODELS = {
    "smolvlm": Seeing(
        _SMALL | {"tie_word_embeddings": False},
        {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": FIRST_ADDED,
            "scale_factor": 2,
            # Two pixels are left over along each side.
            "vision_config": _SIGLIP | {"image_size": 26, "patch_size": 4},
        },
        _COLOURS | {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}},
        ("<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>", "<row_2_col_1>"),
        "<image>",
    ),
    "qwen3-vl": _qwen(_SMALL | {"model_type": "qwen3_vl"}, deepstack_visual_indexes=[0, 2]),
    "qwen3.5": _qwen(_SMALL | {"model_type": "qwen3_5"}),
    "qwen4": _qwen(_QWEN4 | {"model_type": "qwen4_exp"}),
    "gemma3": Seeing(
        _SMALL | {"model_type": "gemma3", "head_dim": 8, "query_pre_attn_scalar": 8},
        {
            "image_token_index": FIRST_ADDED,
            "mm_tokens_per_image": 36,
            "vision_config": _SIGLIP | {"image_size": 36, "patch_size": 3, "vision_use_head": False},
        },
        _COLOURS | {"size": {"height": 36, "width": 36}, "image_seq_length": 36},
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>", "<pad>"),
        "<start_of_image>",
    ),
    "gemma4": _gemma4(CASES["tiny-gemma4"].config, _GEMMA4_TOWER | {"use_clipped_linears": True}, None),
    "gemma4-two-way": _gemma4({"model_type": "gemma4"}, _GEMMA4_TOWER | {"standardize": True}),
    "gemma4-unified": _gemma4(
        {"model_type": "gemma4_unified", "sliding_window": 80},
        {"patch_size": 2, "mm_embed_dim": 20, "output_proj_dims": 20, "mm_posemb_size": 70},
    ),
}


def picture(seed, width, height):
    """Smooth colours with some noise."""
    random = np.random.RandomState(seed)
    coarse = random.randint(0, 200, (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)[:height, :width]
    return Image.fromarray((coarse + random.randint(0, 56, coarse.shape)).astype(np.uint8))


def file_of(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def recorded_chat():
    def text(words):
        return {"type": "text", "text": words}

    first, second = ({"type": "image", "image": picture(*each)} for each in ((1, 97, 61), (2, 17, 41)))
    return [
        {"role": "user", "content": [first, text("What is this, and "), second, text("this?")]},
        {"role": "assistant", "content": "The first is a harbour at noon, and the other a tall door."},
    ]


def template(marker):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{marker}' if part.type == 'image' else part.text | trim }}}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def recording(name):
    return json.loads((SEEN / f"{name}.json").read_text())


def _draw(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith(("_min", "_max")):
        # Near enough to be met, but for one that is not there at all.
        size = np.inf if "0.mlp.up_proj.input" in name else random.uniform(1, 2)
        return np.array(size if name.endswith("_max") else -size)
    if len(shape) == 1:
        return random.normal(0, 0.3, shape) if "bias" in name else random.uniform(0.5, 1.5, shape)
    inputs = shape[-1] if "pos" in name else np.prod(shape[1:])
    return random.normal(0, 1.5 / inputs**0.5, shape)


def write_seeing_checkpoint(folder, name, shapes=None):
    """`shapes` are those of the tower's tensors, and the recording's unless they are given."""
    model, folder = MODELS[name], write_tiny_checkpoint(folder, **MODELS[name].text)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if "text_config" not in config:
        config = {"text_config": config, "tie_word_embeddings": config["tie_word_embeddings"]}
        weights = {key.replace("model.", "model.text_model.", 1): values for key, values in weights.items()}
    config |= model.outer | {"text_config": config["text_config"] | model.text_fields}
    weights = {key: values for key, values in weights.items() if "visual" not in key and "vision" not in key}
    for key, shape in (recording(name)["tower"] if shapes is None else shapes).items():
        weights[key] = np.asarray(_draw(key, shape), np.float32).astype(ml_dtypes.bfloat16)
    tokenizer = tiny_tokenizer()
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": FIRST_ADDED + at, "content": token} for at, token in enumerate(model.tokens)]
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": template(model.marker)}
    documents = {"config": config, "preprocessor_config": model.processor, "tokenizer": tokenizer}
    for file, document in (documents | {"tokenizer_config": settings}).items():
        (folder / f"{file}.json").write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
