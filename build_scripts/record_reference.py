"""Record the logprobs that transformers gives in float32, which the tests compare compiled models with.

transformers and precast need different versions of tokenizers, so this runs in an environment of its own:

    python -m venv build/reference
    build/reference/bin/pip install torch==2.13.0 transformers==5.27.1 peft==0.22.0 ml-dtypes
    build/reference/bin/python build_scripts/record_reference.py [NAME ...]
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.adapters import TINY_ADAPTERS, write_tiny_adapter
from support.checkpoints import SMOL, write_tiny_checkpoint
from support.families.llama import LONG_PHI3
from support.reference import PROSE, RECORDINGS, TINY_CHECKPOINTS, TINY_FAMILIES

SMOL_RECORDING = "smollm2-135m-instruct"
VISION = re.compile("vision_tower|multi_modal_projector|model.visual")
TINY = TINY_CHECKPOINTS | TINY_FAMILIES | {"tiny-phi3-long": LONG_PHI3}


def record(name: str, source: str, length: int, adapter: Path | None = None) -> None:
    # Not AutoTokenizer, which would put a family's own pre-tokenizer in place of the checkpoint's.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    tokens = tokenizer.encode(PROSE.read_text(encoding="utf-8"), add_special_tokens=False)[:length]
    kind = transformers.AutoModelForImageTextToText if "-vl" in name else transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(
        source,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    loading["missing_keys"] = [name for name in loading["missing_keys"] if not VISION.search(name)]
    if len(tokens) < length or any(loading.values()):
        sys.exit(f"{name} has {len(tokens)} of {length} tokens, and loaded with {loading}.")
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    ids = torch.tensor(tokens)
    with torch.inference_mode():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
    recording = {
        "recorded_with": f"transformers {transformers.__version__}, torch {torch.__version__}, float32",
        "tokens": tokens,
        "logprobs": [round(value, 5) for value in logprobs.tolist()],
    }
    RECORDINGS.mkdir(exist_ok=True)
    (RECORDINGS / f"{name}.json").write_text(json.dumps(recording) + "\n")
    print(f"{name}: mean logprob {logprobs.mean():.3f} over {len(logprobs)} tokens")


def main(names: list[str]) -> None:
    known = [*TINY, *TINY_ADAPTERS, SMOL_RECORDING]
    if unknown := set(names) - set(known):
        sys.exit(f"There is no recording named {min(unknown)}. Choose among {', '.join(known)}.")
    for name in names or known:
        if name == SMOL_RECORDING:
            record(name, SMOL, 700)
            continue
        with tempfile.TemporaryDirectory() as folder:
            base, settings = TINY_ADAPTERS.get(name) or (TINY[name], None)
            config = write_tiny_checkpoint(folder, **base) / "config.json"
            # transformers has no model_type for Kimi K2, whose config names DeepSeek-V3's class.
            config.write_text(config.read_text().replace('"kimi_k2"', '"deepseek_v3"'))
            record(name, folder, 200, settings and write_tiny_adapter(Path(folder, "adapter"), base, **settings))


if __name__ == "__main__":
    main(sys.argv[1:])
