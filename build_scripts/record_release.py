"""Record what this release writes and answers, in tests/fixtures/released/VERSION, for tests/released to hold.

    python build_scripts/record_release.py

Run it once for each release, on x86-64 with AVX2 and no AVX-512. Never record a released version again.
"""

import json
import os
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import click

from precast.cli.main import main
from precast.compiler import compile
from precast.runtime import Model

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from release_requests import REQUESTS

from released.driving import NONSENSE, RELEASES, facts, precast, reply_facts, send, serving
from support import templates
from support.adapters import write_tiny_adapter
from support.checkpoints import write_tiny_checkpoint
from support.conversions import CONVERTED
from support.encoders import write_folder
from support.reference import PROSE

SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
DENSE = SMALL | {"num_hidden_layers": 1, "tie_word_embeddings": False, "attention_bias": True}
WINDOWED = SMALL | {"model_type": "gemma3_text", "num_hidden_layers": 2}
RECURRENT = SMALL | {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "linear_num_value_heads": 2}
LATENT = SMALL | {"model_type": "deepseek_v3", "num_key_value_heads": 2, "num_hidden_layers": 1}
LATENT |= {"first_k_dense_replace": 0, "n_routed_experts": 8, "moe_intermediate_size": 9}

REPORTS = {
    "profile": ["bench", "dense", "--workload=decode", "--profile", "--threads=1", "--json"],
    "compare": ["compare", "dense", "dense", "--text=checkpoint/config.json", "--threads=1", "--json"],
    "inspect": ["inspect", "dense", "--json"],
}


def write_checkpoint():
    """The source of `dense`, with a template and a token for reasoning."""
    folder = write_tiny_checkpoint("checkpoint", **DENSE)
    (folder / "chat_template.jinja").write_text(templates.QWEN)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    marker = {"id": len(tokenizer["model"]["vocab"]), "content": "<think>", "special": False}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | marker)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    write_tiny_adapter("adapter", DENSE)
    return folder


def write_bundles(scratch):
    def tiny(config):
        return write_tiny_checkpoint(scratch / config["model_type"], **config)

    # q4 holds 4-bit layers, an 8-bit embedding and head, and float vectors.
    yield compile(write_checkpoint(), "dense", quant="q4")
    yield compile(tiny(WINDOWED), "windowed.precast", quant="q8", kv_dtype="q8")
    yield compile(tiny(RECURRENT), "recurrent", quant="none")
    yield compile(tiny(LATENT), "latent.precast", quant="none", kv_dtype="f32")
    yield compile(CONVERTED / "llama.gguf", "gguf.precast", quant="none", target="x86-64")
    yield compile(write_folder(scratch / "encoder", "xlm-roberta"), "encoder.precast")


def answer_of(bundle):
    libraries = json.loads(precast("inspect", bundle, "--json"))["target"]["libraries"]
    if "avx2" not in [library["variant"] for library in libraries]:
        sys.exit("These bundles would not run on every machine that runs the tests. Record on one with AVX2 alone.")
    with Model(bundle) as model:
        text = PROSE.read_text()[:200] if model.can_chat else "the quick brown fox"
        answer = {"context": model.context, "text": text, "tokens": model.encode(text)}
        if not model.can_chat:
            return answer | {"vector": [round(value, 7) for value in model.embed(text).tolist()]}
        messages = [{"role": "user", "content": "Hello"}]
        scored = model.generate(text, max_tokens=0, score_prompt=True).prompt_logprobs
        logprobs = [round(each.value, 5) for each in scored]
        return answer | {"logprobs": logprobs, "messages": messages, "chat_tokens": model.encode(messages)}


def commands(command, words=()):
    """Yield each command's name, with arguments that use every spelling of every flag, and the flags' choices."""
    options = [each for each in command.params if isinstance(each, click.Option) and each.name != "version"]
    flags = [
        flag if option.is_flag else f"{flag}{'=' * flag.startswith('--')}1"
        for option in options
        for flag in (*option.opts, *option.secondary_opts)
    ]
    choices = sorted({choice for option in options for choice in getattr(option.type, "choices", ())})
    if not isinstance(command, click.Group):
        yield "-".join(words), {"arguments": [*words, *flags, "-h"], "choices": choices}
        return
    context = click.Context(command)
    for name in command.list_commands(context):
        yield from commands(command.get_command(context, name), (*words, name))


def fewest(found):
    """Leave out the facts that others imply."""
    implied = {fact[: mark.start()] for fact in found for mark in re.finditer(r"\.|: | = ", fact) if fact[0] == "$"}
    return sorted(found - implied)


def reports():
    for name, arguments in REPORTS.items():
        # Kernels come and go.
        found = {fact for fact in facts(json.loads(precast(*arguments))) if "kernel_seconds." not in fact}
        yield name, {"arguments": arguments, "fields": fewest(found)}


def replies():
    for bundle in dict.fromkeys(request["bundle"] for request in REQUESTS.values()):
        with serving(bundle) as client:
            for name, request in REQUESTS.items():
                if request["bundle"] != bundle:
                    continue
                response = send(client, request)
                print(name, response.status_code)
                fields = request.get("body", ()) if response.is_success and not name.endswith("-streamed") else ()
                read = [field for field in fields if send(client, request, **{field: NONSENSE}).status_code == 400]
                yield name, request | {"read": read, "reply": fewest(reply_facts(response, request.get("exact", ())))}


def save(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries)
    Path(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    release = RELEASES / version("precast")
    release.mkdir(parents=True)
    os.chdir(release)
    with tempfile.TemporaryDirectory() as scratch:
        save("bundles", ((bundle.name, answer_of(bundle)) for bundle in write_bundles(Path(scratch))))
    save("commands", commands(main))
    save("reports", reports())
    save("requests", replies())
