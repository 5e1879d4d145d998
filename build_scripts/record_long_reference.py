"""Record transformers' float32 logprobs for a prompt that nearly fills SmolLM2's context.

It runs in the environment that record_reference.py describes:

    build/reference/bin/python build_scripts/record_long_reference.py
"""

import json
import random
import sys
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.checkpoints import SMOL  # noqa: E402
from support.reference import PROSE, RECORDINGS  # noqa: E402

LENGTH = 7368


def long_text() -> str:
    """Paragraphs return thousands of tokens later, so attention must reach that far. New prose follows them."""
    licence, prose, essays = (
        [" ".join(paragraph.split()) for paragraph in file.read_text(encoding="utf-8").split("\n\n")]
        for file in (ROOT / "LICENSE", PROSE, ROOT / "runtime" / "engine" / "comparison.txt")
    )
    again = prose + licence
    random.Random(0).shuffle(again)
    return "\n\n".join(prose + licence + again + essays + prose + licence)


def main() -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(long_text(), add_special_tokens=False)[:LENGTH]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids, logprobs = torch.tensor(tokens), []
    with torch.inference_mode():
        hidden = model.model(ids[None], use_cache=False).last_hidden_state[0, :-1]
        for states, following in zip(hidden.split(512), ids[1:].split(512), strict=True):
            logprobs += model.lm_head(states).log_softmax(-1).gather(-1, following[:, None])[:, 0].tolist()
    recording = {
        "recorded_with": f"transformers {transformers.__version__}, torch {torch.__version__}, float32",
        "tokens": tokens,
        "logprobs": [round(value, 3) for value in logprobs],
    }
    file = RECORDINGS / "smollm2-135m-instruct-long.json"
    file.write_text(json.dumps(recording, separators=(",", ":")) + "\n")
    print(f"{file.name}: mean logprob {sum(logprobs) / len(logprobs):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
