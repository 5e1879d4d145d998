"""The files that fine-tuning tools leave beside tokenizer.json. Run as a script, this records what transformers does.

PYTHONPATH=tests python -m support.tokenizer_files
"""

import json
import tempfile
from pathlib import Path

from support.checkpoints import write_tiny_checkpoint

RECORDING = Path(__file__).parent.parent / "fixtures" / "tokenizer_files.json"
TEXT = "the <think> and<|im_end|> a <end> [PAD]<tool> ing"
CONFIG = "tokenizer_config.json"
CASES = {
    "added_tokens": {"added_tokens.json": {"<end>": 302, "<think>": 301}, CONFIG: {"eos_token": "<end>"}},
    "added_tokens_decoder": {
        CONFIG: {
            "added_tokens_decoder": {
                "2": {"content": "<|im_end|>", "rstrip": True, "normalized": False, "special": True},
                "301": {"content": "<think>", "lstrip": True, "normalized": False, "special": False},
                "302": {"content": "<end>", "normalized": False, "special": True},
            }
        },
        "added_tokens.json": {"<tool>": 303},
        "special_tokens_map.json": {"eos_token": "<end>"},
    },
    "gap in the ids": {"added_tokens.json": {"<think>": 310}, "note": "'<think>' has 301, not 310"},
    "special_tokens_map": {
        "special_tokens_map.json": {
            "eos_token": {"content": "<end>", "lstrip": False, "normalized": False},
            "pad_token": "[PAD]",
        },
        CONFIG: {"additional_special_tokens": ["<tool>", "ing"], "chat_template": "{{ eos_token }}{{ pad_token }}"},
    },
    "a model's own names": {
        CONFIG: {
            "think_token": "<think>",
            "extra_special_tokens": {"call_token": "<tool>"},
            "chat_template": "{{ think_token }}{{ call_token }}",
        }
    },
    "add_bos_token": {CONFIG: {"add_bos_token": True, "add_eos_token": False}, "note": "add_bos_token (true)."},
    "additional_chat_templates": {
        "chat_template.jinja": "\n{% for message in messages %}\n{{ message.content }}\n{% endfor %}\n  ",
        "additional_chat_templates/tool_use.jinja": "{% macro f(x) %}<{{ x }}>{% endmacro %}{{ f(tools|length) }}\n\n",
        "additional_chat_templates/rag.jinja": "documents",
        "note": "left out: rag.",
    },
    "named templates": {
        CONFIG: {
            "chat_template": [{"name": "tool_use", "template": " tools"}, {"name": "default", "template": "plain\n"}]
        }
    },
}


def update(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def write_case(folder, case):
    folder = write_tiny_checkpoint(folder)
    update(folder / CONFIG, tokenizer_class="PreTrainedTokenizerFast")
    for name, content in CASES[case].items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(content, dict):
            update(folder / name, **content)
        elif name != "note":
            (folder / name).write_text(content)
    return folder


def record(case):
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(write_case(folder, case))
    ids, messages = tokenizer.encode(TEXT), [{"role": "user", "content": "Hi"}]
    options = {"tokenize": False, "add_generation_prompt": True}
    return {
        "ids": ids,
        "decoded": tokenizer.decode(ids, skip_special_tokens=True),
        "eos": tokenizer.eos_token_id,
        "prompts": [tokenizer.apply_chat_template(messages, tools=tools, **options) for tools in (None, [{}])],
    }


if __name__ == "__main__":
    lines = (f" {json.dumps(case)}: {json.dumps(record(case))}" for case in CASES)
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
