"""Put a tiny model of each family through llama.cpp's converter, and record its logprobs in transformers.

Run this in the environment of record_reference.py, with sentencepiece added and a checkout of llama.cpp:

    build/reference/bin/python build_scripts/make_gguf_fixtures.py LLAMA_CPP [NAME ...]
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, sys.argv[1])
sys.path.insert(0, f"{sys.argv[1]}/gguf-py")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

import conversion
import conversion.base
import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import CHAT_TEMPLATE, tiny_tokenizer, write_tiny_checkpoint
from support.conversions import CONFIGS, CONVERTED, HYBRIDS, original_values
from support.families import CONVERSIONS
from support.reference import PROSE
from support.split_ling import RECORDING, write_decoded_ling

TOKENS = 60
"""Past every sliding window, and within the original context of LongRoPE."""


def write_checkpoint(folder: Path, config: dict) -> str:
    """transformers chooses the names and shapes of the tensors."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    model.save_pretrained(folder)
    shapes = {name: tuple(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    values = {name: torch.tensor(original_values(name, shape).astype("float32")) for name, shape in shapes.items()}
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    (folder / "tokenizer.json").write_text(json.dumps(tiny_tokenizer(config["vocab_size"])))
    # The converter reads Phi-3's tokenizer.json only for this class.
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": CHAT_TEMPLATE}))
    return type(model).__name__


def add_prediction_layer(folder: Path, config: dict) -> None:
    """Add a layer for multi-token prediction, which is a copy of one that attends with a few tensors more."""
    weights, width = load_file(folder / "model.safetensors"), config["hidden_size"]
    if config["model_type"] == "bailing_hybrid":
        outer = layer = f"model.layers.{config['num_hidden_layers']}."
        merging, norms = "eh_proj", ("enorm", "hnorm", "final_layernorm")
    else:
        outer, layer = "mtp.", "mtp.layers.0."
        merging, norms = "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    copied = "model.layers.1."
    weights |= {name.replace(copied, layer): values.clone() for name, values in weights.items() if copied in name}
    weights |= {f"{outer}{norm}.weight": torch.ones(width) for norm in norms}
    weights[f"{outer}{merging}.weight"] = torch.ones(width, 2 * width)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write_published(folder: Path, overrides: dict) -> str:
    config = json.loads((write_tiny_checkpoint(folder, **overrides) / "config.json").read_text())
    if config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers"):
        add_prediction_layer(folder, config)
    return config["architectures"][0]


def keep_tokenizer(folder: Path) -> None:
    """Keep transformers from swapping in the family's own class, which would add its special tokens."""
    path, plain = folder / "tokenizer_config.json", "PreTrainedTokenizerFast"
    settings = {"tokenizer_class": plain, "auto_map": {"AutoTokenizer": [plain, None]}}
    if json.loads((folder / "config.json").read_text())["model_type"] == "nemotron_h":
        del settings["auto_map"]  # Its converter would look for the code that this names.
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    # It knows no kimi_k2, and cannot open the tokenizer beside such a config. The converter goes by the class.
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"kimi_k2"', '"deepseek_v3"'))


def convert(folder: Path, architecture: str, output: Path) -> None:
    # The converter knows a pre-tokenizer by the hash of some ids, and has never seen this vocabulary.
    conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    converter = conversion.get_model_class(architecture)
    if architecture.startswith(("Gemma2", "Gemma4", "Glm4")):
        # These would take only the family's own kind of tokenizer.
        converter.set_vocab = converter._set_vocab_gpt2
    if hasattr(converter, "opt_num_mtp_layers"):
        converter.no_mtp = "mtp_num_hidden_layers" not in json.loads((folder / "config.json").read_text())
    # transformers would rename Qwen4's layer types, rename and override Ling's fields, and add some that make a dense
    # Nemotron-H pass for sparse.
    config = json.loads((folder / "config.json").read_text())
    dense_nemotron = config["model_type"] == "nemotron_h" and "num_experts_per_tok" not in config
    published = config if dense_nemotron or architecture.startswith(("Bailing", "Qwen4")) else None
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, output, eager=True, hparams=published).write()


def record(folder: Path) -> dict:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokens = torch.tensor(tokenizer.encode(PROSE.read_text())[:TOKENS])
    plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **plain)
    with torch.no_grad():
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    return {"tokens": tokens.tolist(), "logprobs": [round(value, 5) for value in logprobs.flatten().tolist()]}


def main(names: list[str]) -> None:
    CONVERTED.mkdir(exist_ok=True)
    for name in names or [*CONVERSIONS, *CONFIGS, *HYBRIDS, RECORDING.stem]:
        with tempfile.TemporaryDirectory() as scratch:
            folder, output = Path(scratch, name), CONVERTED / f"{name}.gguf"
            if name in CONVERSIONS:
                architecture = write_published(folder, CONVERSIONS[name].config)
                keep_tokenizer(folder)
                convert(folder, architecture, output)
                continue
            if name in CONFIGS:
                convert(folder, write_checkpoint(folder, CONFIGS[name]), output)
            elif name in HYBRIDS:
                convert(folder, write_published(folder, HYBRIDS[name]), output)
            else:
                write_decoded_ling(folder)
            (CONVERTED / f"{name}.json").write_text(json.dumps(record(folder)) + "\n")


if __name__ == "__main__":
    main(sys.argv[2:])
