"""Record what transformers makes of a chat with images, in float32: its tokens, its pixels and its logprobs.

It runs in the environment that record_reference.py describes, with Pillow and without torchvision:

    build/reference/bin/python build_scripts/record_images.py [NAME ...]
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.seeing import FIRST_ADDED, MODELS, QUESTION, SEEN, SMOLVLM, picture, recorded_chat, write_seeing_checkpoint

REAL = "smolvlm-256m-instruct"
TOWER = re.compile("vision|visual|connector|multi_modal")
SIZES = [(1, 1), (1, 150), (190, 1), (26, 26), (27, 26), (100, 37), (64, 333), (403, 302)]
"""Of the pictures whose preprocessing is recorded."""
LOADING = {"dtype": torch.float32, "attn_implementation": "eager"}


def tower_shapes(name: str) -> dict[str, list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(write_seeing_checkpoint(folder, name, {}))
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        with safetensors.safe_open(Path(folder, "model.safetensors"), "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in sorted(filter(TOWER.search, file.keys()))}


def image_processor(name: str) -> Any:
    settings = MODELS[name].processor
    if name == "gemma4-unified":
        # Its own processor has no form for Pillow. This one cuts the same large patches.
        settings = settings | {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
    kind = {"smolvl": "Idefics3", "gemma3": "Gemma3", "gemma4": "Gemma4"}.get(name[:6], "Qwen2VL")
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings)


def model_inputs(name: str, folder: Path) -> dict[str, Any]:
    """The processors of Qwen and Gemma 4 need torchvision for video, so their images' tokens are counted here."""
    tokenizer, chat = transformers.PreTrainedTokenizerFast.from_pretrained(folder), recorded_chat()
    text, processor = tokenizer.apply_chat_template(chat, tokenize=False), image_processor(name)
    images = [part["image"] for part in chat[0]["content"] if "image" in part]
    token, opening, closing, *_ = MODELS[name].tokens
    if name == "smolvlm":
        return dict(transformers.Idefics3Processor(processor, tokenizer, 9)([images], [text], return_tensors="pt"))
    if name == "gemma3":
        names = {"image_token": token, "boi_token": opening, "eoi_token": closing}
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=names)
        whole = transformers.Gemma3Processor(processor, tokenizer, image_seq_length=36)
        return dict(whole([images], [text], return_tensors="pt"))
    inputs = dict(processor(images, return_tensors="pt"))
    counts = inputs["image_grid_thw"].prod(-1) // 4 if "qwen" in name else inputs.pop("num_soft_tokens_per_image")
    first, *rests = text.split(MODELS[name].marker)
    text = first + "".join(opening + token * int(n) + closing + rest for n, rest in zip(counts, rests, strict=True))
    ids = torch.tensor([tokenizer.encode(text)])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == FIRST_ADDED).int()}


def pixel_sums(name: str, size: tuple[int, int]) -> list[float]:
    """The count of an image's values, their sum and that of their squares, in which their order plays no part."""
    inputs = image_processor(name)([[picture(3, *size)]] if name == "smolvlm" else [picture(3, *size)])
    values = np.asarray(inputs["pixel_values"], np.float64)
    if "image_position_ids" in inputs:
        values = values[np.asarray(inputs["image_position_ids"])[..., 0] >= 0]
    if name == "smolvlm":
        values = values[..., :24, :24]
    return [values.size, round(values.sum(), 6), round((values**2).sum(), 6)]


def record_tiny(name: str) -> dict[str, Any]:
    shapes = tower_shapes(name)
    with tempfile.TemporaryDirectory() as folder:
        source = write_seeing_checkpoint(folder, name, shapes)
        model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
            source, experts_implementation="eager", output_loading_info=True, **LOADING
        )
        if any(loading.values()):
            sys.exit(f"{name} loaded with {loading}.")
        inputs = model_inputs(name, source)
    ids = inputs["input_ids"][0]
    logprobs = model(**inputs).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
    return {
        "tokens": ids.tolist(),
        "logprobs": [round(value, 5) for value in logprobs.tolist()],
        "pixels": [[*size, *pixel_sums(name, size)] for size in SIZES],
        "tower": shapes,
    }


def record_real() -> dict[str, Any]:
    if not (file := SEEN / "word.png").exists():
        image = Image.new("L", (640, 160), "white")
        ImageDraw.Draw(image).text((320, 80), "HARBOUR", "black", ImageFont.load_default(96), "mm")
        image.save(file, optimize=True)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, **LOADING)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor([Image.open(file)], text, return_tensors="pt")
    result = model.generate(
        **inputs, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    answer = result.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    logprobs = [
        round(row[0].log_softmax(-1)[token].item(), 5) for row, token in zip(result.logits, answer, strict=True)
    ]
    print(repr(processor.decode(answer)))
    return {"prompt": inputs["input_ids"][0].tolist(), "tokens": answer, "logprobs": logprobs}


def main(names: list[str]) -> None:
    if unknown := set(names) - {*MODELS, REAL}:
        sys.exit(f"There is no recording named {min(unknown)}. Choose among {', '.join([*MODELS, REAL])}.")
    SEEN.mkdir(exist_ok=True)
    versions = {"recorded_with": f"transformers {transformers.__version__}, torch {torch.__version__}, float32"}
    for name in names or [*MODELS, REAL]:
        with torch.no_grad():
            recording = record_real() if name == REAL else record_tiny(name)
        (SEEN / f"{name}.json").write_text(json.dumps(versions | recording) + "\n")
        print(f"{name}: mean logprob {np.mean(recording['logprobs']):.3f} over {len(recording['logprobs'])} tokens")


if __name__ == "__main__":
    main(sys.argv[1:])
