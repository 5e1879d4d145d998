"""What to say of a command or a flag that was typed from the habit of Ollama, llama-server or vLLM."""

import difflib
from collections.abc import Collection, Sequence

import click

_COMMANDS = {
    "chat": "run",
    "delete": "rm",
    "download": "pull",
    "ls": "list",
    "quantize": "compile",
    "remove": "rm",
    "show": "inspect",
    "start": "serve",
}

_OURS = {
    "--adapter NAME=PATH": "--enable-lora --lora-modules",
    "--alias": "-a --served-model-name",
    "--allow-origin": "--allowed-origins",
    "--chat-template": "--chat-template-file",
    "--cpu-experts": "-cmoe --cpu-moe",
    "--device": "-dev -mg --main-gpu",
    "--draft": "-md -hfd --model-draft --speculative-config --speculative-model",
    "--gpu-layers, with --target cuda or metal": "-ngl --n-gpu-layers",
    "--keep-alive": "--sleep-idle-seconds",
    "--kv-cache-tokens": "--gpu-memory-utilization --kv-cache-memory-bytes",
    "--kv-dtype": "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype",
    "--log-level": "-v -lv --verbose --log-verbosity --uvicorn-log-level",
    "--max-batch-tokens": "-b -ub --batch-size --ubatch-size --max-num-batched-tokens",
    "--max-context": "-c --ctx-size --max-model-len --context-length --num-ctx",
    "--max-tokens": "-n --n-predict --predict",
    "--port": "-p",
    "--prompt-cache": "--slot-save-path",
    "--quant": "-q --quantization --quantize --dtype",
    "--repetition-penalty": "--repeat-penalty",
    "--replicas": "-dp --data-parallel-size",
    "--seed": "-s",
    "--system": "-sys --system-prompt",
    "--temperature": "--temp",
    "--text-only": "--no-mmproj --language-model-only",
    "--threads": "-t -tb --threads-batch",
}
"""The flags of others, by ours."""

_NEEDLESS = {
    "Give the model with no flag before it.": "-m -hf -hfr --model --hf-repo --model-path",
    "Leave it out: that is always on.": (
        "-cb -fa --cont-batching --flash-attn --jinja --metrics --enable-chunked-prefill --enable-prefix-caching"
    ),
    "Leave it out: tool calls and reasoning are read as the model's template writes them.": (
        "--enable-auto-tool-choice --tool-call-parser --reasoning-parser --reasoning-format"
    ),
    "Leave it out: a model's own files say whether it generates, embeds or reranks.": (
        "--embedding --embeddings --rerank --reranking --runner --task"
    ),
    "Leave it out: requests share a batch and a cache, with no slots.": "-np --parallel --max-num-seqs",
    "Leave it out: no code of a model's is ever run.": "--trust-remote-code",
    "Leave it out: a model runs on one GPU at most.": "-tp -ts --tensor-parallel-size --tensor-split",
}


def suggest_command(typed: str, commands: Collection[str]) -> str:
    near = difflib.get_close_matches(typed.lower(), [*commands, *_COMMANDS], 1)
    return f" Did you mean '{_COMMANDS.get(near[0], near[0])}'?" if near else ""


def explain_flag(error: click.NoSuchOption, words: Sequence[str]) -> str | None:
    """Return a message in place of click's, which names one letter of `-ngl` and suggests by spelling alone."""
    own = {name for parameter in error.ctx.command.params for name in parameter.opts} if error.ctx else set()
    for typed in (word.partition("=")[0] for word in words if word.startswith("-")):
        is_meant = typed == error.option_name or (not typed.startswith("--") and error.option_name[1:] in typed)
        if not is_meant or typed in own:
            continue
        flag = typed.replace("_", "-")
        for ours, theirs in _OURS.items():
            if flag in theirs.split() and ours.split()[0].rstrip(",") in own:
                return f"No such option '{typed}'. Use {ours}."
        for advice, theirs in _NEEDLESS.items():
            if flag in theirs.split() and own & {"model", "models", "source"}:
                return f"No such option '{typed}'. {advice}"
    return None
